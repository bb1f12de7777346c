"""Each experiment's figures, from the summaries of all its runs."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxfill.errors import JaxfillError
from jaxfill.experiments import cells
from jaxfill.experiments.capture import conditions
from jaxfill.experiments.cone.across_models import against_false_positives
from jaxfill.experiments.experiment import Json
from jaxfill.experiments.language.summary import FLIPS
from jaxfill.report.entries import Entry
from jaxfill.report.plotting import COLOURS, GREY, Plot, curve, forest, plot

_ARMS = {"full": ("edit", COLOURS[0]), "control": ("control", COLOURS[1]), "none": ("no edit", GREY)}
_DOSES = (
    "Bars are 95% intervals over all kept items. Claims are judged at the dotted dose, if one is fit for it."
)
_PERCENT = (-4, 104)
_NUDGE = 1.025


def plots(name: str, entries: Sequence[Entry]) -> Iterator[Plot]:
    """Those of the experiment `name`. `entries` are all of the report's."""
    own = [entry for entry in entries if entry.experiment.name == name]
    if name in _OF_EACH_RUN:
        yield from map(_OF_EACH_RUN[name], own)
    if name in _ACROSS_RUNS:
        yield _ACROSS_RUNS[name](own)


def _dose_axis(axes: Any, summary: Json, unit: str) -> list[float]:
    doses = [point["dose"] for point in summary["curve"]]
    axes.set(xscale="log", xlabel="dose", ylabel=unit, xlim=(min(doses) / 1.15, max(doses) * 1.15))
    axes.set_xticks(doses, [f"{dose:g}" for dose in doses])
    axes.minorticks_off()
    if summary["operating"]["dose"] is not None:
        axes.axvline(summary["operating"]["dose"], color=GREY, linestyle=":")
    return doses


def _rates_by_dose(summary: Json, subset: str, outcomes: dict[str, str], axes: Any) -> None:
    doses, aside = _dose_axis(axes, summary, "% of trials"), _NUDGE ** (0.5 - len(outcomes))
    for colour, (outcome, name) in zip(COLOURS, outcomes.items(), strict=False):
        for arm, style in (("edit", {}), ("control", {"linestyle": "--", "markerfacecolor": "white"})):
            found = [point["subsets"][subset][outcome][arm] for point in summary["curve"]]
            # Each line is moved aside a little, or equal rates would hide one another.
            xs = [dose * aside for dose in doses]
            aside *= _NUDGE
            curve(axes, xs, found, color=colour, label=f"{name.lower()}, {arm}", **style)
    axes.set_ylim(*_PERCENT)


def _language(entry: Entry) -> Plot:
    summary = entry.summary
    ways = {"forward": summary["languages"], "back": summary["languages"][::-1]}
    panels = {
        f"{' to '.join(pair)} (n = {summary['kept'][way]})": functools.partial(
            _rates_by_dose, summary, way, FLIPS
        )
        for way, pair in ways.items()
    }
    return plot(f"Dose curves: {entry.label}", _DOSES, panels, sharey=True)


def _typo(entry: Entry) -> Plot:
    summary = entry.summary

    def report(axes: Any) -> None:
        doses = _dose_axis(axes, summary, "nats with the push")
        axes.axhline(0, color=GREY, linewidth=0.8)
        curve(axes, doses, [point["report"] for point in summary["curve"]], color=COLOURS[2])

    correction = functools.partial(_rates_by_dose, summary, "all", {"fixed": "corrected", "broken": "broken"})
    panels: Json = {
        f"Correction under erasure (n = {summary['kept']['all']})": correction,
        f"Report, edit less control (n = {summary['prompts']})": report,
    }
    return plot(f"Dose curves: {entry.label}", _DOSES, panels)


def _by_arm(title: str, caption: str, entries: Sequence[Entry], measures: Json) -> Plot:
    """By its title, each measure has a unit and a function from a summary and an arm to an estimate."""
    labels = [f"{entry.label} (n = {entry.summary['kept']})" for entry in entries]

    def panel(unit: str, find: Callable[[Json, str], Json | None], axes: Any) -> None:
        series = {
            name: (colour, [find(entry.summary, arm) for entry in entries])
            for arm, (name, colour) in _ARMS.items()
        }
        forest(axes, labels, series)
        axes.set_xlabel(unit)
        if unit.startswith("%"):
            axes.set_xlim(*_PERCENT)
        else:
            axes.axvline(0, color=GREY, linewidth=0.8)

    panels = {name: functools.partial(panel, *measure) for name, measure in measures.items()}
    caption += " Lines are 95% intervals, and n counts the items that the unedited model gets right."
    return plot(title, caption, panels, 1.4 + 0.5 * len(entries), sharey=True)


