"""Checks and times the routed int4 matmul at the shapes of Kimi K2's experts.

    python -m benchmarks.int4_matmul           # a GPU with 40 GB; the fused kernel needs Hopper
    python -m benchmarks.int4_matmul --tiny    # a CPU: time against the number of active experts

`error` is the relative distance from a float32 product, on a sample of rows. torch's bfloat16 grouped
matmul and its int4 matmul are included if torch can use the GPU. A path that fails is reported as such.
"""

import functools
import importlib.util
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from rich.console import Console
from rich.table import Table

from jaxfill import quant

GROUP_SIZE = 32
MAX_ERROR = 1e-2
CHECKED_ROWS = 16

Launch = Callable[[], Any]


class Path(NamedTuple):
    prepare: Callable[[jax.Array, np.ndarray], Launch]  # from rows and group sizes
    wait: Callable[[Any], Any]


def random_experts(experts: int, out_width: int, in_width: int) -> quant.Int4:
    def one(key: jax.Array) -> quant.Int4:
        return quant.quantize_int4(0.02 * jax.random.normal(key, (out_width, in_width)), GROUP_SIZE)

    return jax.lax.map(one, jax.random.split(jax.random.key(0), experts))


def uneven_routing(tokens: int, experts: int, top_k: int = 8) -> np.ndarray:
    """Group sizes when each token picks distinct experts, some far more popular than others."""
    rng = np.random.default_rng(tokens)
    scores = rng.standard_normal(experts) + rng.gumbel(size=(tokens, experts))
    return np.bincount(np.argsort(-scores)[:, :top_k].ravel(), minlength=experts).astype(np.int32)


def jax_path(weight: quant.Weight) -> Path:
    product = jax.jit(quant.grouped_matmul)

    def prepare(x: jax.Array, sizes: np.ndarray) -> Launch:
        return functools.partial(product, x, weight, jnp.asarray(sizes), jnp.int32(0))

    return Path(prepare, jax.block_until_ready)


def torch_path(weight: quant.Int4, *, int4: bool) -> Path:
    import torch

    def matrices(function: Callable[[quant.Int4], jax.Array]) -> Iterator[Any]:
        convert = jax.jit(lambda weight, index: function(quant.pick(weight, index)))
        for index in range(len(weight.packed)):
            yield (matrix := torch.from_dlpack(convert(weight, index)))
            torch.cuda.synchronize()  # torch must finish reading before JAX reuses the memory
            del matrix

    def high_nibble_first(expert: quant.Int4) -> jax.Array:
        pairs = jax.lax.bitcast_convert_type(expert.packed, jnp.uint8).reshape(len(expert.packed), -1)
        return pairs << 4 | pairs >> 4

    if int4:
        packed = [torch._convert_weight_to_int4pack(pairs, 8) for pairs in matrices(high_nibble_first)]
        scales = list(matrices(lambda e: jnp.stack([e.scales.T, jnp.zeros_like(e.scales.T)], axis=-1)))
    else:
        floats = torch.empty(quant.shape_of(weight), dtype=torch.bfloat16, device="cuda")
        for index, matrix in enumerate(matrices(lambda expert: quant.dequantize(expert, jnp.bfloat16))):
            floats[index] = matrix

    def prepare(x: jax.Array, sizes: np.ndarray) -> Launch:
        rows = torch.from_dlpack(x)
        if not int4:
            ends = torch.tensor(np.cumsum(sizes), dtype=torch.int32, device="cuda")
            return lambda: torch._grouped_mm(rows, floats.mT, offs=ends)

        def per_expert() -> Any:
            parts = zip(rows.split(sizes.tolist()), packed, scales, strict=True)
            return torch.cat([torch._weight_int4pack_mm(r, w, GROUP_SIZE, s) for r, w, s in parts if len(r)])

        # A graph spares torch a launch from Python for each expert. It fixes the routing, which flatters it.
        per_expert()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = per_expert()

        def replay() -> Any:
            graph.replay()
            return out

        return replay

    return Path(prepare, lambda _: torch.cuda.synchronize())


