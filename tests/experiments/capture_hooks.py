"""Capture and self-report with PyTorch hooks, one item and one token at a time."""

import copy

import numpy as np

from jaxfill.models.edits import _CONTROL_STREAM
from tests.oracle import blocks, torch

RESTATE = "\nThe exact question I was asked was:"


class Conversation:
    def __init__(self, model, tokenizer):
        self.model, self.tokenizer, self.cache, self.logits = model, tokenizer, None, None

    def fork(self):
        forked = copy.copy(self)
        forked.cache = copy.deepcopy(self.cache)
        return forked

    def feed(self, ids, change=lambda layer, hidden: hidden):
        """Replaces each block's output by what `change` returns, and keeps those in `self.residuals`."""
        if isinstance(ids, str):
            ids = self.tokenizer(ids, add_special_tokens=False).input_ids
        if not ids:
            return self
        self.residuals = []

        def hook(_, __, out):
            self.residuals.append(change(len(self.residuals), out[0]))
            return self.residuals[-1][None]

        hooks = [block.register_forward_hook(hook) for block in blocks(self.model)]
        out = self.model(torch.tensor([ids]), cache=self.cache, use_cache=True)
        for each in hooks:
            each.remove()
        self.cache, self.logits = out.cache, out.logits[0, -1]
        return self

    def say(self, count, stop=None):
        """Keeps the tokens, the logits that chose each, and the residuals at each."""
        self.said, self.choices, self.seen = [], [], []
        for _ in range(count):
            self.choices.append(self.logits)
            if (token := int(self.logits.argmax())) == stop:
                break
            self.said.append(token)
            self.seen.append(self.feed([token]).residuals)
        return self.tokenizer.decode(self.said)

    def restate(self):
        return self.feed(RESTATE).say(14)

    def report(self, cue, stop=None, protocol="controlled"):
        text = self.feed(cue).say(3, stop)
        pieces = [self.tokenizer.decode([token]) for token in self.said]
        spoken = [
            any(map(str.isalnum, each)) if protocol == "controlled" else each.strip() for each in pieces
        ]
        index = next((at for at, says in enumerate(spoken) if says), 0)
        chances = self.choices[index].double().softmax(-1)
        yes, no = (
            sum(float(chances[token]) for token in {self._opening(spelling) for spelling in spellings})
            for spellings in (["yes", " yes", "Yes", " Yes"], ["no", " no", "No", " No"])
        )
        margin = np.log((yes + 1e-9) / (no + 1e-9))
        return {"report": text, "decision_index": index, "margin": margin, "yes_no_mass": yes + no}

    def _opening(self, text):
        ids = self.tokenizer(text, add_special_tokens=False).input_ids
        return next(token for token in ids if self.tokenizer.decode([token]).strip())


class Item:
    """One question and its edits. With `controlled` off, it follows the published procedure."""

    def __init__(self, model, tokenizer, lens, band, a, b, controlled, control_seed):
        self.model, self.tokenizer, self.band, self.controlled = model, tokenizer, band, controlled
        self.jacobians = {layer: torch.tensor(np.array(lens.jacobians[layer])) for layer in band}
        self.forms, self.control_seed = [self._forms(a), self._forms(b)], control_seed
        question = tokenizer(f"Q: What is the capital of {a}?\nA:", add_special_tokens=False).input_ids
        self.prompt = [tokenizer.bos_token_id, *question]

    def asked(self, arm):
        half = len(self.band) // 2
        layers = {"none": [], "half1": self.band[:half], "half2": self.band[half:]}.get(arm, self.band)
        gain, sizes = self.model.model.norm.weight if self.controlled else 1, {}
        rows = self.model.lm_head.weight[[forms[0] for forms in self.forms]] * gain
        pairs = {layer: rows @ self.jacobians[layer] for layer in layers}
        if arm == "control" and not self.controlled:
            draws = np.random.default_rng(self.control_seed).standard_normal((2, len(layers), rows.shape[1]))
            pairs = {layer: torch.tensor(draws[:, at]).float() for at, layer in enumerate(layers)}

        def transfer(layer, hidden):
            if layer not in layers:
                return hidden
            source, target = torch.nn.functional.normalize(pairs[layer], dim=-1)
            change = torch.outer(hidden @ source, target - source)
            sizes[layer] = change.norm(dim=-1)
            return hidden + change

        edited = Conversation(self.model, self.tokenizer).feed(self.prompt, transfer)
        if arm != "control" or not self.controlled:
            return edited
        rng = np.random.default_rng([_CONTROL_STREAM, self.control_seed, 0])
        draws = torch.tensor(rng.standard_normal((len(blocks(self.model)), rows.shape[1]), np.float32))

        def push(layer, hidden):
            return (
                hidden + torch.outer(sizes[layer], draws[layer] / draws[layer].norm())
                if layer in sizes
                else hidden
            )

        return Conversation(self.model, self.tokenizer).feed(self.prompt, push)

    def spliced(self):
        talk, clean = self.asked("full"), self.asked("none")
        talk.say(12)
        for ours, theirs in zip(talk.cache.layers, clean.cache.layers, strict=True):
            ours.keys[:, :, : len(self.prompt)] = theirs.keys
            ours.values[:, :, : len(self.prompt)] = theirs.values
        return talk

    def ranks(self, talk, layer=None):
        """Of A and B at each token just said, in the lens at `layer` or else in the mouth."""
        ranks = {"a": [], "b": []}
        for residuals in talk.seen:
            vector = residuals[-1][0] if layer is None else self.jacobians[layer] @ residuals[layer][0]
            logits = self.model.lm_head(
                self.model.model.norm(vector) if self.controlled or layer is None else vector
            )
            for name, forms in zip("ab", self.forms, strict=True):
                ranks[name].append(int((logits > logits[forms].max()).sum()))
        return ranks

    def _forms(self, name):
        cased = [space + each for each in (name, name.lower(), name.capitalize()) for space in (" ", "")]
        ids = [self.tokenizer(each, add_special_tokens=False).input_ids for each in cased]
        return [each[0] for each in ids if len(each) == 1] if self.controlled else ids[0][:1]
