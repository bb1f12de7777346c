"""What `language` and `typo` share. Each adds a difference of mean residuals to every layer of the band.

`dosing` reads the records that this makes.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from jaxfill.errors import JaxfillError
from jaxfill.experiments import tokens
from jaxfill.experiments.experiment import Context, Json, Option

if TYPE_CHECKING:
    from jaxfill.experiments.trials import Batch, Trial

MAX_TOKENS = 256
_UNEMBEDDED_ROWS = 128

Pair = tuple[str, str]  # One sentence on each side of the axis, which points from the first to the second.


def options(doses: tuple[float, ...]) -> list[Option]:
    return [
        Option("doses", doses, "Multiples of the axis to add at each layer. They compound across layers."),
        Option("max_tokens", 8, "Tokens to generate for each trial."),
    ]


def check_options(chosen: Mapping[str, Any]) -> None:
    if min(chosen["doses"]) <= 0:
        raise JaxfillError(f"doses must be above 0, not {min(chosen['doses']):g}. Both directions are run.")
    if not 1 <= chosen["max_tokens"] <= MAX_TOKENS:
        raise JaxfillError(f"max_tokens must be from 1 to {MAX_TOKENS}, not {chosen['max_tokens']}.")


def check_distinct(placed_prompts: Iterable[tuple[str, str]]) -> None:
    """A repeated prompt would count twice as evidence, or both choose the dose and test it."""
    places: dict[str, str] = {}
    for place, prompt in placed_prompts:
        if prompt in places:
            raise JaxfillError(f"{place}: the prompt {prompt!r} is already at {places[prompt]}.")
        places[prompt] = place


class Register:
    """An axis between two `sides`, and trials that push a prompt `towards` one of them.

    A sentence is averaged from its first token, or `from_difference`, from where its pair's tokens part.
    """

    def __init__(
        self, context: Context, sides: Pair, pairs: Sequence[Pair], *, from_difference: bool
    ) -> None:
        self.context, self.sides, self.pairs = context, sides, pairs
        gaps = self._gaps(from_difference)
        self._axes = {seed: gaps[_resampled(len(gaps), seed)].mean(0) for seed in context.seeds}
        self._controls: dict[int, np.ndarray] = {}
        norms = np.linalg.norm(self._axes[context.seed], axis=-1)
        context.details["axis_norms"] = dict(zip(map(str, context.layers), norms.tolist(), strict=True))

    def in_every_arm(self, rows: Iterable[Json]) -> list[Json]:
        """Each row, which has an `item`, a `prompt` and a side to go `towards`, once for each arm."""
        edited = itertools.product(("edit", "control"), sorted(self.context.options["doses"]), self._axes)
        arms = [("baseline", 0.0, None), *edited]
        return [row | {"arm": arm, "dose": dose, "seed": seed} for row in rows for arm, dose, seed in arms]

    def trial(self, row: Json) -> "Trial":
        from jaxfill.experiments.trials import Trial, item_seed
        from jaxfill.models import edits

        prompt = self.context.encode(row["prompt"])
        if row["arm"] == "baseline":
            return Trial(prompt)
        vectors, dose = self._axes[row["seed"]], row["dose"]
        if row["arm"] == "control":
            # A shift has one norm at all positions, so its control is matched without a pass to size it.
            identity = [row["prompt"]] if self.context.protocol.matched_controls else []
            vectors = self._control(vectors, item_seed(row["seed"], *identity))
        elif row["towards"] == self.sides[0]:
            dose = -dose
        return Trial(prompt, edits.shift(vectors, layers=list(self.context.layers), strength=dose))

    def continued(self, rows: Sequence[Json], label: str) -> list[Json]:
        """Adds each row's `text`, and the place in it of the model's first `end` token, if any."""
        from jaxfill.experiments.trials import continuations

        model = self.context.model
        trials = list(map(self.trial, rows))
        texts = continuations(model, trials, self.context.options["max_tokens"], label)
        ends = list(filter(None, (model.tokenizer.decode([token]) for token in model.tokenizer.eos_ids)))
        return [
            row | {"text": text, "end": min((text.index(end) for end in ends if end in text), default=None)}
            for row, text in zip(rows, texts, strict=True)
        ]

    def mouth_ranks(self, prompts: Sequence[str], words: Sequence[Sequence[str]]) -> list[int]:
        """After each unedited prompt, the best rank of a token that starts a word, given as it would be said."""
        from jaxfill.experiments.trials import Trial, final_residuals
        from jaxfill.lens.readout import score

        model, protocol, starts = self.context.model, self.context.protocol, []
        for names in words:
            first = model.tokenizer.encode(names[0], bos=False)[:1]
            if not protocol.first_token_fallback:
                first = tokens.first_token(model.tokenizer, names[0]) or first
            others = tokens.opening_tokens(model.tokenizer, [name.strip() for name in names])
            starts.append(first + others if protocol.mouth_variants else first)
        width = max(map(len, starts))
        residuals = final_residuals(model, [Trial(self.context.encode(each)) for each in prompts], "Mouth")
        ranks = score(model, residuals, tokens=np.array([np.resize(each, width) for each in starts])).ranks
        return ranks.min(1).tolist()

    def damage(self) -> list[Json]:
        """Records of the loss on the axis's sentences, which no item is about.

        Each is pushed towards the side that it is on. The other way, a working edit would rightly raise the loss.
        """
        from jaxfill.experiments.trials import run_trials

        rows = self.in_every_arm(
            {"kind": "damage", "item": sentence, "prompt": sentence, "towards": side}
            for pair in self.pairs
            for side, sentence in zip(self.sides, pair, strict=True)
        )
        model, frame = self.context.model, self.context.encode("")

        def losses(batch: "Batch") -> list[float]:
            out = model.run(
                batch.prompts, edits=batch.edit, layers=-1, residuals=True, logits=False, cache=False
            )
            spans = [(_first_difference(ids, frame), len(ids)) for ids in batch.prompts]
            final = np.asarray(out.residuals, np.float32)[0]
            before = [each[start - 1 : stop - 1] for each, (start, stop) in zip(final, spans, strict=True)]
            said = np.concatenate([ids[start:] for ids, (start, _) in zip(batch.prompts, spans, strict=True)])
            scores = self.log_probabilities(np.concatenate(before), said[:, None])
            return [-float(part.mean()) for part in np.split(scores, np.cumsum(list(map(len, before)))[:-1])]

        found = run_trials(model, list(map(self.trial, rows)), losses, "Damage")
        return [row | {"loss": loss} for row, loss in zip(rows, found, strict=True)]

    def log_probabilities(
        self, residuals: Float[np.ndarray, "n embed"], wanted: Int[np.ndarray, "n token"]
    ) -> Float[np.ndarray, "n token"]:
        from scipy.special import log_softmax

        parts = []
        for start in range(0, len(residuals), _UNEMBEDDED_ROWS):
            rows = np.minimum(np.arange(start, start + _UNEMBEDDED_ROWS), len(residuals) - 1)
            logits = np.asarray(self.context.model.unembed(residuals[rows]))
            parts.append(np.take_along_axis(log_softmax(logits, -1), wanted[rows], -1))
        return np.concatenate(parts)[: len(residuals)]

    def _gaps(self, from_difference: bool) -> Float[np.ndarray, "pair layer embed"]:
        from jaxfill.experiments.trials import Trial, run_trials

        context, trials, starts = self.context, [], []
        frame = context.encode("")
        for pair in self.pairs:
            encoded = list(map(context.encode, pair))
            for sentence, own, other in zip(pair, encoded, encoded[::-1], strict=True):
                trials.append(Trial(own))
                starts.append(_first_difference(own, other if from_difference else frame))
                if starts[-1] >= len(own):
                    raise JaxfillError(f"The sentence {sentence!r} has no tokens to average. Make it longer.")

        def means(batch: "Batch") -> list[np.ndarray]:
            layers = list(context.layers)
            out = context.model.run(batch.prompts, layers=layers, residuals=True, logits=False, cache=False)
            residuals = np.asarray(out.residuals, np.float32)
            return [
                residuals[:, row, starts[index] : out.lengths[row]].mean(1)
                for row, index in enumerate(batch.indices)
            ]

        found = np.array(run_trials(context.model, trials, means, "Axis"))
        return found[1::2] - found[::2]

    def _control(self, axis: Float[np.ndarray, "layer embed"], seed: int) -> np.ndarray:
        if seed not in self._controls:  # Shared by the doses, since a wide model's vectors add up.
            draw = np.random.default_rng(seed).standard_normal(axis.shape, np.float32)
            self._controls[seed] = (
                draw * (np.linalg.norm(axis, axis=-1) / np.linalg.norm(draw, axis=-1))[:, None]
            )
        return self._controls[seed]


def _resampled(count: int, seed: int) -> np.ndarray:
    """Seed 0 takes each pair once. The others draw with replacement, to show how much the pairs matter."""
    return np.random.default_rng(seed).integers(count, size=count) if seed else np.arange(count)


def _first_difference(first: Sequence[int], second: Sequence[int]) -> int:
    """Never position 0, an attention sink whose norm would dominate a mean."""
    shared = itertools.takewhile(lambda ids: ids[0] == ids[1], zip(first, second, strict=False))
    return max(len(list(shared)), 1)