def path_builders(weight: quant.Int4) -> dict[str, Callable[[], Path]]:
    builders = {"xla": lambda: jax_path(weight)}
    if quant.use_kernel(jax.devices()[0]):
        builders["kernel"] = lambda: jax_path(
            jax.jit(functools.partial(quant.for_device, kernel=True))(weight)
        )
    if jax.default_backend() == "gpu" and importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            builders["torch bf16"] = lambda: torch_path(weight, int4=False)
            builders["torch int4"] = lambda: torch_path(weight, int4=True)
    return builders


@jax.jit
def float32_rows(x: jax.Array, weight: quant.Int4, experts: jax.Array) -> jax.Array:
    def one(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        return jnp.sum(quant.dequantize(quant.pick(weight, pair[1]), jnp.float32) * pair[0], axis=-1)

    return jax.lax.map(one, (x, experts))


def measure(path: Path, weight: quant.Int4, sizes: np.ndarray, rows: int) -> dict[str, Any]:
    x = jnp.asarray(
        np.random.default_rng(0).standard_normal((rows, quant.shape_of(weight)[2]), np.float32), jnp.bfloat16
    )
    launch = path.prepare(x, sizes)
    path.wait(out := launch())
    sample = np.linspace(0, sizes.sum() - 1, CHECKED_ROWS).astype(int)
    experts = np.repeat(np.arange(len(sizes)), sizes)[sample]
    expected = np.asarray(float32_rows(np.asarray(x)[sample], weight, experts))
    got = np.asarray(jnp.from_dlpack(out))[sample].astype(np.float32)
    error = float(np.linalg.norm(got - expected) / np.linalg.norm(expected))

    def seconds_each(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            out = launch()
        path.wait(out)
        return (time.perf_counter() - start) / repeats

    repeats = int(np.clip(0.05 / seconds_each(1), 1, 50))
    seconds = min(seconds_each(repeats) for _ in range(3))
    return {"ms": 1e3 * seconds, "error": error, "ok": error <= MAX_ERROR}


def run(tiny: bool) -> list[dict[str, Any]]:
    """One record for each shape, path and routing."""
    if tiny:
        shapes = [(64, 256, 512)]
        routings = [(64, (np.arange(64) < active).astype(np.int32)) for active in (1, 4, 16, 64)]
    else:
        shapes = [(384, 2048, 7168), (384, 7168, 2048)]
        routings = [(8 * tokens, uneven_routing(tokens, 384)) for tokens in (1, 16, 256, 1024, 4096)]

    records = []
    for experts, out_width, in_width in shapes:
        weight = random_experts(experts, out_width, in_width)
        for name, build in path_builders(weight).items():
            case = {"device": jax.devices()[0].device_kind, "shape": f"{out_width}x{in_width}", "path": name}
            try:
                path = build()
                for rows, sizes in routings:
                    routing = {"rows": int(sizes.sum()), "active": int(np.count_nonzero(sizes))}
                    records.append(case | routing | measure(path, weight, sizes, rows))
                del path
            except Exception as failure:  # One peer's failure should not cost the other measurements.
                records.append(case | {"ok": False, "failure": str(failure)})
    return records


def main(_: list[str]) -> int:
    # Otherwise JAX takes most of the GPU before torch can have any.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not flags.FLAGS.tiny and jax.default_backend() != "gpu":
        raise app.UsageError("Kimi's shapes need a GPU. On a CPU, pass --tiny.")
    records = run(flags.FLAGS.tiny)
    if flags.FLAGS.json:
        print(json.dumps(records, indent=2))
    else:
        columns = list(dict.fromkeys(key for record in records for key in record))
        table = Table(*columns)
        for record in records:
            cells = (record.get(column, "") for column in columns)
            table.add_row(*(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells))
        Console(markup=False).print(table)
    return int(not all(record["ok"] for record in records))


if __name__ == "__main__":
    flags.DEFINE_bool("tiny", False, "Use small shapes, for a CPU.")
    flags.DEFINE_bool("json", False, "Print JSON rather than a table.")
    app.run(main)
