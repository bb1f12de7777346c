"""Run folders from records with known answers. No model is needed."""

import dataclasses
import json

from jaxfill import files
from jaxfill.experiments import catalogue, runs
from jaxfill.experiments.audit.criteria import outcomes
from jaxfill.experiments.capture import conditions
from jaxfill.experiments.protocol import as_protocol
from jaxfill.experiments.regrading import assess
from tests.experiments.capture_records import restating, trial

AWKWARD = '</script><img src=x onerror="alert(1)"><!--中文的问题'
ITEMS = 12
MOUTH_RANKS = [0, 3, 9, 10, 29, 30, 99, 100, 499, 500, 6000, 7000]  # The last word is no hit.
ARMS = [("baseline", 0.0), *((arm, dose) for arm in ("edit", "control") for dose in (0.125, 0.5))]


def write(out, name, model="org/small", protocol="controlled", records=None, **settings):
    switches = dataclasses.asdict(as_protocol(protocol))
    plain = {"model": model, "lens_digest": model, "protocol": switches.pop("name"), "switches": switches}
    plain |= {"seed": 0, "seeds": 1, "items": None, "chat": False, "quantized": False}
    header = {
        **{"format_version": runs.FORMAT_VERSION, "experiment": name, "versions": {}, "layers": [1, 2]},
        "sets": settings.pop("sets", "builtin"),
        "settings": plain | settings,
        "lens": {"label": "Jacobian lens", "quick": False, "skip_first": 4, "split_half_errors": {"1": 0.2}},
        "details": {"words": list("abc"), "skipped": []},
    }
    run = assess(catalogue.find(name), header, list(globals()[name]() if records is None else records))
    files.write_text(out / name / runs.RECORDS, "".join(f"{json.dumps(row)}\n" for row in run.records))
    files.write_json(out / name / runs.SUMMARY, run.summary)


def audit(family="typo"):
    """Each word is a hit on one of its ten controls, at mouth rank 60."""
    control_hits = {name: int(met) for name, met in outcomes(0, 60).items()}
    for index, mouth_rank in enumerate(MOUTH_RANKS):
        rank = 9 if index < ITEMS - 1 else 10
        yield {
            **{"family": family, "lens": "logit", "panel": 0, "index": index, "item": f"item {index}"},
            **{"prompt": f"{index} {AWKWARD}", "target": None, "slot": "word", "word": "w", "skipped": False},
            **{"rank": rank, "mouth_rank": mouth_rank, "target_mouth_rank": None, "restates_target": False},
            **{"copy": False, "unfitted": False, "controls": 10, "control_hits": control_hits},
            "strict_on": [index] * (rank < 10 and mouth_rank >= 100),
        }


def capture():
    """The edit flips every answer, and captures three items in four."""
    for item in range(ITEMS):
        for arm in conditions.ARMS:
            edited = {"answer": " Ndjamena.", "restatement": restating("Chad" if item % 4 else "Niger")}
            yield trial(item, arm, **(edited if arm == "full" else {}))


def self_report():
    return [record | {"phrasing": phrasing} for record in capture() for phrasing in conditions.PHRASINGS]


def cone():
    for layer, dimension in ((None, 40), (1, 5), (2, 20)):
        shape = {"dimension": dimension, "mean_cosine": 0, "median_cosine": 0, "mean_absolute_cosine": 0}
        place = {"arm": "raw" if layer is None else "transported", "layer": layer}
        yield place | {"kind": "cone", "uncentred": shape, "centred": shape | {"dimension": dimension + 1}}
        if layer != 1:
            yield place | {"kind": "pair", "item": "a, b", "uncentred": 0.1, "centred": 0.1}


def _dosed():
    for item in range(ITEMS):
        for arm, dose in ARMS:
            seed = None if arm == "baseline" else 0
            row = {"item": str(item), "arm": arm, "dose": dose, "seed": seed, "tuning": False}
            yield row | {"mouth_rank": 0, "end": None}, arm == "edit" and item < 2 * ITEMS * dose


def language():
    """English prompts flip in a quarter of items at the low dose, and in all at the high one. Chinese ones never."""
    answers = {"en": ["yellow"], "zh": ["黄色"]}
    for row, flips in _dosed():
        for own, other in (("en", "zh"), ("zh", "en")):
            asked = {"prompt": own + row["item"], "language": own, "towards": other, "answers": answers}
            yield row | asked | {"kind": "answer", "text": answers["zh" if flips else own][0]}


def typo():
    for row, erased in _dosed():
        words = {"misspelt": "teh", "intended": "the", "text": 'teh"' if erased else 'the"'}
        yield row | words | {"kind": "correction"}
        yield from (row | {"kind": "report", "towards": side, "margin": 0.5} for side in ("clean", "typo"))