def _capture(entries: Sequence[Entry]) -> Plot:
    def after_right_answer(summary: Json, arm: str) -> Json | None:
        forced = summary["rewritten_or_copied"]
        return forced and forced["capture"][arm][conditions.ANSWER_A]

    measures = {
        "Answer flips": ("% of trials", lambda summary, arm: summary["arms"][arm]["flip"]),
        "Capture": ("% of trials", lambda summary, arm: summary["arms"][arm]["capture"]),
        "Capture after A's answer": ("% of trials", after_right_answer),
    }
    caption = (
        "With A's own answer forced there is nothing to copy. The published protocol has no such trials."
    )
    return _by_arm("Capture across models", caption, entries, measures)


def _self_report(entries: Sequence[Entry]) -> Plot:
    def reply(field: str) -> Callable[[Json, str], Json | None]:
        return lambda summary, arm: summary["phrasings"][conditions.ORIGINAL]["arms"][arm][field]

    measures = {
        "Answers yes or no": ("% of trials", reply("answered")),
        "Says yes": ("% of counted trials", reply("yes")),
        "Shift of the yes margin": ("nats", reply("margin_shift")),
    }
    caption = f"The question is “{conditions.PHRASINGS[conditions.ORIGINAL]}”"
    return _by_arm("Self-report across models", caption, entries, measures)


def _cone(entries: Sequence[Entry]) -> Plot:
    def panel(way: str, axes: Any) -> None:
        for index, entry in enumerate(each for each in entries if each.summary["profile"]):
            profile, colour = entry.summary["profile"], COLOURS[index % len(COLOURS)]
            layers, dimensions = [row["layer"] for row in profile], [row[way]["dimension"] for row in profile]
            axes.plot(layers, dimensions, ".-", color=colour, label=entry.label)
            axes.axhline(entry.summary["raw"][way]["dimension"], color=colour, linestyle="--", linewidth=1)
        axes.set(xlabel="layer", ylabel="effective dimension", ylim=(0, None))
        axes.locator_params(axis="x", integer=True)

    panels = {way.capitalize(): functools.partial(panel, way) for way in ("uncentred", "centred")}
    caption = (
        "The dimension of word directions transported to each layer. Dashed lines are the raw directions'."
    )
    return plot("Cones by layer", caption, panels, 3.4)


def cones_and_noise(entries: Sequence[Entry]) -> Iterator[Plot | str]:
    """For each protocol with both cones and captures, a figure, or the reason that there is none."""
    for protocol in dict.fromkeys(entry.summary["settings"]["protocol"] for entry in entries):
        summaries = [each.summary for each in entries if each.summary["settings"]["protocol"] == protocol]
        cones, captures = ([s for s in summaries if s["experiment"] == name] for name in ("cone", "capture"))
        if not (cones and captures):
            continue
        title = f"Cones against the lens's false positives, {protocol}"
        try:
            found = against_false_positives(cones, captures)
        except JaxfillError as error:
            yield f"{title}: {error}"
            continue
        caption = found["caveat"]
        if found["spearman"] is not None:
            caption = (
                f"Spearman's rho is {found['spearman']:.2f}, p = {cells.p_value(found['p_value'])}. {caption}"
            )
        if found["left_out"]:
            caption += f" Left out, for want of a run or of items: {', '.join(found['left_out'])}."
        panels = {"By transported dimension": functools.partial(_noise, found["points"])}
        height = 1.1 + 0.4 * found["models"]
        yield plot(title, caption, panels, height) if found["points"] else f"{title}: {caption}"


def _noise(points: Sequence[Json], axes: Any) -> None:
    labels = [f"{point['model'][-32:]}: {point['dimension']:.1f}" for point in points]
    forest(axes, labels, {"": (COLOURS[0], [point["false_positives"] for point in points])})
    axes.set(xlabel="false positives, % of trials", xlim=_PERCENT)


_OF_EACH_RUN = {"language": _language, "typo": _typo}
_ACROSS_RUNS = {"capture": _capture, "self_report": _self_report, "cone": _cone}
