"""From a run's records to its grades and summary. No model is needed, so a finished run can be graded again."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxfill import files, processes
from jaxfill.errors import JaxfillError
from jaxfill.experiments import attempts, catalogue, judge_agreement, runs
from jaxfill.experiments.experiment import Experiment, Json
from jaxfill.experiments.judge import Judge
from jaxfill.experiments.protocol import Protocol, as_protocol
from jaxfill.experiments.results import Result

# The switches that can change after measuring.
GRADING_SWITCHES = ("word_boundaries", "interval", "answered_only")
# The parts of a summary that do not come from `summarise`.
_HEADER = ("format_version", "experiment", "settings", "sets", "lens", "versions", "layers", "details")
_OPTIONAL_HEADER = ("hardware", "grading", "judge")


def regrade(
    folder: files.PathLike, *, grading: str | None = None, judge: str | None = None
) -> dict[Path, Result]:
    """Grades and summarises again, in place, every finished run in `folder`.

    `grading` names a protocol whose grading rules and intervals to take. `judge` names a Claude model.
    """
    rules = None if grading is None else as_protocol(grading)
    folders = list(map(files.path, processes.by_writer(lambda: _sound_runs(folder))))
    asker = None if judge is None else Judge(judge)
    return {each: _regraded(each, rules, asker) for each in folders}


def _sound_runs(folder: files.PathLike) -> list[str]:
    """All are checked before any is changed, so that a damaged one leaves no study half regraded."""
    folders = runs.finished_runs(folder)
    for each in folders:
        runs.read_run(each)
    return list(map(str, folders))


def _regraded(folder: Path, rules: Protocol | None, judge: Judge | None) -> Result:
    with attempts.holding(folder):
        run = runs.Run(**processes.by_writer(lambda: vars(runs.read_run(folder))))
        try:
            header = run.summary if rules is None else _with_rules(run.summary, rules)
            result = assess(catalogue.find(header["experiment"]), header, run.records)
        except (KeyError, TypeError) as error:
            raise JaxfillError(
                f"The run in {folder} is incomplete, or from another version: {error}."
            ) from error
        result = judged(result, judge)
        processes.by_writer(lambda: runs.write_run(folder, result))
    return result


def assess(experiment: Experiment, header: Json, records: Sequence[Json]) -> Result:
    """`header` may be a whole summary, whose results are then replaced."""
    settings = header["settings"]
    protocol, seed = Protocol(settings["protocol"], **settings["switches"]), settings["seed"]
    graded = [record | experiment.grade(record, protocol) for record in records]
    results = experiment.summarise(graded, protocol, seed)
    if taken := results.keys() & {*_HEADER, *_OPTIONAL_HEADER, *runs.CHECKSUM_KEYS}:
        raise ValueError(f"The summary of {experiment.name} uses the reserved keys {sorted(taken)}.")
    summary = {key: header[key] for key in (*_HEADER, *(key for key in _OPTIONAL_HEADER if key in header))}
    if "judge" in summary:
        summary["judge"] = summary["judge"] | {"agreement": judge_agreement.agreement(graded, protocol, seed)}
    return Result(as_stored(summary | {"claims": []} | results), as_stored(graded), experiment)


def judged(result: Result, judge: Judge | None) -> Result:
    experiment = result.experiment
    if judge is None or experiment.questions is None:
        return result
    records = judge_agreement.with_judgements(result.records, experiment.questions, judge)
    if result.summary.get("judge", {}).get("model") == judge.model:  # A failed call must not erase a grade.
        for new, old in zip(records, result.records, strict=True):
            earlier = old.get("judged", {})
            for field in (field for field, answer in new.get("judged", {}).items() if answer is None):
                new["judged"][field] = earlier.get(field)
    return assess(experiment, result.summary | {"judge": {"model": judge.model}}, records)


def as_stored(value: Any) -> Any:
    """In plain JSON types, so that a fresh run and one read back are graded alike."""
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=lambda array: array.tolist()))
    except ValueError as error:
        raise JaxfillError("The run gave a number that is not finite. Is an edit too strong?") from error


def _with_rules(summary: Json, rules: Protocol) -> Json:
    settings, wanted = summary["settings"], dataclasses.asdict(rules)
    switches = settings["switches"] | {switch: wanted[switch] for switch in GRADING_SWITCHES}
    kept = {key: value for key, value in summary.items() if key != "grading"}
    noted = {} if rules.name == settings["protocol"] else {"grading": rules.name}
    return kept | noted | {"settings": settings | {"switches": switches}}
