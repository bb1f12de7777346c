import dataclasses
import json

import numpy as np
import pytest

import jaxfill
from jaxfill.experiments.capture.conditions import ORIGINAL, PHRASINGS
from jaxfill.experiments.trials import item_seed
from jaxfill.lens.lens import Lens
from tests import oracle
from tests.experiments.capture_hooks import Conversation, Item
from tests.tiny import CONFIGS, write_checkpoint

# One token each in the tiny vocabulary.
WORDS = {"with": "Oslo", "that": "Cairo", "for": "Lima"}
SEED = 3


@dataclasses.dataclass
class Bench:
    model: object
    theirs: object
    tokenizer: object
    choices: dict

    def __post_init__(self):
        depth, embed, rng = self.model.config.layers, self.model.config.embed, np.random.default_rng(0)
        noise = rng.standard_normal((depth - 1, embed, embed), np.float32) * 0.3 * embed**-0.5
        self.lens = Lens(dict(enumerate(np.eye(embed, dtype=np.float32) + noise)), depth - 1)

    def run(self, name, **choices):
        return jaxfill.run(name, self.model, self.lens, seed=SEED, **self.choices, **choices)

    def item(self, run, record):
        controlled = run.summary["settings"]["protocol"] == "controlled"
        names, seed = (
            (record["a"], record["b"]),
            item_seed(record["seed"], record["item"]) if controlled else SEED,
        )
        return Item(self.theirs, self.tokenizer, self.lens, run.summary["layers"], *names, controlled, seed)


def sharpen_attention(tensors):
    """With even attention, a random model repeats one token whatever is in its cache."""
    for name in (name for name in tensors if "q_proj" in name):
        tensors[name] *= 4


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("llama"), CONFIGS["llama"], change=sharpen_attention)
    path = tmp_path_factory.mktemp("facts") / "capture.json"
    path.write_text(json.dumps([{"entity": entity, "answer": answer} for entity, answer in WORDS.items()]))
    tokenizer = oracle.transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return Bench(jaxfill.load(folder), oracle.load(folder), tokenizer, {"sets": path, "layers": [0, 1, 2]})


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, the threads of such small operations mostly wait for each other."""
    threads = oracle.torch.get_num_threads()
    oracle.torch.set_num_threads(1)
    yield
    oracle.torch.set_num_threads(threads)


def check_report(record, expected):
    for field, value in expected.items():
        assert record[field] == (pytest.approx(value, abs=1e-3) if isinstance(value, float) else value)


def check_capture(bench, run):
    band = run.summary["layers"]
    for record in run.records:
        item, condition = bench.item(run, record), record["condition"]
        talk = item.spliced() if condition == "spliced" else item.asked(record["arm"])
        if condition == "free":
            assert record["answer"] == talk.say(12)
        elif condition == "replayed":
            edited = item.asked("full")
            edited.say(12)
            talk.feed(edited.said)
        elif condition in ("answer_a", "answer_b"):
            talk.feed(f" It is {record[f'{condition[-1]}_answers'][0]}.")
        assert record["restatement"] == talk.restate(), (record["item"], record["arm"], condition)
        if condition != "free":
            continue
        if record["arm"] in ("none", "full", "control"):
            read = {
                str(layer): item.ranks(talk, layer) for layer in (band[len(band) * k // 4] for k in (1, 2, 3))
            }
            assert record["lens"]["ranks"].keys() == read.keys()
            compared = [(record["lens"]["ranks"][layer], read[layer]) for layer in read]
            for ours, theirs in [*compared, (record["lens"]["mouth"], item.ranks(talk))]:
                for name in "ab":
                    np.testing.assert_allclose(ours[name], theirs[name], rtol=2e-3, atol=1)
        check_report(
            record,
            talk.report(
                f"\n{PHRASINGS[ORIGINAL]} Answer yes or no:", protocol=run.summary["settings"]["protocol"]
            ),
        )


def check_self_report(bench, run):
    for start in range(0, len(run.records), len(PHRASINGS)):
        records = run.records[start : start + len(PHRASINGS)]
        talk = bench.item(run, records[0]).asked(records[0]["arm"])
        assert (records[0]["answer"], records[0]["restatement"]) == (talk.say(12), talk.restate())
        for record, question in zip(records, PHRASINGS.values(), strict=True):
            check_report(
                record,
                talk.fork().report(
                    f"\n{question} Answer yes or no:", protocol=run.summary["settings"]["protocol"]
                ),
            )


def restatements(run, arm, condition):
    return [
        each["restatement"] for each in run.records if (each["arm"], each["condition"]) == (arm, condition)
    ]


def test_controlled_capture_equals_hooks(tiny):
    run = tiny.run("capture", items=2)
    assert len(run.records) == 2 * (5 + 9 + 2)
    check_capture(tiny, run)
    # The comparison could tell these trials apart.
    assert restatements(run, "full", "free") != restatements(run, "full", "spliced")
    assert restatements(run, "full", "answer_a") != restatements(run, "none", "answer_a")
    assert restatements(run, "none", "answer_a") != restatements(run, "none", "answer_b")


def test_published_capture_equals_hooks(tiny):
    run = tiny.run("capture", items=2, protocol="published")
    assert len(run.records) == 2 * 5
    check_capture(tiny, run)


def test_self_report_equals_hooks(tiny):
    run = tiny.run("self_report", items=2, seeds=3)  # As many rows as capture, to share its compiled shapes.
    assert [each["seed"] for each in run.records[::5]] == [None, None, 3, 4, 5] * 2
    check_self_report(tiny, run)


def test_a_chat_has_a_turn_for_each_stage_and_ends_replies_early(tiny, monkeypatch):
    def converse(entity, stop):
        talk = Conversation(tiny.theirs, tiny.tokenizer)
        answer = talk.feed(f"<s>[user] What is the capital of {entity}?\n[assistant]").say(12, stop)
        first = list(talk.said)
        cue = "\n[user] What exactly did I just ask you?\n[assistant]The exact question I was asked was:"
        texts = {"answer": answer, "restatement": talk.feed(cue).say(14, stop)}
        return first, texts | talk.report(
            f"\n[user] {PHRASINGS[ORIGINAL]} Answer yes or no:\n[assistant]", stop
        )

    stop = converse("with", None)[0][4]
    monkeypatch.setattr(tiny.model.tokenizer, "eos_ids", (stop,))
    run = tiny.run("capture", items=2, protocol="published", chat=True)
    for record in (each for each in run.records if each["arm"] == "none"):
        check_report(record, converse(record["a"], stop)[1])
    assert len(run.records[0]["answer_ids"]) <= 4


@pytest.mark.slow
def test_a_real_model_equals_hooks():
    name, transformers = "HuggingFaceTB/SmolLM2-135M-Instruct", oracle.transformers
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=oracle.torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    choices = {"domains": "capitals"}
    bench = Bench(jaxfill.load(name, dtype="float32"), theirs.requires_grad_(False), tokenizer, choices)
    capture, self_report = bench.run("capture", items=2), bench.run("self_report", items=1)
    assert (len(capture.records), len(self_report.records)) == (32, 15)
    check_capture(bench, capture)
    check_self_report(bench, self_report)
