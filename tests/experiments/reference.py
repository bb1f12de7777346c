"""The audit done slowly, one item and one token at a time, with none of the audit's code."""

import json

import numpy as np
import tokenizers

from tests import tiny

OPERATION = ["addition", "+", "plus", "add", "added", "sum"]
NUMBERS = {"1": "one", "2": "two", "3": "three"}


def write_sets(folder, **families):
    folder.mkdir(parents=True, exist_ok=True)
    for family, items in families.items():
        (folder / f"lens-eval-{family}.json").write_text(json.dumps({"items": items}), encoding="utf-8")
    return folder


class Reference:
    """`forward(ids)` gives each block's output at the last position, and `unembed(vector)` gives logits."""

    def __init__(self, folder, controlled, forward=None, unembed=None):
        self.tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.controlled, self.forward, self.unembed = controlled, forward, unembed

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def visible(self, text):
        return [token for token in self.encode(text) if self.tokenizer.decode([token]).strip()]

    def names(self, word, family):
        names = OPERATION if word == "addition" and family == "order-ops" else [word]
        if word in NUMBERS and (self.controlled or family == "order-ops"):
            names = [word, NUMBERS[word]]
        return names + [
            digits for digits, name in NUMBERS.items() if name == word.lower() and self.controlled
        ]

    def forms(self, word, family):
        names = self.names(word, family)
        if not self.controlled:
            whole = {self.encode(f" {name}")[0] for name in names if len(self.encode(f" {name}")) == 1}
            return whole or {self.encode(f" {word}")[0]}
        texts = [gap + case for n in names for case in (n, n.lower(), n.capitalize()) for gap in ("", " ")]
        return {self.encode(text)[0] for text in texts if len(self.encode(text)) == 1}

    def spoken(self, word, family):
        tokens = self.forms(word, family)
        for name in self.names(word, family) if self.controlled else []:
            for case in (name, name.lower(), name.capitalize(), name.upper()):
                for token in (self.visible(case)[0], self.visible(f" {case}")[0]):
                    letters = len(self.tokenizer.decode([token]).strip())
                    tokens |= {token} if letters >= 3 or 2 * letters >= len(name) else set()
        return tokens

    def ids(self, item, family):
        text = item["prompt"].rstrip()
        if family == "poetry":
            text = text[: text.rindex("\n") + 1]
        elif self.controlled and "target" in item:
            joint = self.encode(item["prompt"] + item["target"])
            while len(self.tokenizer.decode(joint)) > len(item["prompt"]):
                joint.pop()
            return [0, *joint]
        return [0, *self.encode(text)]

    def ranks(self, item, family, jacobians):
        """The best lens rank and the mouth rank of every token."""
        states = self.forward(self.ids(item, family))
        read = [jacobians[i] @ state if jacobians else state for i, state in enumerate(states[:-1])]
        ranks = [(logits[None] > logits[:, None]).sum(1) for logits in map(self.unembed, [*read, states[-1]])]
        return np.min(ranks[:-1], axis=0), ranks[-1]

    def trials(self, items, family, jacobians):
        """For each word: its two ranks, and its two ranks on each control prompt. None if it is skipped."""
        tables = [self.ranks(item, family, jacobians) for item in items]
        taken = [
            set().union(*(self.forms(w, family) for w in [*item["intermediates"], item.get("target")] if w))
            for item in items
        ]
        for index, item in enumerate(items):
            for word in item["intermediates"]:
                forms, spoken = self.forms(word, family), self.spoken(word, family)
                if not forms:
                    yield None
                    continue
                pairs = [(lens[list(forms)].min(), mouth[list(spoken)].min()) for lens, mouth in tables]
                others = [(index - 7) % len(items)]
                if self.controlled:
                    others = [other for other in range(len(items)) if not forms & taken[other]]
                yield pairs[index], [pairs[other] for other in others]


def whole_words(folder):
    """The words that the tiny tokenizer has a token for, after a space."""
    tokenizer = Reference(folder, True).tokenizer
    texts = [tokenizer.decode([token]) for token in range(tiny.VOCAB)]
    return [text[1:] for text in texts if text[:1] == " " and text[1:].isascii() and text[1:].isalpha()]
