"""Gathers the wheels that a GPU machine with no network lacks.

On that machine:     python -m pip list --format=freeze > present.txt
With a network:      python -m benchmarks.wheels --present present.txt --out wheels
On that machine:     python -m pip install --no-index --no-deps wheels/*.whl && python -m benchmarks

The machine must have JAX and torch for its GPU already. Packages that it has are kept, whatever their versions.
"""

import json
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from absl import app, flags

PRESENT = flags.DEFINE_string(
    "present", None, "A file with one of that machine's packages on each line.", required=True
)
OUT = flags.DEFINE_string("out", "wheels", "The folder for the wheels.")
PYTHON = flags.DEFINE_string("python", "3.12", "That machine's version of Python.")
PROCESSOR = flags.DEFINE_string("processor", "x86_64", "What `uname -m` prints there.")

_UNUSED = {"anthropic", "gcsfs", "s3fs"}  # No benchmark asks the judge or uses a bucket.


def name_of(requirement: str) -> str:
    return re.sub("[-_.]+", "-", re.split(r"[^\w.-]", requirement.strip())[0]).lower()


def main(_: list[str]) -> None:
    present = set(map(name_of, Path(PRESENT.value).read_text().splitlines()))
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    wanted = [
        each for each in (*project["dependencies"], "transformers") if name_of(each) not in present | _UNUSED
    ]
    target = ["--quiet", "--only-binary=:all:", f"--python-version={PYTHON.value}"]
    target += [f"--platform=manylinux{tag}_{PROCESSOR.value}" for tag in ("_2_28", "_2_27", "_2_17", "2014")]
    if not wanted:
        return print("That machine lacks nothing.")
    with tempfile.TemporaryDirectory() as unused:
        plan = json.loads(_pip("install", *target, "--dry-run", "--report=-", f"--target={unused}", *wanted))
    needed = ["{name}=={version}".format(**each["metadata"]) for each in plan["install"]]
    missing = [each for each in needed if name_of(each) not in present]
    _pip("download", *target, "--no-deps", f"--dest={OUT.value}", *missing)
    size = sum(path.stat().st_size for path in Path(OUT.value).iterdir())
    return print(f"{OUT.value} holds {', '.join(missing)}: {size / 2**20:.1f} MiB.")


def _pip(*arguments: str) -> bytes:
    return subprocess.run(
        [sys.executable, "-m", "pip", *arguments], check=True, stdout=subprocess.PIPE
    ).stdout


if __name__ == "__main__":
    app.run(main)
