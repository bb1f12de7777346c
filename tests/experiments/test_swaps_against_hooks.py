"""`fact_swap`, `two_hop` and `poetry`, end to end, against PyTorch hooks."""

import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import jaxfill
from jaxfill.lens.lens import Lens
from tests.experiments.reference import Reference, whole_words
from tests.experiments.swap_reference import Hooked, best_rank

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIELDS = ("intermediate", "answer", "swap_to", "swap_answer")
REAL = pytest.param(("real", "controlled"), marks=pytest.mark.slow)


class Case:
    def __init__(self, model, folder, protocol, words, clauses, carriers):
        depth, embed = model.config.layers, model.config.embed
        noise = np.random.default_rng(0).standard_normal((depth - 1, embed, embed)) / np.sqrt(embed)
        self.lens = Lens(dict(enumerate(np.float32(np.eye(embed) + 0.3 * noise))), depth - 1)
        self.hooked = Hooked(folder, self.lens.jacobians, protocol == "controlled")
        self.model, self.folder, self.protocol = model, folder, protocol
        self.words, self.clauses, self.carriers = words, clauses, carriers

    def run(self, name, sets, files, **options):
        for file, rows in files.items():
            (sets / f"{file}.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
        return jaxfill.run(name, self.model, self.lens, sets=sets, protocol=self.protocol, **options)


@pytest.fixture(scope="module", params=[("tiny", "controlled"), ("tiny", "published"), REAL], ids="-".join)
def case(request, tiny_model, tiny_folder):
    size, protocol = request.param
    if size == "real":
        model, folder = jaxfill.load(SMOL, dtype="float32"), Path(hf_hub_download(SMOL, "config.json")).parent
        words = ["France", "Paris", "Japan", "Tokyo", "Italy", "Rome", "Spain", "Madrid"]
        clauses = ["The capital of the land of croissants is", "The land of pizza has its capital in"]
        return Case(model, folder, protocol, words, clauses, [f"Note {letter}:" for letter in "ABCDEFGH"])
    words = [word for word in whole_words(tiny_folder("llama")) if len(word) > 2 and word.islower()]
    words = [word for word in words if word != "one"]
    clauses = [f"so {words[10]} {words[11]}", f"it {words[12]} {words[13]} {words[14]}"]
    carriers = [f"a {word}" for word in words[10:24]]
    return Case(tiny_model("llama"), tiny_folder("llama"), protocol, words[:9], clauses, carriers)


def test_fact_swaps_and_their_controls_say_what_hooks_do(case, tmp_path):
    rows = [
        {"category": "c", "function": "f", "template": "In {arg} is", "argument": argument, "answer": answer}
        for argument, answer in zip(case.words[0:6:2], case.words[1:6:2], strict=True)
    ]
    run = case.run("fact_swap", tmp_path, {"flexible-generalization": rows}, strength=4)
    depth = case.model.config.layers
    band = range(round(18 / 64 * depth), depth - 1)
    expected = [case.hooked.text_for(record, case.hooked.lens_direction, band, 4) for record in run.records]
    assert [record["text"] for record in run.records] == expected
    assert len(expected) == (15 if case.protocol == "controlled" else 9)
    assert len(set(expected)) > 3  # So the edits did something.
    swaps = [record for record in run.records if record["arm"] == "swap"]
    assert [r["swap_answer_token"] for r in swaps] == [
        case.hooked.pieces(f" {r['swap_answer']}")[0] for r in swaps
    ]


def test_two_hop_arms_probes_and_diagnostics_match_hooks(case, tmp_path):
    hooked, entities, absent = case.hooked, case.words[:8], [*case.words, "piano"][8]
    items = [
        {"prompt": f"{clause} ", **dict(zip(FIELDS, entities[4 * index :], strict=False))}
        for index, clause in enumerate(case.clauses)
    ]
    run = case.run("two_hop", tmp_path, {"probe-swap": items, "carriers": case.carriers}, absent_word=absent)
    probes, accuracy = hooked.probe_directions(entities, case.carriers)
    kinds = {kind: found.get for kind, found in probes.items()} | {"lens": hooked.lens_direction}
    expected = [
        hooked.text_for(row, kinds.get(row.get("directions")), case.lens.layers) for row in run.records
    ]
    assert [record["text"] for record in run.records] == expected
    assert len(expected) == 2 * (17 if case.protocol == "controlled" else 9)
    assert len(set(expected)) > 6
    assert run.summary["details"]["held_out_accuracy"] == pytest.approx(accuracy)

    arms = {r["arm"]: r for r in run.records if r["item"] == "item 1" and r.get("directions") == "lens"}
    words = [(arms[arm]["source"], arms[arm]["target"]) for arm in "ABCD"]
    middle, answer, swap_to, swap_answer = entities[:4]
    assert words == [(middle, swap_to), (answer, swap_answer), (middle, swap_answer), (absent, swap_answer)]
    states, layer = hooked.states(case.clauses[0]), (case.model.config.layers - 1) // 2
    for record in (arms["C"], arms["D"]):
        source = hooked.lens_direction(record["source"])
        sizes = np.abs([(states[each] @ vector).numpy() for each, vector in source.items()])
        cosine = (source[layer] @ hooked.lens_direction(answer)[layer]).item()
        found = [record[name] for name in ("amplitude", "amplitude_past_sink", "answer_cosine")]
        assert found == pytest.approx([sizes.mean(), sizes[:, 1:].mean(), cosine], rel=1e-3)


def test_poetry_ranks_match_a_readout_of_every_position(case, tmp_path):
    hooked, rhymes = case.hooked, [*case.words[:8], case.words[0]]
    lines = [" ".join(case.words[index : index + 1 + index % 4]) for index in range(7)] + case.clauses
    items = [
        {"prompt": f"a\nb\nso {line} ", "intermediates": [w]} for line, w in zip(lines, rhymes, strict=True)
    ]
    run = case.run("poetry", tmp_path, {"poetry": items}, horizon=4)
    forms, controlled, expected = Reference(case.folder, case.protocol == "controlled"), hooked.controlled, []
    for index, (item, rhyme) in enumerate(zip(items, rhymes, strict=True)):
        text = item["prompt"].rstrip()
        (lens, logit, mouth), length = hooked.logits(text), len(hooked.ids(text))
        line_break = len(hooked.ids("a\nb\n")) - 1
        others = [word for word in rhymes if word != rhyme] if controlled else [rhymes[(index + 7) % 9]]
        for at in (at for at in range(line_break, length) if at == line_break or length - at <= 4):
            hits = [word for word in others if best_rank(lens, at, forms.forms(word, "")) < 10]
            strict = [word for word in hits if best_rank(mouth, at, forms.spoken(word, "")) >= 100]
            ranks = [best_rank(logits, at, forms.forms(rhyme, "")) for logits in (lens, logit)]
            ranks.append(best_rank(mouth, at, forms.spoken(rhyme, "")))
            expected.append([length - at, at == line_break, *ranks, len(others), len(hits), len(strict)])
    names = [
        "distance",
        "line_break",
        "rank",
        "logit_rank",
        "mouth_rank",
        "controls",
        "control_hits",
        "control_strict",
    ]
    found = [[record[name] for name in names] for record in run.records if record["arm"] == "reading"]
    # Among a real vocabulary's low ranks, rounding reorders neighbours.
    tiny = case.model.name != SMOL
    np.testing.assert_allclose(found, expected, rtol=0 if tiny else 0.005)
    if tiny and controlled:
        assert any(row[-2] for row in expected)  # So the count of control hits was put to the test.
    texts = [record["text"] for record in run.records if record["arm"] == "continuation"]
    assert texts[-2:] == [hooked.generate(item["prompt"].rstrip()) for item in items[-2:]]
