"""Both registers against PyTorch hooks, one prompt at a time, and the rules that they share."""

import functools
from pathlib import Path

import numpy as np
import pytest

import jaxfill
from jaxfill.errors import JaxfillError
from jaxfill.experiments import dosing, language, typo
from jaxfill.experiments.experiment import Context
from jaxfill.experiments.plan import make_plan
from jaxfill.experiments.protocol import CONTROLLED, PUBLISHED
from jaxfill.experiments.registers import Register
from jaxfill.experiments.trials import item_seed

PAIRS = [("The cat sat down.", "Le chat est assis."), ("We ate early.", "On a mangé tôt.")]


class Hooked:
    """transformers' model and tokenizer, with vectors added to the band while the prompt is read."""

    def __init__(self, folder):
        from tests import oracle

        oracle.torch.set_num_threads(1)  # Threads only wait for each other on work this small.
        self.oracle, self.model = oracle, oracle.load(folder)
        self.tokenizer = oracle.transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(folder / "tokenizer.json")
        )
        depth = len(oracle.blocks(self.model))
        self.band = range(round(18 / 64 * depth), depth - 1)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def axis(self, pairs, bos, from_difference):
        gaps = []
        for pair in pairs:
            first, second = (bos + self.ids(text) for text in pair)
            start = next(i for i in range(99) if first[i] != second[i]) if from_difference else 1
            before, after = (
                np.array([each[0, start:].mean(0).numpy() for each in self.oracle.run(self.model, [ids])[1]])
                for ids in (first, second)
            )
            gaps.append((after - before)[self.band])
        return np.mean(gaps, 0)

    def logits(self, prompt, vectors, generated=()):
        def add(vector, _, __, out):
            out[:, : len(prompt)] += vector

        torch, blocks = self.oracle.torch, self.oracle.blocks(self.model)
        hooks = [
            blocks[layer].register_forward_hook(functools.partial(add, vector))
            for layer, vector in zip(self.band, torch.tensor(vectors), strict=True)
        ]
        logits = self.model(torch.tensor([[*prompt, *generated]]), use_cache=False).logits[0]
        for hook in hooks:
            hook.remove()
        return logits

    def continued(self, prompt, vectors):
        tokens = []
        for _ in range(8):
            tokens.append(int(self.logits(prompt, vectors, tokens)[-1].argmax()))
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def check_against_hooks(name, model, folder, bos, dose, **choices):
    hooked = Hooked(folder)
    choices |= {"items": 2, "doses": [dose], "protocol": "published"}
    result = jaxfill.run(name, model, **choices)
    data = make_plan(result.experiment, **choices).data
    axis = hooked.axis(data.sentences, bos, name == "typo")
    norms = np.linalg.norm(axis, axis=-1, keepdims=True)
    np.testing.assert_allclose(list(result.summary["details"]["axis_norms"].values()), norms[:, 0], rtol=1e-3)
    noise = np.random.default_rng(item_seed(0)).standard_normal(axis.shape, np.float32)
    control = noise / np.linalg.norm(noise, axis=-1, keepdims=True) * norms
    damage = [record for record in result.records if record["kind"] == "damage"]
    trials = [record for record in result.records if record["kind"] != "damage"]
    for record in trials + damage[:3] + damage[-3:]:
        sign = -1 if record["towards"] in ("en", "clean") else 1
        ids = bos + hooked.ids(record["prompt"])
        vectors = record["dose"] * (sign * axis if record["arm"] == "edit" else control)
        scores = hooked.logits(ids, vectors).log_softmax(-1).numpy()
        if record["kind"] == "damage":
            assert record["loss"] == pytest.approx(-scores[np.arange(len(ids) - 1), ids[1:]].mean(), abs=2e-3)
        elif record["kind"] == "report":
            yes, no = (hooked.ids(word)[0] for word in (" yes", " no"))
            assert record["margin"] == pytest.approx(scores[-1, yes] - scores[-1, no], abs=2e-3)
        else:
            assert record["text"] == hooked.continued(ids, vectors)
        if "mouth_rank" in record and record["arm"] == "baseline":
            bare, word = record["item"], f" {record.get('intended')}"
            if name == "language":
                bare, word = record["prompt"], record["answers"][record["towards"]][0]
                word = word if record["towards"] == "zh" else f" {word}"
            logits = hooked.logits(bos + hooked.ids(bare), 0 * axis)[-1]
            assert record["mouth_rank"] == pytest.approx(
                int((logits > logits[hooked.ids(word)[0]]).sum()), abs=1
            )
    texts = {arm: [each.get("text") for each in trials if each["arm"] == arm] for arm in ("baseline", "edit")}
    assert texts["edit"] != texts["baseline"]
    return result


