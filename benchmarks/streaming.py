"""Converts and streams a random int4 checkpoint of Moonlight's shape in Kimi's format, watching memory.

python -m benchmarks.streaming --folder DIR      # Needs 21 GB of disk.
"""

import base64
import json
import shutil
from pathlib import Path

from absl import app, flags

from benchmarks.measure import machine, run_python
from benchmarks.random_checkpoints import INDEX, MOONLIGHT_INT4, write_checkpoint

FOLDER = flags.DEFINE_string(
    "folder", None, "Where to write the checkpoints. They are left there.", required=True
)
LAYERS = flags.DEFINE_integer("layers", 27, "Fewer make a quick trial.", lower_bound=3)

RANKS = 163584
PROMPT = "The river froze early that year"  # Each byte is a token.
GENERATED, FIT_POSITIONS, FIT_LAYERS = 8, 8, 2


def write_tokenizer(folder: Path) -> None:
    tokens = [bytes([rank]) if rank < 256 else f"<{rank}>".encode() for rank in range(RANKS)]
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"added_tokens_decoder": {RANKS: {"content": "[BOS]"}}})
    )


def main(_: list[str]) -> None:
    folder = Path(FOLDER.value, f"{LAYERS.value}-layers")
    source, converted, lens = folder / "source", folder / "converted", folder / "lens.safetensors"
    if not (source / INDEX).exists():
        write_tokenizer(write_checkpoint(source, MOONLIGHT_INT4 | {"num_hidden_layers": LAYERS.value}))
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
