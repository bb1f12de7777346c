"""Times one prompt's fit beside PyTorch autograd at its best settings, and checks that the answers agree.

python -m benchmarks.fit [--model M] [--max_tokens 128] [--dtype float32]
"""

import itertools
import json
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

from benchmarks.measure import GIB, machine, run_python
from jaxfill import hub
from jaxfill.text.corpus import load_corpus
from jaxfill.text.tokenizer import Tokenizer

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id or folder.")
MAX_TOKENS = flags.DEFINE_integer("max_tokens", 128, "The prompt's length.")
DTYPE = flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16"], "For both sides.")
BATCHES = flags.DEFINE_list("batches", "2,4,8,16,32", "The peer's rows per backward pass, to find its best.")
SIDE = flags.DEFINE_string("side", None, "Internal: run one side and save its Jacobians to --save.")
SAVE = flags.DEFINE_string("save", None, "Internal.")
SKIP_FIRST = 16


def time_jaxfill(ids: list[int]) -> tuple[np.ndarray, dict[str, Any]]:
    import jaxfill

    model, seconds = jaxfill.load(MODEL.value, dtype=DTYPE.value, mesh="data=1"), []
    for _ in range(2):
        start = time.perf_counter()
        lens = jaxfill.fit(model, [ids], max_tokens=len(ids), progress=False)
        seconds.append(time.perf_counter() - start)
    return np.stack(list(lens.jacobians.values())), {
        "seconds": seconds[1],
        "note": f"{seconds[0]:.1f} s with compiling",
    }


def autograd_rows(model: Any, ids: list[int], batch: int) -> Iterator[Any]:
    """The usual fit: one forward pass on `batch` copies of the prompt, then one backward pass per `batch` rows."""
    import torch

    base, outputs, valid = model.base_model, [], slice(SKIP_FIRST, len(ids) - 1)
    blocks = base.h if hasattr(base, "h") else base.layers
    hooks = [
        block.register_forward_hook(lambda _, __, out: outputs.append(out.requires_grad_()))
        for block in blocks
    ]
    base(torch.tensor([ids] * batch, device=model.device), use_cache=False)
    for hook in hooks:
        hook.remove()
    for rows in torch.eye(model.config.hidden_size, device=model.device).split(batch):
        cotangent = torch.zeros_like(outputs[-1])
        cotangent[: len(rows), valid] = rows[:, None]
        gradients = torch.autograd.grad(outputs[-1], outputs[:-1], cotangent, retain_graph=True)
        yield torch.stack([gradient[: len(rows), valid].float().mean(1) for gradient in gradients]).cpu()


def time_autograd(ids: list[int]) -> tuple[np.ndarray, dict[str, Any]]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        hub.model_folder(MODEL.value), dtype=DTYPE.value
    )
    model = model.to("cuda" if torch.cuda.is_available() else "cpu").eval().requires_grad_(False)

    def seconds_per_row(attention: str, batch: int) -> float:
        model.set_attn_implementation(attention)
        passes, timed = autograd_rows(model, ids, batch), max(16 // batch, 1)
        next(passes)
        start = time.perf_counter()
        rows = sum(part.shape[1] for part in itertools.islice(passes, timed))
        return (time.perf_counter() - start) / rows

    settings = itertools.product(["sdpa", "eager"], map(int, BATCHES.value))
    attention, batch = min(settings, key=lambda setting: seconds_per_row(*setting))
    model.set_attn_implementation(attention)
    start = time.perf_counter()
    jacobians = torch.cat(list(autograd_rows(model, ids, batch)), dim=1).numpy()
    return jacobians, {
        "seconds": time.perf_counter() - start,
        "note": f"{attention} attention, {batch} rows a pass",
    }


def main(_: list[str]) -> None:
    sides = {"jaxfill": time_jaxfill, "autograd": time_autograd}
    if SIDE.value:
        tokenizer = Tokenizer.load(hub.model_folder(MODEL.value))
        jacobians, result = sides[SIDE.value](
            tokenizer.encode("\n\n".join(load_corpus(limit=8)))[: MAX_TOKENS.value]
        )
        np.save(SAVE.value, jacobians)
        return print(json.dumps(result))

    print(f"{MODEL.value}, one prompt of {MAX_TOKENS.value} tokens, {DTYPE.value}, {machine()}")
    passed_on = [flags.FLAGS[flag.name].serialize() for flag in (MODEL, MAX_TOKENS, DTYPE, BATCHES)]
    seconds, jacobians = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = scratch  # So that the first fit really compiles.
        for side in sides:
            path = Path(scratch, f"{side}.npy")
            measured = run_python("-m", "benchmarks.fit", *passed_on, f"--side={side}", f"--save={path}")
            result = json.loads(measured.output)
            seconds[side], jacobians[side] = result["seconds"], np.load(path)
            print(
                f"{side:9}{seconds[side]:8.1f} s, peak {measured.peak_resident / GIB:.2f} GiB ({result['note']})",
                flush=True,
            )
    gaps = np.linalg.norm(jacobians["jaxfill"] - jacobians["autograd"], axis=(1, 2))
    error = (gaps / np.linalg.norm(jacobians["autograd"], axis=(1, 2))).max()
    print(
        f"{seconds['autograd'] / seconds['jaxfill']:.2f} times faster; the worst layer differs by {error:.1e}"
    )
    if DTYPE.value == "float32" and not error < 1e-3:
        raise SystemExit("The Jacobians disagree.")
    return None


if __name__ == "__main__":
    app.run(main)
