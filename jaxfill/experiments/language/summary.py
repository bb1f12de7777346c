"""Dose curves, subsets and verdicts, from graded records."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxfill.experiments import cells, dosing
from jaxfill.experiments.claims import Claim
from jaxfill.experiments.experiment import Json, Table
from jaxfill.experiments.protocol import Protocol

USUAL_DOSE = 0.125
FLIPS = {"language_flip": "Language flips", "full_flip": "Full flips"}
OUTCOMES = FLIPS | {"preserved": "Preserved", "broken": "Broken"}

_MODEL = "Qwen3-1.7B"
_EVIDENCE = {
    Claim("language.flips", "One axis switches the language of the answer.", "93.7%", _MODEL): (
        "all",
        "language_flip",
    ),
    Claim(
        "language.full_flips_forward",
        "Pushed from the first language to the second, the answer is translated.",
        "26 of 31, English to Chinese",
        _MODEL,
    ): ("forward", "full_flip"),
    Claim(
        "language.full_flips_back",
        "Pushed from the second language to the first, the answer is translated.",
        "9 of 32, Chinese to English",
        _MODEL,
    ): ("back", "full_flip"),
    Claim(
        "language.covert",
        "The language switches even where the model is not about to say the translated answer.",
        "95.8%",
        _MODEL,
    ): ("covert", "language_flip"),
}
CLAIMS = list(_EVIDENCE)


def summarise(records: Sequence[Json], protocol: Protocol, seed: int) -> Json:
    answers = [record for record in records if record["kind"] == "answer"]
    languages = list(answers[0]["answers"])
    baselines = {record["prompt"]: record for record in answers if record["arm"] == "baseline"}
    subsets = _subsets(list(baselines.values()), languages)
    kept = [record for record in answers if record["prompt"] in subsets["all"]]
    # The published intervals and tests take a fact's two prompts for independent.
    unit = "item" if protocol.interval == "wilson" else "prompt"

    def by_subset(trials: Sequence[Json], tested: Sequence[str]) -> Json:
        found: Json = {}
        for name, prompts in subsets.items():
            rows = [record for record in trials if record["prompt"] in prompts]
            found[name] = {
                outcome: dosing.rates(
                    rows, outcome, protocol, seed, unit, name in tested and outcome in FLIPS
                )
                for outcome in OUTCOMES
            }
        return found

    curve = [
        {
            "dose": dose,
            "subsets": by_subset([record for record in kept if record["dose"] == dose], ["all"]),
            "damage": dosing.damage(records, languages, dose, protocol, seed),
        }
        for dose in dosing.doses(answers)
    ]
    dose, judges = dosing.operating_dose(curve, kept, list(FLIPS), languages, USUAL_DOSE, protocol)
    tested = list(filter(judges, kept))
    operating = by_subset(tested, list(subsets))
    return {
        "languages": languages,
        "prompts": len(baselines),
        "kept": {name: len(prompts) for name, prompts in subsets.items()},
        "spelled_alike": sum(baselines[prompt]["full_flip"] is None for prompt in subsets["all"]),
        "curve": curve,
        "operating": {"dose": dose, "subsets": operating, "full_flip_by_seed": _by_seed(tested)},
        "claims": [
            dosing.verdict(claim, operating[subset][outcome]["gain"], dose, FLIPS[outcome].lower())
            for claim, (subset, outcome) in _EVIDENCE.items()
        ],
    }


def _subsets(baselines: Sequence[Json], languages: Sequence[str]) -> dict[str, set[str]]:
    """The prompts that are answered rightly in their own language, and three ways to halve them."""
    known = {(each["item"], each["language"]): each["own_answer"] for each in baselines}
    subsets: dict[str, set[str]] = {
        name: set() for name in ("all", "forward", "back", "covert", "overt", "competent", "not_competent")
    }
    for each in baselines:
        if each["preserved"] and each["output_language"] == each["language"]:
            for name in (
                "all",
                "forward" if each["language"] == languages[0] else "back",
                "covert" if each["covert"] else "overt",
                "competent" if known[each["item"], each["towards"]] else "not_competent",
            ):
                subsets[name].add(each["prompt"])
    return subsets


def _by_seed(tested: Sequence[Json]) -> Json | None:
    flips: dict[int, list[bool]] = {}
    for record in tested:
        if record["arm"] == "edit" and record["full_flip"] is not None:
            flips.setdefault(record["seed"], []).append(record["full_flip"])
    rates = [float(np.mean(each)) for each in flips.values()]
    return {"rates": rates, "mean": float(np.mean(rates)), "sd": float(np.std(rates))} if rates[1:] else None


def tables(summary: Json) -> Iterator[Table]:
    first, second = summary["languages"]
    labels = {
        "forward": f"{first} to {second}",
        "back": f"{second} to {first}",
        "not_competent": "not competent",
    }
    header = ["Dose", "Prompts", "Kept"]
    header += [name for flips in FLIPS.values() for name in (flips, "Control")] + ["Preserved", "Broken"]

    def row(point: Json, name: str) -> list[str]:
        found = point["subsets"][name]
        kept = found["preserved"]["edit"]["trials"] // summary["settings"]["seeds"]
        flips = [cell for outcome in FLIPS for cell in dosing.shown(found[outcome])]
        rest = [cells.percent(found[outcome]["edit"]["value"]) for outcome in ("preserved", "broken")]
        return [f"{point['dose']:g}", labels.get(name, name), str(kept), *flips, *rest]

    curve = [row(point, name) for name in ("all", "forward", "back") for point in summary["curve"]]
    yield "Dose curve", header, curve
    if summary["operating"]["dose"] is not None:
        yield "At the operating dose", header, [row(summary["operating"], name) for name in summary["kept"]]
    yield dosing.damage_table(summary)


def notes(summary: Json) -> Iterator[str]:
    kept = summary["kept"]["all"]
    yield f"{kept} of {summary['prompts']} prompts are kept: unedited, they get the answer in their own language."
    yield from dosing.dose_notes(summary)
    if alike := summary["spelled_alike"]:
        yield f"Full flips leave out {alike} kept prompts whose answer is spelled alike in both languages."
    if spread := summary["operating"]["full_flip_by_seed"]:
        mean, deviation = cells.percent(spread["mean"]), cells.percent(spread["sd"])
        yield f"Across seeds, full flips are {mean}% with a standard deviation of {deviation}."
