"""The transport cone, against eigenvalues and planted answers."""

import itertools
import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxfill.errors import JaxfillError
from jaxfill.experiments import claims, runs
from jaxfill.experiments.cone import EXPERIMENT, against_false_positives
from jaxfill.experiments.running import run
from jaxfill.experiments.sources import Source
from jaxfill.lens.geometry import cone_shape, cosines
from jaxfill.lens.lens import Lens
from jaxfill.text.tokenizer import Tokenizer
from tests import tiny
from tests.checkpoints.test_ends import write_sharded
from tests.experiments.reference import whole_words

FIELDS = ("intermediate", "answer", "swap_to", "swap_answer")
ENDS = {
    "llama": ("model.embed_tokens.weight", "model.norm.weight"),
    "gemma2": ("model.embed_tokens.weight", "model.norm.weight"),
    "gpt2": ("transformer.wte.weight", "transformer.ln_f.weight"),
}


def lens_of(matrices):
    return Lens(dict(enumerate(np.float32(matrices))), -1)


RANDOM = lens_of(np.random.default_rng(0).standard_normal((3, 32, 32)))


@pytest.fixture(scope="module")
def words(tiny_folder):
    return whole_words(tiny_folder("llama"))[:72]


@pytest.fixture(scope="module")
def sets(words, tmp_path_factory):
    folder, listed = tmp_path_factory.mktemp("sets"), [*words, "zebra", "7", *words[:2]]
    items = [dict(zip(FIELDS, listed[at : at + 4], strict=True)) for at in range(0, len(listed), 4)]
    (folder / "probe-swap.json").write_text(json.dumps({"items": items}))
    return folder


