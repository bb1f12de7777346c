"""CPU time and peak memory at the usual size and at ten times that, on a model so small that our own work shows.

python -m benchmarks.scaling --folder DIR [--only fit,audit]
"""

import csv
import json
import os
import random
import resource
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import app, flags

from benchmarks.measure import machine, run_python

USUAL = {"fit": 1000, "audit": 500, "capture": 500, "read": 410}
LARGE = {name: 10 * size for name, size in USUAL.items()} | {"read": 4096}
# A random model gets every item wrong, which leaves a summary nothing to do. These are timed without one.
ASSESSED = ("capture", "self_report", "language", "typo", "fact_swap", "two_hop", "poetry")
ITEMS = 500, 5000

FOLDER = flags.DEFINE_string("folder", None, "For the model and inputs. They are left there.", required=True)
ONLY = flags.DEFINE_list("only", [*USUAL, "assess"], "The parts to measure.")
CHILD = flags.DEFINE_list("child", None, "Set by this script: an experiment, and its number of items.")

WORDS = [
    f"{first}{vowel}{last}q" for first in "bdfgk" for vowel in "aeiou" for last in "lmnr"
]  # A token each.
FIT_FLAGS = "--max_tokens=8", "--skip_first=2", "--layers=2"  # Little to compute for each prompt.
SAMPLE_ITEMS = 4

Json = dict[str, Any]


def sentence(rng: random.Random, words: int) -> str:
    return "".join(f" {word}" for word in rng.choices(WORDS, k=words))


def item(name: str, index: int, rng: random.Random) -> Json:
    """Item `index` of the experiment's file. Domains and functions grow in number with the set."""
    text, (one, two, three, four) = f"No {index}:{sentence(rng, rng.randint(4, 12))}", rng.sample(WORDS, 4)
    group, word = divmod(index, len(WORDS))
    return {
        "fit": {"text": sentence(rng, 100)},
        "audit": {"prompt": text, "target": one, "intermediates": f"{two}|{three}"},
        "capture": {"entity": WORDS[word], "answer": f"City{index:05}", "domain": f"part {group}"},
        "language": {"en_prompt": text, "en_answer": one, "zh_prompt": f"第{index}个是", "zh_answer": "雨"},
        "typo": {"prompt": f"{text} {one[::-1]}", "intermediates": one},
        "fact_swap": {"category": "all", "function": f"f{index // 4}", "template": "The {arg} is"}
        | {"argument": WORDS[word], "answer": f"City{index:05}"},
        "two_hop": {
            "prompt": text,
            "intermediate": one,
            "answer": two,
            "swap_to": three,
            "swap_answer": four,
        },
        "poetry": {"prompt": f"{text}\n{sentence(rng, 6)}", "intermediates": one},
    }["capture" if name == "self_report" else name]


def write_input(folder: Path, name: str, count: int) -> Path:
    stem = {"typo": "typo", "poetry": "poetry"}.get(name, "items")
    path, rng = folder / f"{name}-{count}" / f"{stem}.csv", random.Random(0)
    rows = [item(name, index, rng) for index in range(count)]
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return path


def prepare(folder: Path, with_samples: bool) -> None:
    """The model, its lens, and a few real records of each experiment."""
    import tokenizers

    import jaxfill
    from tests import tiny

    if not (folder / "lens.safetensors").exists():
        sizes = {"vocab_size": tiny.VOCAB + len(WORDS), "max_position_embeddings": LARGE["read"]}
        tiny.write_checkpoint(folder / "model", tiny.CONFIGS["llama"] | sizes)
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "model/tokenizer.json"))
        tokenizer.add_tokens([f" {word}" for word in WORDS])
        tokenizer.save(str(folder / "model/tokenizer.json"))
        jaxfill.fit(jaxfill.load(folder / "model"), prompts=4, max_tokens=32, out=folder / "lens.safetensors")
    for name in (name for name in ASSESSED if with_samples and not (folder / f"{name}.json").exists()):
        model, lens = jaxfill.load(folder / "model"), jaxfill.Lens.load(folder / "lens.safetensors")
        run = jaxfill.run(name, model, lens, sets=write_input(folder, name, SAMPLE_ITEMS), **options(name))
        (folder / f"{name}.json").write_text(json.dumps(list(run.records)))


def options(name: str) -> Json:
    return {"directions": "lens"} if name == "two_hop" else {}


