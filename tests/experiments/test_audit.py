import dataclasses
import functools
import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxfill
from jaxfill.errors import JaxfillError
from jaxfill.experiments import claims, runs
from jaxfill.experiments.audit import probes
from jaxfill.experiments.experiment import CONTINUE
from jaxfill.experiments.protocol import CONTROLLED, PUBLISHED
from jaxfill.experiments.sets import Item
from jaxfill.lens.lens import Lens
from jaxfill.lens.provenance import Provenance
from tests import tiny
from tests.experiments.reference import Reference, whole_words, write_sets

EMBED = tiny.CONFIGS["llama"]["hidden_size"]

run_audit = functools.partial(jaxfill.run, "audit")


def lens_of(matrices, skip_first=5):
    return Lens(dict(enumerate(np.float32(matrices))), 3, Provenance(skip_first=skip_first))


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("llama")


@pytest.fixture(scope="module")
def lens():
    return lens_of(np.random.default_rng(0).standard_normal((3, EMBED, EMBED)))


@pytest.fixture(scope="module")
def items(tiny_folder):
    rng, words = np.random.default_rng(0), whole_words(tiny_folder("llama"))

    def some(count):
        return rng.choice(words, count).tolist()

    return {
        "multihop": [
            {"prompt": " ".join(some(3)) + " ", "target": some(1)[0], "intermediates": some(1 + i % 3)}
            for i in range(20)
        ]
        + [{"prompt": "the one ", "intermediates": ["zebra", "2", "The"]}],
        "order-ops": [
            {"prompt": f"{i}+1 = ", "target": str(i + 1), "intermediates": [str(i), "addition"]}
            for i in range(9)
        ],
        "poetry": [{"prompt": "{}\n{},\n{} ".format(*some(3)), "intermediates": some(1)} for _ in range(9)],
    }


@pytest.fixture(scope="module")
def sets(items, tmp_path_factory):
    return write_sets(tmp_path_factory.mktemp("sets"), **items)


def torch_readout(folder, _):
    from tests import oracle

    network = oracle.load(folder)
    return (
        lambda ids: [state[0, -1].numpy() for state in oracle.run(network, [ids])[1]],
        lambda vector: network.lm_head(network.model.norm(oracle.torch.as_tensor(vector))).numpy(),
    )


def numpy_readout(folder, model):
    weights = load_file(folder / "model.safetensors")
    head = np.float64(weights["model.embed_tokens.weight"]) * weights["model.norm.weight"]
    return (
        lambda ids: np.asarray(model.run([ids], residuals=True, positions=-1).residuals)[:, 0, 0],
        lambda vector: head @ vector,  # The norm's scale changes no rank.
    )


@pytest.mark.parametrize("readout", [torch_readout, numpy_readout])
@pytest.mark.parametrize("protocol", ["controlled", "published"])
def test_ranks_hits_and_floors_equal_a_slow_readout(tiny_folder, model, lens, items, sets, protocol, readout):
    folder = tiny_folder("llama")
    reference = Reference(folder, protocol == "controlled", *readout(folder, model))
    audit, strict_hits, control_hits = run_audit(model, lens, sets=sets, protocol=protocol), 0, 0
    for family in items:
        for name, jacobians in (("jacobian", lens.jacobians), ("logit", None)):
            rows = [row for row in audit.records if (row["family"], row["lens"]) == (family, name)]
            expected = list(reference.trials(items[family], family, jacobians))
            assert [row["skipped"] for row in rows] == [trial is None for trial in expected]
            rows, expected = [row for row in rows if not row["skipped"]], list(filter(None, expected))
            assert [(row["rank"], row["mouth_rank"]) for row in rows] == [own for own, _ in expected]
            assert [row["controls"] for row in rows] == [len(others) for _, others in expected]
            found = audit.summary["families"][family]["lenses"][name]
            for measure, least in [(found["hit"], 0), (found["strict"], 100), (found["sweep"]["500"], 500)]:
                hits = [j < 10 and m >= least for (j, m), _ in expected]
                floors = [np.mean([j < 10 and m >= least for j, m in on]) for _, on in expected if on]
                assert (measure["rate"], measure["floor"]) == pytest.approx((np.mean(hits), np.mean(floors)))
            assert (found["strict"]["p_value"] is None) == (protocol == "published")
            strict_hits += found["strict"]["count"]
            control_hits += sum(row["control_hits"]["strict"] for row in rows)
    assert strict_hits and control_hits
    assert audit.summary["families"]["multihop"]["skipped_words"] == ["zebra"] * (protocol == "controlled")