def units(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def by_eigenvalues(vectors):
    spectrum = np.linalg.eigvalsh(np.float64(units(vectors) @ units(vectors).T))
    return spectrum.sum() ** 2 / np.square(spectrum).sum()


def test_a_shared_component_narrows_the_cone_only_until_it_is_centred():
    vectors = np.hstack([np.eye(20), np.ones((20, 1))]) * np.arange(1, 21)[:, None]  # Every cosine is a half.
    assert list(cone_shape(cosines(vectors)).values()) == pytest.approx([20 / (1 + 19 / 4), 0.5, 0.5, 0.5])
    centred = cone_shape(cosines(vectors, centred=True))
    assert list(centred.values()) == pytest.approx([19, -1 / 19, -1 / 19, 1 / 19])


def test_the_cosine_summaries_leave_out_the_diagonal():
    shape = cone_shape(cosines(np.array([[1, 0], [3, 4], [-1, 0]])))  # The cosines are 0.6, -1 and -0.6.
    assert list(shape.values()) == pytest.approx([9 / 6.44, -1 / 3, -0.6, 2.2 / 3])
    with pytest.raises(JaxfillError, match="1 of the 2 vectors have no direction"):
        cosines(np.array([[1, 0], [0, 0]]))


@pytest.mark.parametrize(("family", "protocol"), list(itertools.product(ENDS, ["controlled", "published"])))
def test_every_layers_dimension_equals_that_from_eigenvalues(family, protocol, tiny_folder, sets, words):
    folder = tiny_folder(family)
    head, weight = map(load_file(folder / "model.safetensors").get, ENDS[family])
    tokenizer = Tokenizer.load(folder)
    rows = head[[tokenizer.encode(f" {word}", bos=False)[0] for word in words]]
    if protocol == "controlled":
        rows = rows * (weight + (family == "gemma2"))
        rows = rows - rows.mean(1, keepdims=True) * (family == "gpt2")

    summary = run("cone", folder, RANDOM, sets=sets, protocol=protocol).summary

    assert summary["details"] == {"words": words, "skipped": ["zebra", "7"], "layer": 1}
    assert summary["judged"] == ("centred" if protocol == "controlled" else "uncentred")
    assert {"layer": 1} | summary["transported"] == summary["profile"][1]
    matrices = [np.eye(32), *RANDOM.jacobians.values()]
    for found, matrix in zip([summary["raw"], *summary["profile"]], matrices, strict=True):
        vectors = units((matrix.T @ rows.T).T)
        assert found["uncentred"]["dimension"] == pytest.approx(by_eigenvalues(vectors), rel=1e-5)
        assert found["centred"]["dimension"] == pytest.approx(
            by_eigenvalues(vectors - vectors.mean(0)), rel=1e-5
        )


@pytest.mark.parametrize(("rank", "verdict"), [(2, claims.SUPPORTED), (32, claims.NOT_SUPPORTED)])
def test_a_projection_narrows_the_cone_and_a_rotation_does_not(rank, verdict, tiny_folder, sets):
    rotation = np.linalg.qr(RANDOM.jacobians[0])[0]
    result = run("cone", tiny_folder("llama"), lens_of([rotation * (np.arange(32) < rank)] * 3), sets=sets)
    assert result.summary["claims"][0]["verdict"] == verdict
    assert result.summary["transported"]["centred"]["dimension"] <= rank
    paired = [
        row["item"].split(", ") for row in result.records if (row["kind"], row["arm"]) == ("pair", "raw")
    ]
    assert len(paired) == result.summary["overlap"]["items"] == len(set(np.ravel(paired))) / 2 == 36


def test_a_narrowing_that_is_one_shared_component_counts_only_under_the_published_protocol(sets, tmp_path):
    def share(stored):
        stored["model.embed_tokens.weight"][:, 0], stored["model.norm.weight"][:] = 0.02, 1

    folder = tiny.write_checkpoint(tmp_path, tiny.CONFIGS["llama"], change=share)
    lens = lens_of([np.diag([100] + [1] * 31)] * 3)
    for protocol, verdict in {"published": claims.SUPPORTED, "controlled": claims.NOT_SUPPORTED}.items():
        assert (
            run("cone", folder, lens, sets=sets, protocol=protocol).summary["claims"][0]["verdict"] == verdict
        )


def test_a_loaded_model_and_the_command_give_one_run(tiny_model, tiny_folder, sets, tmp_path, cli):
    RANDOM.save(tmp_path / "lens.safetensors")
    flags = ["--model", tiny_folder("llama"), "--lens", tmp_path / "lens.safetensors", "--sets", sets]
    status, shown, _ = cli("run", "cone", *flags, "--out", tmp_path)
    result = run("cone", tiny_model("llama"), RANDOM, sets=sets)
    assert status == 0 and runs.read_summary(tmp_path / "cone") == result.summary
    assert f"{result.summary['raw']['centred']['dimension']:.2f}" in shown and "2 of 74 words" in shown


def test_an_unknown_family_runs_only_without_the_gain(sets, tmp_path):
    folder = write_sharded(tmp_path / "new", {"model_type": "novel", "num_hidden_layers": 4})
    assert len(run("cone", folder, RANDOM, sets=sets, protocol="published").summary["profile"]) == 3
    with pytest.raises(JaxfillError, match="'novel'"):
        run("cone", folder, RANDOM, sets=sets)


def test_too_few_words_cannot_be_tested(tiny_folder, tmp_path):
    (tmp_path / "probe-swap.csv").write_text(f"{','.join(FIELDS)}\nthe,zebra,quagga,okapi\n")
    result = run("cone", tiny_folder("llama"), RANDOM, sets=tmp_path)
    assert result.summary["claims"][0]["verdict"] == claims.UNTESTABLE and "3 of 4 words" in repr(result)


def test_the_official_set_has_the_articles_208_entities(reference_data, monkeypatch):
    official = reference_data / "official/experiments/probe-swap.json"
    monkeypatch.setattr("jaxfill.hub.download_pinned", lambda *_: official)
    assert len(EXPERIMENT.load(Source("official"), {})) == 208


def summaries(dimensions, rates):
    def header(experiment, index):
        settings = {"model": f"m{index}", "lens_digest": f"lens {index}", "protocol": "published"}
        return {"experiment": experiment, "settings": settings}

    cones = [
        header("cone", index)
        | {"judged": "uncentred", "transported": {"uncentred": {"dimension": dimension}}}
        for index, dimension in enumerate(dimensions)
    ]
    captures = [
        header("capture", index) | {"lens_agreement": {"false_positives": {"value": rate, "items": 56}}}
        for index, rate in enumerate(rates)
    ]
    return cones, captures[::-1]


def test_the_articles_four_models_describe_a_relation_but_cannot_test_it():
    found = against_false_positives(*summaries([7.6, 2.3, 6.6, 11.5, 5.2], [0.036, 0.339, 0.339, 0.089]))
    assert [point["model"] for point in found["points"]] == ["m1", "m2", "m0", "m3"]
    assert found["left_out"] == ["m4"]
    # Ranks 1, 2, 3, 4 against 3.5, 3.5, 1, 2. Four of the 24 orders are as low.
    assert (found["spearman"], found["p_value"]) == pytest.approx((-3.5 / np.sqrt(5 * 4.5), 8 / 24))
    assert "p = 0.08" in found["caveat"]


def test_the_relation_needs_enough_different_models_under_one_protocol():
    five = against_false_positives(*summaries([1, 2, 3, 4, 5], [0.5, 0.4, 0.3, 0.2, 0.1]))
    assert (five["spearman"], five["p_value"]) == pytest.approx((-1, 2 / 120))
    assert against_false_positives(*summaries([1, 2], [0.2, 0.1]))["spearman"] is None
    assert against_false_positives(*summaries([1, 2, 3], [0, 0, 0]))["spearman"] is None
    for setting, value, cause in [("protocol", "controlled", "one protocol"), ("model", "m1", "one model")]:
        cones, captures = summaries([1, 2, 3], [0.1, 0.2, 0.3])
        cones[0]["settings"][setting] = value
        with pytest.raises(JaxfillError, match=cause):
            against_false_positives(cones, captures)
