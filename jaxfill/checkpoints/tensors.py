"""Finding the decoder's tensors in a checkpoint, and naming any that are missing, unexpected or misshapen."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfill import quant
from jaxfill.checkpoints.parallel import in_parallel
from jaxfill.checkpoints.quantization import Quantization
from jaxfill.checkpoints.ranges import REQUESTS_AT_ONCE
from jaxfill.checkpoints.weight_maps import WeightMap, extra_layer, is_unused
from jaxfill.errors import JaxfillError
from jaxfill.models.config import ModelConfig
from jaxfill.models.host import Deferred, stacked

logger = logging.getLogger(__name__)

Shape = tuple[int, ...]
_FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))
_PROBLEMS_SHOWN = 8


def stored_parts(module: str, weight: Any) -> dict[str, Any]:
    """The tensors of an entry of `StoredTensors.weights`, under the names that checkpoints give them."""
    if isinstance(weight, quant.Int4):
        return {f"{module}.weight_packed": weight.packed, f"{module}.weight_scale": weight.scales}
    if isinstance(weight, quant.Fp8):
        return {f"{module}.weight": weight.values, f"{module}.weight_scale_inv": weight.scales}
    return {module if module.endswith("bias") else f"{module}.weight": weight}


class Tensors:
    """Hands out shapes only, packed as the config suggests. That is enough to size or compile a model."""

    def __init__(self, quantization: Quantization) -> None:
        self.quantization = quantization

    def array(self, name: str, shape: Shape, dtypes: tuple[np.dtype, ...] = _FLOATS) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16 if dtypes == _FLOATS else dtypes[0])

    def matrix(self, module: str, shape: Shape) -> Any:
        """A module's weight, `[out, in]` or `[expert, out, in]`, in whichever format it is stored."""
        *leading, rows, columns = shape
        packing, group, block = (
            self._packing(module),
            self.quantization.int4_group,
            self.quantization.fp8_block,
        )
        if packing == "int4" and group:
            if columns % group:
                raise JaxfillError(
                    f"{module} has {columns} columns, which int4 groups of {group} do not divide."
                )
            packed = self.array(
                f"{module}.weight_packed", (*leading, rows, columns // 8), (np.dtype(np.int32),)
            )
            return quant.Int4(
                packed, self.array(f"{module}.weight_scale", (*leading, rows, columns // group)), group
            )
        if packing == "fp8" and block:
            values = self.array(f"{module}.weight", shape, (np.dtype(jnp.float8_e4m3fn),))
            blocks = (*leading, -(-rows // block[0]), -(-columns // block[1]))
            return quant.Fp8(values, self.array(f"{module}.weight_scale_inv", blocks, (*_FLOATS[:2],)), block)
        return self.array(f"{module}.weight", shape)

    def _packing(self, module: str) -> str | None:
        return self.quantization.packing("model." + module.replace(".experts.", ".experts.0."))


class StoredTensors(Tensors):
    """Hands out the stored arrays, unread. Call `finish` to hear of everything that was wrong."""

    def __init__(
        self,
        stored: Mapping[str, Any],
        weight_map: WeightMap,
        config: ModelConfig,
        quantization: Quantization,
    ) -> None:
        super().__init__(quantization)
        self.weights: dict[str, Any] = {}  # By our name for the module; biases by their full name.
        self._stored, self._map, self._config = stored, weight_map, config
        self._used: set[str] = set()
        self._problems: dict[str, str] = {}

    def array(self, name: str, shape: Shape, dtypes: tuple[np.dtype, ...] = _FLOATS) -> Any:
        array = (
            self._routed(name, shape, dtypes)
            if self._is_scattered(name)
            else self._single(name, shape, dtypes)
        )
        if not name.endswith(("_packed", "_scale", "_scale_inv")):
            self.weights[name.removesuffix(".weight")] = array
        return array

    def matrix(self, module: str, shape: Shape) -> Any:
        self.weights[module] = super().matrix(module, shape)
        return self.weights[module]

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def finish(self, origin: str) -> None:
        for name in self._stored:
            if name not in self._used and not is_unused(name, self._config):
                self._problems[name] = "is unexpected"
        if self._problems:
            lines = [f"{name} {problem}" for name, problem in self._problems.items()]
            more = [f"and {len(lines) - _PROBLEMS_SHOWN} more"] if len(lines) > _PROBLEMS_SHOWN else []
            listed = "; ".join(lines[:_PROBLEMS_SHOWN] + more)
            raise JaxfillError(f"The weights of {origin} do not match its config: {listed}.")
        if len(extra := {extra_layer(name, self._config) for name in self._stored} - {None}) > 1:
            logger.warning(
                "%s stores %d more layers than its config has. They are left out.", origin, len(extra)
            )

    def _packing(self, module: str) -> str | None:
        for suffix, packing in (("weight_packed", "int4"), ("weight_scale_inv", "fp8")):
            if self.has(f"{module}.{suffix}") or self.has(_of_expert(f"{module}.{suffix}", 0)):
                return packing
        return None

    def _find(self, name: str) -> str | None:
        return next((stored for stored in self._map.stored_names(name) if stored in self._stored), None)

    def _expected_name(self, name: str) -> str:
        """With the prefix that the embedding has. The head lies one level above that."""
        tables = self._map.stored_names("embed_tokens.weight")
        found = self._find("embed_tokens.weight") or tables[0]
        prefix = self._map.prefixes[tables.index(found)]
        bare = self._map.stored_names(name)[0].removeprefix(self._map.prefixes[0])
        return (re.sub(r"\w+\.$", "", prefix) if name.startswith("lm_head") else prefix) + bare

    def _single(self, name: str, shape: Shape, dtypes: tuple[np.dtype, ...]) -> Any:
        if (found := self._find(name)) is None:
            self._problems[self._expected_name(name)] = "is missing"
            return super().array(name, shape, dtypes)
        self._used.add(found)
        array, view = self._stored[found], self._map.view(name, shape, self._config)
        if tuple(array.shape) != view.stored_shape:
            self._problems[found] = f"has shape {list(array.shape)} instead of {list(view.stored_shape)}"
        elif array.dtype not in dtypes:
            self._problems[found] = f"is {array.dtype} instead of {' or '.join(map(str, dtypes))}"
        else:
            return view.of(array, shape)
        return super().array(name, shape, dtypes)

    def _is_scattered(self, name: str) -> bool:
        return ".experts." in name and not self.has(name)

    def _routed(self, name: str, shape: Shape, dtypes: tuple[np.dtype, ...]) -> Any:
        """Experts are stored one by one or, from transformers 5, all in one with gate and up joined."""
        experts, projection, suffix = name.rsplit(".", 2)
        if suffix != "weight" or not self.has(f"{experts}.gate_up_proj"):
            first = self._single(_of_expert(name, 0), shape[1:], dtypes)
            alike = dtypes if isinstance(first, jax.ShapeDtypeStruct) else (first.dtype,)
            others = [self._single(_of_expert(name, index), shape[1:], alike) for index in range(1, shape[0])]
            return _stacked_experts([first, *others])
        if projection == "down_proj":
            return self._single(f"{experts}.down_proj", shape, dtypes)
        joined = self._single(f"{experts}.gate_up_proj", (shape[0], 2 * shape[1], shape[2]), dtypes)
        return _half_of_rows(joined, projection == "up_proj")


def _stacked_experts(experts: list[Any]) -> Deferred:
    """From a bucket, each expert is a request of its own, so they are fetched side by side."""
    whole = stacked(experts)
    if not isinstance(experts[0], Deferred):
        return whole

    def read(index: tuple[slice, ...]) -> np.ndarray:
        return np.stack(in_parallel(lambda expert: expert[index[1:]], experts[index[0]], REQUESTS_AT_ONCE))

    return Deferred(whole.shape, whole.dtype, read)


def _half_of_rows(joined: Any, second: bool) -> Any:
    if isinstance(joined, np.ndarray):
        return np.split(joined, 2, axis=1)[second]
    count, rows, columns = joined.shape
    half = range(rows // 2 * second, rows // 2 * (second + 1))

    def read(index: tuple[slice, ...]) -> np.ndarray:
        own = half[index[1]]
        return joined[index[0], slice(own.start, own.stop, own.step), index[2]]

    return Deferred((count, len(half), columns), joined.dtype, read)


def _of_expert(name: str, index: int) -> str:
    return re.sub(r"\.experts\.", f".experts.{index}.", name)