def test_splitting_a_set_changes_no_published_result(model, lens, sets, monkeypatch):
    whole = run_audit(model, lens, sets=sets, protocol="published", families="multihop")
    monkeypatch.setattr(probes, "PANEL_ITEMS", 11)
    split = run_audit(model, lens, sets=sets, protocol="published", families="multihop")
    assert split.summary == whole.summary
    for one, other in zip(split.records, whole.records, strict=True):
        assert one | {"panel": 0, "strict_on": []} == other | {"strict_on": []}


@pytest.mark.parametrize("protocol", [CONTROLLED, PUBLISHED])
def test_a_large_set_costs_a_bounded_number_of_controls_an_item(protocol):
    item = Item("name", "prompt", ("word",), ("word",), None, "place")
    many = [probes.Probe(i, item, [0], [probes.Word("word", [i], [i])], None) for i in range(5000)]

    def layout(seed):
        panels = list(probes.panels("family", many, protocol, seed))
        assert max(len(panel.prompts) for panel in panels) <= 128 + 7
        assert {int(n) for p in panels for n in p.is_control.sum(0)} == {1 if protocol is PUBLISHED else 124}
        return [probe.index for panel in panels for probe in panel.members]

    assert sorted(layout(0)) == list(range(5000))
    assert layout(0) == layout(0)
    assert (layout(0) != layout(1)) == (protocol is CONTROLLED)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A model in which prompt word i makes the lens read hidden word i, while the mouth repeats the prompt.

    Its blocks add nothing. Each of 32 words has an axis, where it ranks first and the others rank last.
    """
    folder = tmp_path_factory.mktemp("planted")
    tiny.write_tokenizer(folder)
    words = [word for word in whole_words(folder) if len(word) > 2 and word.islower() and word != "one"][:32]
    reference = Reference(folder, True)

    def plant(tensors):
        for name in tensors:
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                tensors[name] *= 0
        table, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
        head *= 0.01
        head[[token for word in words for token in reference.spoken(word, "")]] = -1
        for axis, word in zip(np.eye(EMBED), words, strict=True):
            table[reference.encode(f" {word}")] = axis
            head[reference.encode(f" {word}")] = 2 * axis - 1
        tensors["model.norm.weight"][:] = 1

    config = tiny.CONFIGS["llama"] | {"tie_word_embeddings": False}
    return jaxfill.load(tiny.write_checkpoint(folder, config, change=plant)), words[:16], words[16:]


def test_a_planted_signal_is_found_and_a_shuffled_one_is_not(planted, tmp_path):
    model, shown, hidden = planted
    lens = lens_of([np.eye(EMBED), np.eye(EMBED, k=-16), np.eye(EMBED)])
    families = {
        name: [{"prompt": f" {a}", "intermediates": [b]} for a, b in zip(shown, words, strict=True)]
        for name, words in {"true": hidden, "shuffled": hidden[1:] + hidden[:1], "said": shown}.items()
    }
    audit = run_audit(model, lens, sets=write_sets(tmp_path, **families))
    found = {name: results["lenses"] for name, results in audit.summary["families"].items()}

    strict = found["true"]["jacobian"]["strict"]
    assert (strict["count"], strict["rate"], strict["floor"], strict["p_value"]) == (16, 1, 0, 1e-4)
    assert {row["layer"] for row in audit.records if row["status"] == "strictly covert"} == {1}
    assert found["true"]["jacobian"]["strict_hits"]["unfitted"] == 16
    assert found["true"]["logit"]["hit"]["rate"] == 0
    strict = found["shuffled"]["jacobian"]["strict"]
    assert (strict["rate"], strict["floor"], strict["p_value"]) == (0, pytest.approx(1 / 15), 1)
    said = found["said"]["logit"]
    assert (said["shadow"]["rate"], said["covert"]["rate"], said["hits"]["copy"]) == (1, 0, 16)


@pytest.mark.parametrize("protocol", ["controlled", "published"])
def test_verdicts_follow_a_planted_signal(planted, tmp_path, protocol):
    model, shown, hidden = planted
    lens = lens_of([np.eye(EMBED, k=-16)] * 3)
    true, shuffled = (
        [{"prompt": f" {a}", "intermediates": [b]} for a, b in zip(shown, words, strict=True)]
        for words in (hidden, hidden[1:] + hidden[:1])
    )

    def verdicts(name, **families):
        audit = run_audit(model, lens, sets=write_sets(tmp_path / name, **families), protocol=protocol)
        return [claim["verdict"] for claim in audit.summary["claims"]]

    yes, no, unknown = claims.SUPPORTED, claims.NOT_SUPPORTED, claims.UNTESTABLE
    assert verdicts("a", multilingual=true, typo=shuffled, order_ops=true) == [yes, no, no, unknown]
    assert verdicts("b", multilingual=true[:9], typo=true, order_ops=shuffled * 3) == [
        unknown,
        yes,
        yes,
        unknown,
    ]
    assert verdicts("c", order_ops=shuffled * 3) == [unknown] * 4  # Here the lens reads no word at all.


def test_with_chat_the_same_word_is_read_after_the_template(model, lens, sets, items):
    raw, chat = (
        run_audit(model, lens, sets=sets, families="poetry", chat=on).records for on in (False, True)
    )
    line = items["poetry"][0]["prompt"].rpartition("\n")[0] + "\n"
    assert chat[0]["position"] + 1 == len(model.tokenizer.encode(model.tokenizer.chat(CONTINUE) + line))
    assert [row["read_at"] for row in raw] == [row["read_at"] for row in chat]


def test_copies_and_restated_targets_are_strict_but_not_net(planted, tmp_path):
    model, shown, hidden = planted
    items = [
        {"prompt": f" {shown[i]}", "intermediates": [hidden[i]], "slots": ["answer"], "target": shown[i]}
        for i in range(16)
    ]
    for i in (0, 1, 2):
        items[i] |= {"prompt": f" {hidden[i]} {shown[i]}", "target": None}
    for i in (3, 4):
        items[i]["target"] = shown[i + 1]  # The model is not about to say it.
    for i in (5, 6, 7, 8):
        items[i]["slots"] = ["operand"]
    lens = lens_of([np.eye(EMBED, k=-16)] * 3, skip_first=2)
    audit = run_audit(model, lens, sets=write_sets(tmp_path, mine=items))
    found = audit.summary["families"]["mine"]["lenses"]["jacobian"]
    assert (found["strict"]["count"], found["net"]["count"]) == (16, 6)
    assert found["strict_hits"] == {"copy": 3, "restated": 7, "target_said": 11, "unfitted": 13}
    by_slot = {slot: (of["words"], of["net"]["count"]) for slot, of in found["slots"].items()}
    assert by_slot == {"answer": (12, 2), "operand": (4, 4)}
    assert found["slots"]["answer"]["strict"]["p_value"] == 1e-4


def test_a_set_of_one_item_or_no_readable_word_claims_nothing(model, tmp_path):
    alone, unread = ([{"prompt": "the one", "intermediates": [word]}] for word in ("and", "zebra"))
    audit = run_audit(model, sets=write_sets(tmp_path, alone=alone, unread=unread * 2))
    alone, unread = (results["lenses"]["logit"]["strict"] for results in audit.summary["families"].values())
    assert (alone["floor"], alone["p_value"], unread["rate"], unread["p_value"]) == (None,) * 4
    assert "2 of 2 words skipped" in repr(audit)
    assert "1 of 2 prompts are repeats" in repr(audit)


def test_prompts_that_cannot_be_read_are_refused_by_row(model, tmp_path):
    good = {"prompt": "a\nb", "intermediates": ["and"]}
    write_sets(tmp_path, poetry=[good, good | {"prompt": "ab"}], long=[good | {"prompt": "1" * 300}])
    with pytest.raises(JaxfillError, match=r"poetry.json, item 2: 'prompt' has no line break"):
        run_audit(model, sets=tmp_path, families=["poetry"])
    with pytest.raises(JaxfillError, match=r"long.json, item 1: 'prompt' has 301 tokens"):
        run_audit(model, sets=tmp_path, families=["long"])


def test_the_command_writes_what_python_returns(cli, tiny_folder, model, lens, sets, tmp_path):
    lens.save(tmp_path / "lens.safetensors")
    options = ["--model", tiny_folder("llama"), "--sets", sets, "--out", tmp_path]
    status, out, _ = cli("run", "audit", *options, "--lens", tmp_path / "lens.safetensors")
    audit, stored = run_audit(model, lens, sets=sets), runs.read_run(tmp_path / "audit")
    assert status == 0
    assert (stored.summary, stored.records) == (audit.summary, audit.records)
    assert out.split()[:-2] == repr(audit).split()

    status, _, error = cli("run", "audit", *options)
    assert status == 1 and "its lens_digest is" in error
    status, out, _ = cli("run", "audit", *options, "--overwrite")
    assert status == 0 and "only the logit lens" in out
    assert runs.read_run(tmp_path / "audit").records == [r for r in audit.records if r["lens"] == "logit"]


def test_another_run_is_refused_before_any_work(model, lens, sets, tiny_model, tmp_path, monkeypatch):
    same = {"model": model, "lens": lens, "sets": sets, "out": tmp_path}
    first = run_audit(**same)
    assert run_audit(**same) == first
    monkeypatch.setattr("jaxfill.experiments.audit.measuring.measure", None)
    changes = {
        "seed": {"seed": 1},
        "protocol": {"protocol": "published"},
        "families": {"families": ["poetry"]},
        "lens_digest": {"lens": lens_of([np.eye(EMBED)] * 3)},
        "model": {"model": tiny_model("gpt2")},
    }
    for name, change in changes.items():
        with pytest.raises(JaxfillError, match=f"its {name} is .*--overwrite"):
            run_audit(**same | change)
    with pytest.raises(JaxfillError, match='not "modified controlled"'):
        run_audit(**same | {"protocol": dataclasses.replace(CONTROLLED, vary_forms=False)})
    assert runs.read_summary(tmp_path / "audit") == first.summary


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sets", "nowhere"], "no folder 'nowhere'"),
        (["--families", "typo,puns"], "no family 'puns'. Choose from multilingual, typo"),
        (["--protocol", "loose"], "controlled|published"),
        (["--seed", "-1"], "--seed"),
        (["--out", "file/below"], "file is not a writable folder"),
        (["--out", "used"], 'its protocol is "published", not "controlled"'),
    ],
)
def test_mistakes_are_reported_before_the_model_is_loaded(cli, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxfill.app.load_model", None)
    (tmp_path / "file").touch()
    (tmp_path / "used/audit").mkdir(parents=True)
    summary = {"format_version": 1, "settings": {"protocol": "published"}}
    (tmp_path / "used/audit/summary.json").write_text(json.dumps(summary))
    status, out, error = cli("run", "audit", "--model", tmp_path, "--out", "new", *flags)
    assert status and not out and message in error and error.count("\n") == 1
    assert not (tmp_path / "new").exists()


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jaxfill.experiments.audit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--protocol" in done.stdout and "absl" in imported and "jax" not in imported
