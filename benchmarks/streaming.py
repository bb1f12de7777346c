"""Converts and streams a random int4 checkpoint of Moonlight's shape in Kimi's format, watching memory.

python -m benchmarks.streaming --folder DIR      # Needs 21 GB of disk.
"""

import base64
import itertools
import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from absl import app, flags
from safetensors.numpy import save_file

from benchmarks.measure import machine, run_python
from jaxfill.checkpoints.assembly import assemble
from jaxfill.checkpoints.checkpoint import describe
from jaxfill.checkpoints.tensors import Shape, Tensors

FOLDER = flags.DEFINE_string(
    "folder", None, "Where to write the checkpoints. They are left there.", required=True
)
LAYERS = flags.DEFINE_integer("layers", 27, "Fewer make a quick trial.", lower_bound=3)

RANKS = 163584
INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
CONFIG = {
    "model_type": "kimi_k2",
    "vocab_size": RANKS + 256,
    "max_position_embeddings": 8192,
    "hidden_size": 2048,
    "intermediate_size": 11264,
    "num_attention_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_theta": 50000.0,
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.446,
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
        "ignore": [
            "lm_head",
            "re:.*self_attn.*",
            "re:.*shared_experts.*",
            r"re:.*mlp\.(gate|up|down)_proj.*",
        ],
    },
}
PROMPT = "The river froze early that year"  # Each byte is a token.
GENERATED, FIT_POSITIONS, FIT_LAYERS = 8, 8, 2


class _Listing(Tensors):
    """Notes the name and shape of each tensor that the model has."""

    shapes: dict[str, Shape] = {}

    def array(self, name: str, shape: Shape, *dtypes: object) -> None:  # type: ignore[override]
        self.shapes[name] = shape


def random_tensor(name: str, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    if name.endswith("_packed"):
        words = rng.integers(0, 2**32, shape, np.uint32)
        # A nibble of 0 means -8, which has no opposite. Making it 8 keeps the weights' mean at zero.
        zero = ~(words | words >> 1 | words >> 2 | words >> 3) & 0x11111111
        return (words | zero << 3).view(np.int32)
    uniform = rng.random(shape, np.float32)
    if name.endswith("_scale"):
        return (0.004 + 0.002 * uniform).astype(ml_dtypes.bfloat16)
    spread = 4 if "embed" in name else 3 * shape[-1] ** -0.5
    return ((uniform - 0.5) * spread + name.endswith("norm.weight")).astype(ml_dtypes.bfloat16)


def write_source(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": LAYERS.value}))
    config, _, quantization = describe(folder / "config.json")
    listing, rng, index = _Listing(quantization), np.random.default_rng(0), {}
    assemble(config, listing)
    for number, (_, names) in enumerate(itertools.groupby(listing.shapes, lambda name: name.split(".")[:2])):
        tensors = {}
        for name in names:
            shape, stored = listing.shapes[name], name if name.startswith("lm_head") else f"model.{name}"
            if ".experts." not in name:
                tensors[stored] = random_tensor(name, shape, rng)
                continue
            for expert in range(shape[0]):
                tensors[stored.replace(".experts.", f".experts.{expert}.")] = random_tensor(
                    name, shape[1:], rng
                )
        save_file(tensors, folder / f"model-{number:05}.safetensors")
        index |= dict.fromkeys(tensors, f"model-{number:05}.safetensors")
    tokens = [bytes([rank]) if rank < 256 else f"<{rank}>".encode() for rank in range(RANKS)]
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenizer_config.json").write_text('{"added_tokens_decoder": {}}')
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def main(_: list[str]) -> None:
    folder = Path(FOLDER.value, f"{LAYERS.value}-layers")
    source, converted, lens = folder / "source", folder / "converted", folder / "lens.safetensors"
    if not (source / "model.safetensors.index.json").exists():
        write_source(source)
    shutil.rmtree(converted, ignore_errors=True)
    lens.unlink(missing_ok=True)
    size = sum(path.stat().st_size for path in source.glob("*.safetensors"))
    print(f"{LAYERS.value} layers, {size / 1e9:.2f} GB, {machine()}")

    streamed, last = ["--model", converted, "--stream"], LAYERS.value - 1
    fit = [
        "--out",
        lens,
        "--prompts=1",
        f"--max_tokens={17 + FIT_POSITIONS}",
        f"--layers={last - FIT_LAYERS}-{last - 1}",
    ]
    steps = {
        "convert": ["convert", "--model", source, "--out", converted],
        f"fit, {FIT_LAYERS} layers and {FIT_POSITIONS} positions": ["fit", *streamed, *fit],
        f"read, {len(PROMPT)} tokens": ["read", *streamed, "--lens", lens, "--prompt", PROMPT],
        "generate, 1 token": ["generate", *streamed, "--prompt", PROMPT, "--max_tokens=1"],
        f"generate, {1 + GENERATED} tokens": [
            "generate",
            *streamed,
            "--prompt",
            PROMPT,
            f"--max_tokens={1 + GENERATED}",
        ],
    }
    results = []
    for label, arguments in steps.items():
        results.append(measured := run_python("-m", "jaxfill", *arguments))
        print(
            f"{label:32}{measured.seconds:7.1f} s {size / 1e9 / measured.seconds:6.2f} GB/s of checkpoint, "
            f"peak {measured.peak_private / 1e9:.2f} GB ({measured.peak_private / size:.0%} of it)",
            flush=True,
        )
    print(f"Each further token takes {(results[-1].seconds - results[-2].seconds) / GENERATED:.1f} s.")


if __name__ == "__main__":
    app.run(main)
