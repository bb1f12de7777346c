"""The transport cone: how few directions the words' vectors span once a lens has carried them into a layer."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfill.errors import JaxfillError
from jaxfill.experiments.cone import summary
from jaxfill.experiments.cone.across_models import against_false_positives
from jaxfill.experiments.experiment import Context, Experiment, Json
from jaxfill.experiments.sources import Source, table_rows
from jaxfill.lens.geometry import cone_shape, cosines
from jaxfill.text.words import single_token_forms

if TYPE_CHECKING:
    from jaxfill.checkpoints.ends import Ends
    from jaxfill.lens.lens import Lens

__all__ = ["EXPERIMENT", "against_false_positives"]

_OWN_SET, _SET = "cone-words", "probe-swap"
_FIELDS = ("intermediate", "answer", "swap_to", "swap_answer")
MIN_WORDS = 3  # Two vectors are always opposite once centred.
MAX_WORDS = 4096  # Every layer has a matrix of their cosines.


def _load(source: Source, options: Mapping[str, Any]) -> list[str]:
    if source.has_own(_OWN_SET):
        path = source.find(_OWN_SET)
        rows = table_rows(path, [("word", "words")])
    else:
        path = source.official(_SET) if source.is_official else source.find(_SET)
        rows = table_rows(path, _FIELDS)
    texts = (row.word(field, required=False) for row in rows[: source.limit] for field in (*_FIELDS, "word"))
    words = list(dict.fromkeys(filter(None, texts)))
    if len(words) > MAX_WORDS:
        raise JaxfillError(f"{path} has {len(words):,} words, over the limit of {MAX_WORDS:,}. Pass --items.")
    return words


def _load_ends(model: Any, lens: "Lens") -> tuple["Ends", "Lens"]:
    from jaxfill.checkpoints.ends import Ends, load_ends
    from jaxfill.models.model import Model

    ends = Ends.of(model) if isinstance(model, Model) else load_ends(model)
    return ends, lens.checked_against(ends, ends.layers, ends.embed, whole=ends.whole)


def _measure(context: Context, words: list[str]) -> Iterator[Json]:
    """A record for each cone: the raw one and each layer's. Then two for each pair of words, which the test uses."""
    from jaxfill.lens.directions import with_gain

    ends: Any = context.model
    lens = context.lens
    assert lens is not None
    gain = ends.gain() if context.protocol.norm_gain else None
    forms = {word: single_token_forms(ends.tokenizer, [word], vary=False) for word in words}
    kept = {tokens[0]: word for word, tokens in forms.items() if tokens}
    middle, names = lens.layers[len(lens.layers) // 2], list(kept.values())
    context.details.update(words=names, skipped=[word for word in words if not forms[word]], layer=middle)
    if len(kept) < MIN_WORDS:
        return
    rows = ends.rows(list(kept))
    rows = rows if gain is None else with_gain(rows, gain, ends.centered)
    pairs = np.random.default_rng(context.seed).permutation(len(rows))[: len(rows) // 2 * 2].reshape(-1, 2)
    for layer in (None, *lens.layers):
        vectors = rows if layer is None else rows @ lens.jacobians[layer]
        matrices = {"uncentred": cosines(vectors), "centred": cosines(vectors, centred=True)}
        place = {"arm": "raw" if layer is None else "transported", "layer": layer}
        yield {"kind": "cone"} | place | {way: cone_shape(matrix) for way, matrix in matrices.items()}
        for one, other in pairs if layer in (None, middle) else ():
            between = {way: float(matrix[one, other]) for way, matrix in matrices.items()}
            yield {"kind": "pair", "item": f"{names[one]}, {names[other]}"} | place | between


EXPERIMENT = Experiment(
    "cone",
    "How few directions words span once the lens has transported them. It runs no prompts, so any model will do.",
    load=_load,
    load_ends=_load_ends,
    measure=_measure,
    summarise=summary.summarise,
    tables=summary.tables,
    notes=summary.notes,
    claims=[summary.NARROWS],
    layers=None,
    seeded=False,
)
