"""The judge's grades beside the string grades. They are a check on those, and change no verdict."""

from collections.abc import Callable, Mapping, Sequence

from jaxfill.experiments import cells, statistics
from jaxfill.experiments.experiment import Json, Question, Table
from jaxfill.experiments.judge import Judge
from jaxfill.experiments.protocol import Protocol


def with_judgements(
    records: Sequence[Json], questions: Callable[[Json], Mapping[str, Question]], judge: Judge
) -> list[Json]:
    """Adds `judged` to each record: by field, true, false, or None for ungraded."""
    asked = list(map(questions, records))
    answers = judge.answers(question for each in asked for question in each.values())
    return [
        record | {"judged": {field: answers[question] for field, question in each.items()}}
        for record, each in zip(records, asked, strict=True)
    ]


def agreement(records: Sequence[Json], protocol: Protocol, seed: int) -> list[Json]:
    """One entry for each field over all arms, under the arm None, and then one for each arm."""
    groups: dict[str, dict[str | None, list[Json]]] = {}
    for index, record in enumerate(records):
        for field, answer in record.get("judged", {}).items():
            pair = {"item": record.get("item", index), "string": record[field], "judge": answer}
            for arm in {None: None, record.get("arm"): None}:
                groups.setdefault(field, {}).setdefault(arm, []).append(pair)
    return [
        {"field": field, "arm": arm} | _compared(pairs, protocol, seed)
        for field, arms in groups.items()
        for arm, pairs in arms.items()
    ]


def table(judge: Json) -> Table:
    header = ["Grade", "Arm", "Graded", "Ungraded", "Yes by string", "Yes by judge", "Agreement"]
    counts = ("graded", "ungraded", "string_yes", "judge_yes")
    rows = [
        [row["field"] * (row["arm"] is None), "all" if row["arm"] is None else str(row["arm"])]
        + [*(str(row[count]) for count in counts), cells.estimate(row["agreement"])]
        for row in judge["agreement"]
    ]
    return f"The judge, {judge['model']}, against the string grades", header, rows


def _compared(pairs: Sequence[Json], protocol: Protocol, seed: int) -> Json:
    graded = [pair for pair in pairs if pair["judge"] is not None]
    agrees = statistics.by_item(graded, lambda pair: bool(pair["string"]) == pair["judge"])
    return {
        "graded": len(graded),
        "ungraded": len(pairs) - len(graded),
        "string_yes": sum(bool(pair["string"]) for pair in graded),
        "judge_yes": sum(pair["judge"] for pair in graded),
        "agreement": statistics.proportion(agrees, protocol, seed),
    }