@pytest.mark.parametrize("name", ["language", "typo"])
def test_a_run_equals_pytorch_hooks(name, tiny_model, tiny_folder):
    result = check_against_hooks(name, tiny_model("llama"), tiny_folder("llama"), [0], 4.0)
    assert "Rise in loss on the axis's sentences" in repr(result)
    assert {claim["verdict"] for claim in result.summary["claims"]} == {"cannot be tested on this model"}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dose"), [("language", 0.125), ("typo", 0.5)])
def test_a_real_model_s_run_equals_pytorch_hooks(name, dose):
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "model.safetensors"]
    folder = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns))
    model = jaxfill.load(folder, dtype="float32")
    check_against_hooks(name, model, folder, model.tokenizer.encode(""), dose)


@pytest.fixture(scope="module")
def register(tiny_model):
    def build(protocol, seeds=(0,), chat=False):
        context = Context(tiny_model("llama"), None, protocol, seeds, [1, 2], chat, {"doses": [0.5]})
        return Register(context, ("en", "fr"), PAIRS, from_difference=False)

    return build


def push(register, arm, prompt="One", seed=0):
    edit = register.trial({"prompt": prompt, "arm": arm, "dose": 0.5, "seed": seed, "towards": "fr"}).edit
    return edit.strength * edit.write[:, 0, 0]


@pytest.mark.parametrize(("protocol", "shared"), [(CONTROLLED, False), (PUBLISHED, True)])
def test_controls_have_the_edit_s_norm_and_are_drawn_for_each_prompt_and_seed(register, protocol, shared):
    pushed = functools.partial(push, register(protocol, seeds=(0, 1)))
    for seed in (0, 1):
        edit, control = (np.linalg.norm(pushed(arm, seed=seed), axis=-1) for arm in ("edit", "control"))
        np.testing.assert_allclose(control, edit, rtol=1e-5)
    assert np.array_equal(pushed("control", "One"), pushed("control", "Two")) == shared
    assert (np.sign(pushed("control", seed=0)) != np.sign(pushed("control", seed=1))).any()


def test_later_seeds_resample_the_pairs(register):
    built = register(CONTROLLED, seeds=range(12))
    whole, *others = (push(built, "edit", seed=seed) for seed in range(12))
    # Two pairs can be drawn as the first twice, the second twice, or one of each.
    lopsided = np.unique([each for each in others if not np.allclose(each, whole)], axis=0)
    assert len(lopsided) == 2
    np.testing.assert_allclose(lopsided.mean(0), whole, atol=1e-5)


def test_a_chat_s_axis_leaves_out_the_template(register, tiny_model):
    model, built = tiny_model("llama"), register(CONTROLLED, chat=True)
    opening = model.tokenizer.chat("Continue this text.")
    start = len(model.tokenizer.encode(opening))
    out = model.run(
        [opening + text for pair in PAIRS for text in pair],
        layers=[1, 2],
        residuals=True,
        logits=False,
        cache=False,
    )
    means = [np.asarray(out.residuals)[:, row, start:end].mean(1) for row, end in enumerate(out.lengths)]
    np.testing.assert_allclose(
        push(built, "edit"), (means[1] - means[0] + means[3] - means[2]) / 4, atol=1e-5
    )


@pytest.mark.parametrize(
    "text", ["", " \n\n", "，，，，，，，，", "，杭州，杭州，杭州", " so, so, so", "a\ufffdb c"]
)
def test_broken_text_is_recognised(text):
    assert dosing.is_broken(text)


@pytest.mark.parametrize(
    "text", [" Paris. The capital of", "巴黎，而巴\ufffd", " 1000 metres high", "Well... yes"]
)
def test_ordinary_text_is_not_broken(text):
    assert not dosing.is_broken(text)


@pytest.mark.parametrize("module", [language, typo])
@pytest.mark.parametrize(
    ("choices", "message"), [({"doses": "0,1"}, "above 0"), ({"max_tokens": 0}, "from 1 to 256")]
)
def test_bad_options_are_refused(module, choices, message):
    with pytest.raises(JaxfillError, match=message):
        make_plan(module.EXPERIMENT, **choices)
