"""What a config's `quantization_config` says about how weights are packed."""

import re
from dataclasses import dataclass

from jaxfill.checkpoints.settings import Settings
from jaxfill.errors import JaxfillError


@dataclass(frozen=True)
class Quantization:
    int4_group: int | None = None
    fp8_block: tuple[int, int] | None = None
    unpacked: tuple[str, ...] = ()  # Module names, or `re:` patterns, that the config exempts.

    def packing(self, module: str) -> str | None:
        """Only a guess for sizing a model from its config. A loader goes by the tensors that are there."""
        if self.exempts(module):
            return "fp8" if self.int4_group and self.fp8_block else None  # An FP8 model with int4 experts.
        return "int4" if self.int4_group else "fp8" if self.fp8_block else None

    def exempts(self, module: str) -> bool:
        return any(
            re.match(entry[3:], module) if entry.startswith("re:") else module.endswith(entry)
            for entry in self.unpacked
        )


def read_quantization(*candidates: Settings) -> Quantization:
    """From the first of the configs that has one: a multimodal model may keep it in its text config."""
    holder = next((settings for settings in candidates if "quantization_config" in settings), None)
    if holder is None:
        return Quantization()
    settings = holder.section("quantization_config")
    return settings.choice("quant_method", {"compressed-tensors": _int4, "fp8": _fp8})(settings)


def _int4(settings: Settings) -> Quantization:
    settings.choice("format", {"pack-quantized": None})
    for name in ("kv_cache_scheme", "sparsity_config", "transform_config"):
        settings.only(name, {})
    groups, sizes = settings.section("config_groups"), set()
    for group in map(groups.section, groups.values):
        group.only("input_activations", {})
        group.only("output_activations", {})
        group.only("format", "pack-quantized")
        weights = group.section("weights")
        if weights.get("actorder", object, False) not in (False, "weight", "static"):
            raise weights.unsupported("actorder")  # The others shuffle which columns share a scale.
        for name, value in {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}.items():
            weights.only(name, value)
        sizes.add(weights.size("group_size"))
    if len(sizes) != 1 or min(sizes) % 8:
        raise JaxfillError(
            f"{settings.origin}: int4 needs one group size, a multiple of 8, not {sorted(sizes)}."
        )
    return Quantization(int4_group=sizes.pop(), unpacked=tuple(map(str, settings.get("ignore", list, []))))


def _fp8(settings: Settings) -> Quantization:
    settings.only("fmt", "e4m3")
    block = settings.get("weight_block_size", list)
    if len(block) != 2 or not all(isinstance(size, int) and size > 0 for size in block):
        raise settings.unsupported("weight_block_size")
    exempt = settings.get("modules_to_not_convert", list, [])
    return Quantization(fp8_block=(block[0], block[1]), unpacked=tuple(map(str, exempt)))
