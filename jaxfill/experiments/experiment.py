"""What makes a module `jaxfill.experiments.NAME` an experiment: it defines `EXPERIMENT`.

That gives it `jaxfill run NAME`, `jaxfill.run(NAME, model, lens)`, a run folder, `--seeds`, the judge,
regrading, and a place in `jaxfill study` and the report. Only `measure` may import JAX, and only inside itself.

    STEERS = claims.Claim("steering.says", "Steering makes the model say the word.", "80%", "Qwen3-1.7B")

    def load(source, options):
        return [row.text("prompt") for row in source.rows("steering", ["prompt"])][: source.limit]

    def measure(context, prompts):
        from jaxfill.experiments.trials import Trial, continuations, item_seed

        edit = ...  # From context.model, context.lens, context.layers and context.options["strength"].
        arms = [("edit", None), *(("control", seed) for seed in context.seeds)]
        rows = [{"item": prompt, "arm": arm, "seed": seed} for prompt in prompts for arm, seed in arms]
        controls = [None if row["seed"] is None else item_seed(row["seed"], row["item"]) for row in rows]
        trials = [Trial(context.encode(row["item"]), edit, seed) for row, seed in zip(rows, controls)]
        return [row | {"text": text} for row, text in zip(rows, continuations(context.model, trials, 8))]

    def grade(record, protocol):
        return {"says": grading.mentions(record["text"], "Paris", protocol)}

    def summarise(records, protocol, seed):
        edit, control = (statistics.by_item(records, "says", arm=arm) for arm in ("edit", "control"))
        gain = statistics.rate_difference(edit, control, protocol, seed)
        return {"gain": gain, "claims": [claims.effect(STEERS, gain)]}

    def tables(summary):
        yield "Says the word", ["Edit less control"], [[cells.estimate(summary["gain"])]]

    EXPERIMENT = Experiment(
        "steering", "Steers towards a word.", load=load, measure=measure, grade=grade, summarise=summarise,
        tables=tables, claims=[STEERS], options=[Option("strength", 0.1, "In mean residual norms.")],
        questions=lambda record: {"says": Question("Does the text name Paris?", record["text"])},
    )

    if __name__ == "__main__":  # In a package, this goes in __main__.py.
        EXPERIMENT.main()
"""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from jaxfill.experiments.claims import Claim
from jaxfill.experiments.protocol import Protocol
from jaxfill.experiments.sources import Source

if TYPE_CHECKING:
    from jaxfill.lens.lens import Lens
    from jaxfill.models.model import Model

Json = dict[str, Any]
Table = tuple[str, list[str], list[list[str]]]  # A title, a header, and rows of plain text.

CONTINUE = "Continue this text."


@dataclasses.dataclass(frozen=True)
class Option:
    """A flag, a keyword argument and a recorded setting. Its default gives its type.

    That is a bool, int, float or str, or a tuple of one of these, which is written with commas and arrives
    as a list. A default of None means a list of text, or None.
    """

    name: str
    default: Any
    about: str


@dataclasses.dataclass(frozen=True)
class Question:
    """A yes-or-no question for the judge about a model's text. It must not reveal the arm."""

    question: str
    text: str


@dataclasses.dataclass(frozen=True)
class Context:
    """What `measure` works with."""

    model: "Model"  # Or whatever the experiment's `load_ends` returned.
    lens: "Lens | None"  # Bound to the model.
    protocol: Protocol
    # `measure` is called once. It runs each arm that draws anything once for each seed, and writes that seed in
    # the record. Other arms run once, and their records get the seed None.
    seeds: Sequence[int] = (0,)
    layers: Sequence[int] = ()  # Ascending: the experiment's default, or --layers.
    chat: bool = False
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # For `measure` to fill with what belongs to no trial, such as an axis's norms. It is `summary["details"]`.
    details: Json = dataclasses.field(default_factory=dict)
    # If the run is stored: for files that `measure` keeps. A resumed run finds them there, and a finished one has
    # them beside its records. Of a job's processes, only the writer may see it.
    folder: Path | None = None
    sibling: Path | None = None  # In a study, this experiment's folder under an earlier protocol.

    @property
    def seed(self) -> int:
        return self.seeds[0]

    def framed(self, text: str, request: str = CONTINUE) -> str:
        """`text` itself or, with --chat, as the start of the assistant's reply to `request`.

        Either way it ends with `text`. Add to it only on the right, or it would get a second BOS.
        """
        return self.model.tokenizer.chat(request, enable_thinking=False) + text if self.chat else text

    def encode(self, text: str, request: str = CONTINUE) -> list[int]:
        """The token ids of `framed(text, request)`, with any BOS."""
        return self.model.tokenizer.encode(self.framed(text, request))


@dataclasses.dataclass(frozen=True)
class Experiment:
    name: str
    about: str  # For --help. Its first line is listed by `jaxfill run`.
    _: dataclasses.KW_ONLY
    # Reads and checks the items and options, before the model loads. It keeps `source.limit` items.
    load: Callable[[Source, Mapping[str, Any]], Any]
    # One record a trial, in plain JSON types: texts, ranks and margins, and all that grading needs.
    # By convention `item` names the independent unit and `arm` the condition.
    measure: Callable[[Context, Any], Iterable[Json]]
    # From graded records, the protocol and the first seed. It lists its verdicts under "claims". The keys settings,
    # sets, lens, layers, details, versions, hardware, experiment, grading, judge, contents and sha256 are taken.
    summarise: Callable[[Sequence[Json], Protocol, int], Json]
    tables: Callable[[Json], Iterable[Table]]  # From the summary. Verdicts are shown without being asked for.
    notes: Callable[[Json], Iterable[str]] = lambda summary: ()
    grade: Callable[[Json, Protocol], Json] = lambda record, protocol: {}  # The fields to add to a record.
    # For --judge: by the name of a true-or-false field from `grade`, the question that the field answers.
    questions: Callable[[Json], Mapping[str, Question]] | None = None
    claims: Sequence[Claim] = ()
    options: Sequence[Option] = ()
    lens: Literal["required", "optional", "unused"] = "required"
    # The default of --layers: the workspace band, or every layer of the lens. With None, there is no such flag.
    layers: Literal["band", "all"] | None = "band"
    seeded: bool = True  # Whether it draws anything, and so takes --seeds.
    # For one that runs no prompts. Given --model's text (or, from Python, perhaps a Model) and the unbound lens, it
    # returns a stand-in for the model, with a `name` and a JSON `digest` of its weights, and the checked lens.
    load_ends: Callable[[Any, Any], tuple[Any, Any]] | None = None

    def main(self, arguments: Sequence[str] | None = None) -> NoReturn:
        """Runs as a command."""
        from jaxfill import app, processes
        from jaxfill.experiments.run_flags import command

        arguments = sys.argv[1:] if arguments is None else arguments
        with processes.together():
            app.run(f"jaxfill run {self.name}", command(self), arguments)
