"""transformers' models, and the search for a peer's best settings."""

import contextlib
import functools
import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import safe_open
from transformers.initialization import no_init_weights

import jaxfill
from benchmarks.measure import cores
from benchmarks.row import Conditions

logger = logging.getLogger(__name__)

Settings = dict[str, Any]

transformers.logging.disable_progress_bar()
torch.set_num_threads(min(torch.get_num_threads(), cores()))


def load(folder: Path, conditions: Conditions) -> Any:
    settings, dtype = json.loads((folder / "config.json").read_text()), getattr(torch, conditions.dtype)
    if settings.pop("quantization_config", None):
        model = _unpacked(folder, settings, dtype, conditions.device)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(conditions.device)
    return model.eval().requires_grad_(False)


def _unpacked(folder: Path, settings: Settings, dtype: torch.dtype, device: str) -> Any:
    """Kimi's format as DeepSeek-V3's class. Its experts are unpacked beforehand, which is not timed."""
    del settings["model_type"]
    with torch.device(device), no_init_weights():
        config = transformers.AutoConfig.for_model("deepseek_v3", **settings)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    state = model.state_dict()
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt", device) as stored:
            for name in stored.keys():  # noqa: SIM118
                if expert := re.fullmatch(r"(.*experts)\.(\d+)\.(\w+)_proj.weight_packed", name):
                    gate, up = state[f"{expert[1]}.gate_up_proj"][int(expert[2])].chunk(2)
                    parts = {"gate": gate, "up": up, "down": state[f"{expert[1]}.down_proj"][int(expert[2])]}
                    scales = stored.get_tensor(name.replace("_packed", "_scale"))
                    unpack_into(parts[expert[3]], stored.get_tensor(name), scales)
                elif ".experts." not in name:
                    state[name].copy_(stored.get_tensor(name))
    return model


def nibbles(packed: torch.Tensor) -> torch.Tensor:
    pairs = packed.view(torch.uint8)
    return torch.stack([pairs & 0xF, pairs >> 4], -1).flatten(-2)


def unpack_into(matrix: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor) -> None:
    matrix.copy_(nibbles(packed)).sub_(8).view(*scales.shape, -1).mul_(scales[..., None].to(matrix.dtype))


def jacobians(lens: Path, conditions: Conditions) -> dict[int, torch.Tensor]:
    found = jaxfill.Lens.load(lens).jacobians
    return {
        layer: torch.tensor(np.asarray(found[layer]), device=conditions.device) for layer in sorted(found)
    }


def warm_up(model: Any) -> None:
    """A first pass reads the weights from their file and loads kernels."""
    for width in (1, 16):
        finished(model(torch.arange(width, device=model.device)[None]))


def blocks(model: Any) -> Any:
    return model.base_model.h if hasattr(model.base_model, "h") else model.base_model.layers


@contextlib.contextmanager
def hooked(model: Any, layers: Iterable[int], change: Callable[[int, Any], Any]) -> Iterator[None]:
    """Calls `change(layer, output)` after each of those blocks. Unless it returns None, that is the output."""
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hook = functools.partial(lambda layer, _, __, output: change(layer, output), layer)
            hooks.enter_context(blocks(model)[layer].register_forward_hook(hook))
        yield


def finished(value: Any = None) -> Any:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return value


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return tensor.float().cpu().numpy()


def implementations(model: Any) -> dict[str, Sequence[str]]:
    """The choices that transformers offers for this model, its default first."""
    # With sdpa, transformers leaves out Gemma 2's soft cap, and so runs another model.
    capped = getattr(model.config, "attn_logit_softcapping", None)
    choices = {"attention": ["eager"] if capped else ["sdpa", "eager"]}
    return choices | (
        {"experts": ["grouped_mm", "eager"]} if hasattr(model.config, "n_routed_experts") else {}
    )


def configure(model: Any, settings: Settings) -> None:
    model.set_attn_implementation(settings["attention"])
    if "experts" in settings:
        model.set_experts_implementation(settings["experts"])


def fastest(choices: Mapping[str, Sequence[Any]], cost: Callable[[Settings], float]) -> Settings:
    """Starts from each setting's first value, and varies one setting at a time."""

    @functools.cache
    def tried(*values: Any) -> float:
        settings = dict(zip(choices, values, strict=True))
        try:
            found = cost(settings)
        except torch.OutOfMemoryError:
            found = math.inf
        logger.info("The peer with %s costs %.3g.", described(settings), found)
        return found

    chosen = {name: values[0] for name, values in choices.items()}
    for name, values in choices.items():
        if len(values) > 1:
            chosen[name] = min(values, key=lambda value: tried(*(chosen | {name: value}).values()))  # noqa: B023
    return chosen


def described(settings: Settings) -> str:
    shown = (name if value is True else f"{name} {value}" for name, value in settings.items() if value)
    return ", ".join(shown)
