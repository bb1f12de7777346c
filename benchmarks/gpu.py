"""Every check and timing that needs a GPU, in one command, on random weights and with no network.

    python -m benchmarks.gpu           # One GPU of 80 GB.
    python -m benchmarks.gpu --tiny    # The same steps at small shapes, on any device.

For three layers of each shape it compares bfloat16 (and so, on Hopper, the int4 kernel) with float32, and
streamed with resident weights, and times decoding and a fit, whose self-check also runs. Then it runs
`int4_matmul`.
"""

import gc
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

import jaxfill
from benchmarks.random_checkpoints import KIMI_INT4, QWEN3_1_7B, write_checkpoint

TINY = flags.DEFINE_bool("tiny", False, "Use small shapes.")
LAYERS, DECODED = 3, 32
SMALL = {
    "moe_intermediate_size": 128,
    "num_attention_heads": 8,
    "hidden_size": 128,
    "intermediate_size": 128,
    "vocab_size": 512,
}
SHAPES = {"Qwen3-1.7B": QWEN3_1_7B, "Kimi K2, 64 experts": KIMI_INT4 | {"n_routed_experts": 64}}
# bfloat16 sends some tokens to other experts, so errors are medians over tokens.
LIMITS = {
    "cached against uncached, float32": 1e-4,
    "bfloat16 against float32": 0.05,
    "streamed against resident": 0.02,
}


def error(actual: Any, expected: Any) -> float:
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return float(np.median(np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)))


def warm_seconds(work: Callable[[], Any]) -> float:
    work()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def check(folder: Path) -> bool:
    ids = np.random.default_rng(0).integers(0, 512, (2, 32 if TINY.value else 128))
    model = jaxfill.load(folder, dtype="float32", mesh="data=1")
    exact = np.asarray(model.run(ids).logits)
    cached = model.run(ids[:, -1:], cache=model.run(ids[:, :-1]).cache).logits
    errors = [error(cached, exact[:, -1:])]
    del model
    gc.collect()

    model = jaxfill.load(folder, dtype="bfloat16", mesh="data=1")
    rounded = model.run(ids).logits
    streamed = jaxfill.load(folder, dtype="bfloat16", mesh="data=1", stream=True).run(ids).logits
    errors += [error(rounded, exact), error(streamed, rounded)]
    for (name, limit), found in zip(LIMITS.items(), errors, strict=True):
        print(f"  {name}: {found:.1e} {'ok' if found < limit else 'FAILED'}", flush=True)

    decoding = warm_seconds(lambda: model.generate(ids[:1, :8], max_tokens=DECODED, stop=()))
    print(f"  decoding one row: {1e3 * decoding / DECODED:.2f} ms a token, for {LAYERS} layers and the head")
    lenses = []
    fitting = warm_seconds(lambda: lenses.append(jaxfill.fit(model, ids, progress=False)))
    per_layer, disagreement = fitting / len(ids) / (LAYERS - 1), lenses[0].provenance.check_error
    print(f"  fit: {per_layer:.3f} s a layer a prompt, within {disagreement:.1e} of a JVP", flush=True)
    return all(found < limit for found, limit in zip(errors, LIMITS.values(), strict=True))


def main(_: list[str]) -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leaves room for torch's matmuls.
    from benchmarks import int4_matmul

    passed = []
    for name, settings in SHAPES.items():
        print(name, "at a small width" * TINY.value, flush=True)
        small = {key: size for key, size in SMALL.items() if key in settings and TINY.value}
        with tempfile.TemporaryDirectory() as scratch:
            try:
                passed.append(
                    check(write_checkpoint(Path(scratch), settings | small | {"num_hidden_layers": LAYERS}))
                )
            except Exception as failure:  # One failure should not cost the other measurements.
                passed.append(False)
                print(f"  FAILED: {failure!r}")
    for record in int4_matmul.run(TINY.value):
        passed.append(record["ok"])
        print(record, flush=True)
    return int(not all(passed))


if __name__ == "__main__":
    app.run(main)
