"""Sizes a model from its config alone: parameters, a mesh, memory, disk and estimated times."""

import dataclasses
import json
from typing import TYPE_CHECKING

from absl import flags

from jaxfill import app

if TYPE_CHECKING:
    from jaxfill.planning.plan import Plan

_FIT_PROMPTS = 100


def define(values: app.Flags) -> None:
    flags.DEFINE_string("model", None, "A hub id, a model's folder or a config.json.", values, required=True)
    flags.DEFINE_string("devices", None, "Such as 8xH100 or cpu. By default, those present.", values)
    flags.DEFINE_enum("dtype", "auto", ["auto", "float32", "bfloat16"], "auto is float32 on a CPU.", values)
    flags.DEFINE_bool("json", False, "Print JSON, in bytes and seconds.", values)


def main(values: app.Flags) -> None:
    from jaxfill.planning.plan import plan
    from jaxfill.text.terminal import show, table

    made = plan(values.model, values.devices, values.dtype)
    if values.json:
        print(json.dumps(dataclasses.asdict(made), indent=2))
        return
    verdict = (
        "Use" if made.can_fit else "No room for a fit. To read, use" if made.can_run else "No room, even with"
    )
    show(
        f"{made.model}: {made.parameters:,} parameters, {made.active_parameters:,} active for each token.",
        f"On {made.devices}: {verdict} {made.flags}",
    )
    for title, rows in _sections(made).items():
        if rows:
            show("", table([title, ""], rows.items()))
    show("", *made.notes)


def _sections(made: "Plan") -> dict[str, dict[str, str]]:
    from jaxfill.checkpoints.sizing import show_bytes

    memory, disk = made.memory, made.disk
    sizes = {
        "Memory on each device": {
            "available": memory.available,
            "streamed weights" if made.stream else "weights": memory.weights,
            "cache, for each token": memory.cache_per_token,
            "in all, to read": memory.run,
            "in all, to fit": memory.fit,
        },
        "Disk": {
            "download": disk.download,
            "converted copy (optional)": disk.converted,
            "lens": disk.lens,
            "state of an unfinished fit": disk.fit_state,
        },
    }
    prompt = made.estimated_fit_seconds_per_prompt
    times = {
        "fit, for each prompt": prompt,
        f"fit of {_FIT_PROMPTS} prompts": prompt and prompt * _FIT_PROMPTS,
        "decoded token": made.estimated_seconds_per_token,
    }
    return {
        **{title: {name: show_bytes(size) for name, size in rows.items()} for title, rows in sizes.items()},
        "Estimated time": {name: _show_time(seconds) for name, seconds in times.items() if seconds},
    }


def _show_time(seconds: float) -> str:
    units = {"days": 86400, "h": 3600, "min": 60, "s": 1}
    unit, size = next(((unit, size) for unit, size in units.items() if seconds >= size), ("ms", 0.001))
    return f"about {float(f'{seconds / size:.2g}'):,g} {unit}"
