"""Reading the records of a register: broken text, edits against controls, damage, and the operating dose."""

import math
import re
from collections.abc import Callable, Iterator, Sequence

from jaxfill.experiments import cells, claims, statistics
from jaxfill.experiments.experiment import Json, Table
from jaxfill.experiments.protocol import Protocol

COVERT_RANK = 100
TUNING_STRIDE = 4  # Every fourth item chooses the dose, and the others test it.
MAX_DAMAGE = (
    1.0  # The rise in loss on the axis's sentences, in nats a token, past which a dose cannot be chosen.
)
ARMS = ("edit", "control")

_NO_DOSE = (
    f"Every dose raises the loss on the axis's sentences by over {MAX_DAMAGE:g} nat. Try smaller --doses."
)


def is_tuning(index: int) -> bool:
    return index % TUNING_STRIDE == TUNING_STRIDE - 1


def reply(record: Json, protocol: Protocol) -> str:
    """The text to grade. An end token and the turn after it would pass for English words."""
    return record["text"][: record["end"]] if protocol.word_boundaries else record["text"]


def is_broken(text: str) -> bool:
    """Whether it has no letter or digit, has invalid bytes, or is at least half one piece said over and over."""
    # A blank to fill in is no loop, and the last token may end inside a character.
    packed = re.sub("_+", "_", "".join(text.split())).rstrip("\ufffd")
    letters = "".join(filter(str.isalpha, packed))  # A loop's last turn may lack its comma.
    return not any(map(str.isalnum, packed)) or "\ufffd" in packed or _loops(packed) or _loops(letters)


def _loops(text: str) -> bool:
    return any(2 * len(match[0]) >= len(text) for match in re.finditer(r"(.+?)\1{2,}", text))


def doses(records: Sequence[Json]) -> list[float]:
    return sorted({record["dose"] for record in records if record["arm"] != "baseline"})


def rates(
    records: Sequence[Json],
    outcome: str,
    protocol: Protocol,
    seed: int,
    unit: str = "item",
    test: bool = True,
) -> Json:
    """An outcome's rate in the `edit` and `control` arms and, with `test`, the paired `gain`."""
    edit, control = (statistics.by_item(records, outcome, unit, arm=arm) for arm in ARMS)
    found = {
        "edit": statistics.proportion(edit, protocol, seed),
        "control": statistics.proportion(control, protocol, seed),
    }
    return found | {"gain": statistics.rate_difference(edit, control, protocol, seed)} if test else found


def changes(records: Sequence[Json], field: str, dose: float, protocol: Protocol, seed: int) -> Json:
    """How far each arm moves a number from its baseline, item by item."""
    before = statistics.by_item(records, field, arm="baseline")
    after = {arm: statistics.by_item(records, field, arm=arm, dose=dose) for arm in ARMS}
    moved = {
        arm: {
            item: {key: [value - before[item][None][0] for value in values] for key, values in seeds.items()}
            for item, seeds in outcomes.items()
        }
        for arm, outcomes in after.items()
    }
    return {arm: statistics.mean(outcomes, protocol, seed) for arm, outcomes in moved.items()}


def damage(records: Sequence[Json], sides: Sequence[str], dose: float, protocol: Protocol, seed: int) -> Json:
    """By the side pushed towards, the rise in loss on the axis's sentences."""
    measured = [record for record in records if record["kind"] == "damage"]
    return {
        side: changes([each for each in measured if each["towards"] == side], "loss", dose, protocol, seed)
        for side in sides
    }


def operating_dose(
    curve: Sequence[Json],
    kept: Sequence[Json],
    successes: Sequence[str],
    sides: Sequence[str],
    usual: float,
    protocol: Protocol,
) -> tuple[float | None, Callable[[Json], bool]]:
    """The dose at which claims are judged, if one is fit for it, and which records may judge them.

    Of the doses that do little damage towards `sides`, it has the most `successes` over its control on the tuning
    items. Ties, and a protocol that holds nothing out, go to the dose nearest the article's `usual` one.
    """
    held_out = protocol.held_out_dose

    def harmless(point: Json) -> bool:
        return all((point["damage"][side]["edit"]["value"] or 0) <= MAX_DAMAGE for side in sides)

    def merit(dose: float) -> tuple[int, float]:
        tuning = (each for each in kept if held_out and each["tuning"] and each["dose"] == dose)
        gains = (
            (1 if each["arm"] == "edit" else -1) * bool(each[name]) for each in tuning for name in successes
        )
        return sum(gains), -abs(math.log(dose / usual))

    allowed = [point["dose"] for point in curve if harmless(point) or not held_out]
    dose = max(allowed, key=merit, default=None)
    return dose, lambda record: record["dose"] == dose and not (held_out and record["tuning"])


def verdict(claim: claims.Claim, estimate: Json, dose: float | None, measure: str) -> Json:
    if dose is None:
        return claims.untestable(claim, _NO_DOSE)
    return claims.effect(claim, estimate, measure=f"{measure} at dose {dose:g}, edit less control")


def shown(arms: Json) -> list[str]:
    return [cells.estimate(arms[arm]) for arm in ARMS]


def damage_table(summary: Json) -> Table:
    rows = [
        [f"{point['dose']:g}", side, *shown(arms)]
        for point in summary["curve"]
        for side, arms in point["damage"].items()
    ]
    return (
        "Rise in loss on the axis's sentences, in nats a token",
        ["Dose", "Towards", "Edit", "Control"],
        rows,
    )


def dose_notes(summary: Json) -> Iterator[str]:
    dose = summary["operating"]["dose"]
    if dose is None:
        yield _NO_DOSE
    elif summary["settings"]["switches"]["held_out_dose"]:
        yield f"Dose {dose:g} was chosen on one item in {TUNING_STRIDE}, and is tested on the others."
    else:
        yield f"Dose {dose:g} was fixed beforehand. Broken text is graded like any other."
