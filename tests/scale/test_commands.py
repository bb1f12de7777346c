"""Whole commands on an int4 model with latent attention and experts."""

import json

import pytest

import jaxfill
from tests.packing import write_int4_checkpoint
from tests.tiny import CONFIGS, relative_error


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_int4_checkpoint(tmp_path_factory.mktemp("int4"), CONFIGS["kimi_k2"])


def test_a_converted_model_streams_to_the_resident_results(cli, folder, tmp_path):
    assert cli("convert", "--model", folder, "--out", tmp_path / "converted")[0] == 0
    results = []
    for name, model in {"resident": [folder], "streamed": [tmp_path / "converted", "--stream"]}.items():
        out = ["--out", tmp_path / f"{name}.lens"]
        assert cli("fit", "--model", *model, *out, "--prompts=2", "--max_tokens=24", "--skip_first=4")[0] == 0
        both = ["--model", *model, "--lens", tmp_path / "resident.lens"]
        reading = json.loads(cli("read", *both, "--prompt=The river froze", "--top_k=3", "--json")[1])
        assert cli("run", "audit", *both, "--families=order-ops", "--out", tmp_path / name)[0] == 0
        audit = json.loads((tmp_path / name / "audit" / "summary.json").read_text())
        results.append((reading["positions"], audit["families"]))
    assert results[0] == results[1]
    resident, streamed = (jaxfill.Lens.load(tmp_path / f"{name}.lens") for name in ("resident", "streamed"))
    assert relative_error(streamed.jacobians[0], resident.jacobians[0]) < 1e-5


def test_a_bfloat16_fit_stays_near_the_float32_one(folder):
    exact, rounded = (
        jaxfill.fit(jaxfill.load(folder, dtype=dtype), prompts=2, max_tokens=24, skip_first=4, layers=[2])
        for dtype in ("float32", "bfloat16")
    )
    # Rounding sends a few tokens to other experts.
    assert 1e-4 < relative_error(rounded.jacobians[2], exact.jacobians[2]) < 0.1