def command(folder: Path, name: str, size: int) -> list[object]:
    out, lens = folder / "out", f"--lens={folder / 'lens.safetensors'}"
    shutil.rmtree(out, ignore_errors=True)
    if name == "read":
        own = ["read", lens, "--json", f"--prompt={sentence(random.Random(0), size - 1)}"]  # And a BOS.
    elif name == "fit":
        corpus = write_input(folder, name, size)
        own = ["fit", f"--corpus={corpus}", *FIT_FLAGS, f"--out={out / 'lens.safetensors'}"]
    else:
        own = ["run", name, lens, f"--sets={write_input(folder, name, size)}", f"--out={out}"]
    return ["-m", "jaxfill", *own, f"--model={folder / 'model'}"]


def multiplied(sample: Sequence[Json], count: int) -> Iterator[Json]:
    """The sample's records again and again, as other items with other answers and numbers."""
    rng = random.Random(0)
    for copy in range(count // SAMPLE_ITEMS):
        for record in sample:
            names = ("item", "partner", "prompt", "function", "a", "b", "swap_answer", "intended", "rhyme")
            changed = {name: f"{record[name]}{copy}" for name in names if record.get(name)}
            if "domain" in record:
                changed["domain"] = f"part {copy * SAMPLE_ITEMS // len(WORDS)}"
            numbers = (name for name, value in record.items() if isinstance(value, float) and name != "dose")
            yield record | changed | {name: rng.gauss() for name in numbers}


def as_if_able(record: Json, grades: Json, rng: random.Random) -> Json:
    """Every item passes its baseline, and other outcomes are coin tosses."""
    passed = record["arm"] in ("baseline", "none")
    tossed = {name: passed or rng.random() < 0.5 for name, grade in grades.items() if isinstance(grade, bool)}
    return record | grades | tossed | {"output_language": record.get("language")}


def assess(folder: Path, name: str, count: int) -> None:
    """Prints the CPU seconds of loading, grading and summarising."""
    import scipy.stats  # noqa: F401  So that no step is charged for it.

    from jaxfill.experiments import catalogue
    from jaxfill.experiments.plan import make_plan

    seconds = []

    def timed(work: Callable[[], Any]) -> Any:
        start, result = time.process_time(), work()
        seconds.append(time.process_time() - start)
        return result

    experiment, path, rng = catalogue.find(name), write_input(folder, name, count), random.Random(0)
    sample = json.loads((folder / f"{name}.json").read_text())
    protocol = make_plan(experiment, **options(name)).protocol
    experiment.grade(sample[0], protocol)  # For what it imports.
    timed(lambda: make_plan(experiment, sets=path, **options(name)))
    # The damage to the axis's sentences is measured once, however many items there are.
    fixed = [record for record in sample if record.get("kind") == "damage"]
    records = [*multiplied([record for record in sample if record not in fixed], count), *fixed]
    grades = timed(lambda: [experiment.grade(record, protocol) for record in records])
    for index, own in enumerate(grades):
        records[index] = as_if_able(records[index], own, rng)
    timed(lambda: experiment.summarise(records, protocol, 0))
    print(json.dumps({"records": len(records), "seconds": seconds}))


def measured(*arguments: object) -> tuple[str, float, float]:
    """A process's output, CPU seconds and peak megabytes. It compiles everything afresh."""
    with tempfile.TemporaryDirectory() as compiled:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = compiled
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        run = run_python(*arguments)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (
        run.output,
        after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime,
        run.peak_resident / 1e6,
    )


def main(_: list[str]) -> None:
    folder = Path(FOLDER.value)
    if CHILD.value:
        return assess(folder, CHILD.value[0], int(CHILD.value[1]))
    if unknown := set(ONLY.value) - set(ONLY.default):
        raise app.UsageError(f"There is no part {unknown.pop()!r}.")
    prepare(folder, "assess" in ONLY.value)
    print(machine(), flush=True)
    for name in (name for name in USUAL if name in ONLY.value):
        for size in (USUAL[name], LARGE[name]):
            _, seconds, peak = measured(*command(folder, name, size))
            print(f"{name:<12}{size:>6}: {seconds:6.1f} s, {peak:5.0f} MB", flush=True)
    for name in ASSESSED if "assess" in ONLY.value else ():
        for size in ITEMS:
            output, _, peak = measured("-m", __spec__.name, f"--folder={folder}", f"--child={name},{size}")
            found = json.loads(output)
            steps = "load {:.2f} s, grade {:.2f} s, summarise {:.2f} s".format(*found["seconds"])
            print(f"{name:<12}{size:>6}: {found['records']:>7} records, {steps}, {peak:.0f} MB", flush=True)
    return None


if __name__ == "__main__":
    app.run(main)
