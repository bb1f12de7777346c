"""Three lenses on one set of trials."""

import gzip
import json

import numpy as np
import pytest
from scipy.stats import binomtest

from jaxfill.errors import JaxfillError
from jaxfill.experiments import claims
from jaxfill.experiments.lens_comparison import EXPERIMENT, TUNED_FILE, contrast
from jaxfill.experiments.protocol import CONTROLLED, PUBLISHED
from jaxfill.experiments.running import run
from jaxfill.lens.lens import Lens
from tests.experiments.reference import whole_words, write_sets

LENS = Lens(dict(enumerate(np.random.default_rng(0).standard_normal((3, 32, 32), np.float32))), 3)


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("llama")


@pytest.fixture(scope="module")
def sets(tiny_folder, tmp_path_factory):
    rows = np.random.default_rng(0).choice(whole_words(tiny_folder("llama")), (2, 12, 4)).tolist()
    typo, multihop = (
        [{"prompt": " ".join(row[:3]), "intermediates": row[3:]} for row in part] for part in rows
    )
    return write_sets(tmp_path_factory.mktemp("sets"), typo=typo, multihop=multihop)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def result(model, sets, out):
    return run("lens_comparison", model, LENS, sets=sets, out=out)


@pytest.fixture(scope="module")
def tuned_file(result, out):
    return out / "lens_comparison" / TUNED_FILE


def test_each_lens_gets_what_its_own_audit_gives(result, tuned_file, model, sets):
    for name, lens in {"jacobian": LENS, "logit": None, "tuned": Lens.load(tuned_file)}.items():
        audit = run("audit", model, lens, sets=sets)
        ours, theirs = ([row for row in each.records if row["lens"] == name] for each in (result, audit))
        assert len(ours) == 24 and ours == theirs
        found, expected = (each.summary["families"]["typo"]["lenses"][name] for each in (result, audit))
        assert found == expected


def test_the_audit_of_a_tuned_lens_never_calls_it_jacobian(tuned_file, model, sets):
    audit = run("audit", model, Lens.load(tuned_file), sets=sets)
    assert list(audit.summary["families"]["typo"]["lenses"]) == ["tuned", "logit"]
    assert {row[1] for _, _, rows in audit.experiment.tables(audit.summary) for row in rows} == {
        "tuned",
        "logit",
    }
    assert {claim["verdict"] for claim in audit.summary["claims"]} == {claims.UNTESTABLE}
    assert "The lens is a tuned lens" in repr(audit)


def test_the_kept_lens_repeats_the_run_from_the_command(result, tuned_file, tiny_folder, sets, tmp_path, cli):
    LENS.save(tmp_path / "lens.safetensors")
    Lens.load(tuned_file).save(given := tmp_path / "given.safetensors")
    flags = ["--model", tiny_folder("llama"), "--lens", tmp_path / "lens.safetensors", "--sets", sets]
    arguments = ("run", "lens_comparison", *flags, "--tuned_lens", given, "--out", tmp_path)
    status, shown, _ = cli(*arguments)
    summary = json.loads((tmp_path / "lens_comparison/summary.json").read_text())
    assert status == 0 and "J - tuned" in shown
    assert all(summary[key] == result.summary[key] for key in ("families", "contrasts", "details"))

    other = Lens.load(given)
    other.biases[0] = other.biases[0] + 1
    other.save(given)
    status, _, error = cli(*arguments)
    assert status == 1 and "other settings" in error


def test_the_two_kinds_of_lens_cannot_be_exchanged(tuned_file, model, sets, tmp_path):
    LENS.save(tmp_path / "lens.safetensors")
    with pytest.raises(JaxfillError, match="not a tuned lens"):
        run("lens_comparison", model, LENS, sets=sets, tuned_lens=tmp_path / "lens.safetensors")
    with pytest.raises(JaxfillError, match="must be a Jacobian lens"):
        run("lens_comparison", model, Lens.load(tuned_file), sets=sets)


@pytest.mark.parametrize(
    ("jacobian", "logit", "verdict"),
    [(8, 1, claims.SUPPORTED), (4, 1, claims.NOT_SUPPORTED), (1, 8, claims.NOT_SUPPORTED)],
)
def test_planted_strict_hits_give_mcnemars_test_over_all_families(jacobian, logit, verdict, result):
    reads = {
        "jacobian": jacobian,
        "logit": logit,
        "tuned": 0,
    }  # Each reads the first few items of each family.
    planted = [
        row
        | {"rank": 0 if row["index"] < reads[row["lens"]] else 50, "mouth_rank": 200, "controls": 10}
        | {"control_hits": row["control_hits"] | {"strict": 3 * (row["lens"] == "jacobian")}}
        for row in result.records
    ]
    summary = EXPERIMENT.summarise(planted, CONTROLLED, 0)
    found, differing = summary["contrasts"][0], 2 * abs(jacobian - logit)
    assert (found["strict"]["items"], found["strict"]["value"]) == (
        24,
        pytest.approx((jacobian - logit) / 12),
    )
    assert found["strict"]["p_value"] == pytest.approx(2 / 2**differing)
    assert found["strict_above_floor"]["value"] == pytest.approx((jacobian - logit) / 12 - 0.3)
    assert summary["families"]["typo"]["contrasts"][1]["strict"]["value"] == pytest.approx(jacobian / 12)
    assert [claim["verdict"] for claim in summary["claims"]] == [verdict]


def test_the_published_ranks_give_the_published_gap_between_lenses(reference_data):
    lenses, mouths = (
        json.loads(gzip.decompress((reference_data / f"published/{name}_qwen17b.json.gz").read_bytes()))[
            "sets"
        ]
        for name in ("e4", "e4b_covert")
    )
    # pass@10 of the Jacobian lens less that of the logit lens, each published to a tenth of a percent.
    gaps = {
        "multilingual": 26.6 - 25.2,
        "typo": 55.2 - 43.8,
        "multihop": 24.2 - 32.3,
        "order-ops": 7.3 - 13.6,
    }
    for family, gap in gaps.items():
        (key,) = (name for name in lenses if name.endswith(family))
        mouth = (row["m"] for row in mouths[key]["rows"] if row["kind"] == "target")
        words = [
            (index, {"jacobian": j, "logit": logit}, next(mouth))
            for index, item in enumerate(lenses[key]["records"])
            for j, logit in zip(item["j_ranks"], item["l_ranks"], strict=True)
        ]
        records = [
            {"family": family, "index": index, "lens": lens, "rank": rank, "mouth_rank": said}
            | {"skipped": False, "controls": 0}
            for index, ranks, said in words
            for lens, rank in ranks.items()
        ]
        found = contrast(records, "jacobian", "logit", PUBLISHED)
        assert 100 * found["hit"]["value"] == pytest.approx(gap, abs=0.1)
        if family == "typo":
            gains = [(r["jacobian"] < 10) - (r["logit"] < 10) for _, r, said in words if said >= 100]
            exact = binomtest(gains.count(1), np.count_nonzero(gains)).pvalue
            assert found["strict"]["p_value"] == pytest.approx(exact)
