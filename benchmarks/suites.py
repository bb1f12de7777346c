"""Which rows run, at which sizes, and with which targets."""

import dataclasses
from functools import partial

from benchmarks import random_checkpoints as shapes
from benchmarks.row import Row
from benchmarks.rows.experiments import Experiment
from benchmarks.rows.fit import Fit
from benchmarks.rows.inference import Inference
from benchmarks.rows.parity import Parity
from benchmarks.rows.readout import Audit, Readout
from benchmarks.rows.routed_matmul import RoutedMatmul
from benchmarks.rows.storage import Storage
from benchmarks.rows.waiting import Help, Recompiling, SecondRead
from benchmarks.subjects import Subject

GPU_SECONDS = 530


def cpu(full: bool) -> list[Row]:
    """Sized for at most 13 minutes on two cores."""
    smol, gpt2 = Subject("HuggingFaceTB/SmolLM2-135M-Instruct"), Subject("openai-community/gpt2")
    moonlight = Subject("Moonlight", shapes.MOONLIGHT_INT4 | {"first_k_dense_replace": 0}, layers=2)
    dense_fit = partial(Fit, batches=(4, 2, 8), compiled=True)
    inference = partial(Inference, forward_speedup=1, decoding_speedup=1.2, forward_shape=(4, 128))

    def cut(**sizes: int) -> dict[str, int]:
        return {} if full else sizes

    return [
        dense_fit("fit.smollm2", smol, speedup=2),
        dense_fit("fit.gpt2", gpt2, speedup=1.6, **cut(tokens=64)),
        Fit(
            "fit.moe", moonlight, speedup=3, batches=(8, 16, 32) if full else (64, 32, 128), **cut(tokens=16)
        ),
        # One in 48 gives each expert as many rows as Kimi's eight in 384 do.
        RoutedMatmul("matmul", out_width=2048, in_width=7168, experts=48, top_k=1),
        Experiment("capture", smol, speedup=8, sampled=3, **cut(items=10)),
        Experiment("language", smol, speedup=8, sampled=14, **cut(items=10, pairs=2)),
        Experiment("typo", smol, speedup=8, **cut(items=6, pairs=1)),
        Audit("audit", smol, speedup=4, **cut(items=16)),
        Readout("readout", smol, speedup=1.5),
        inference("inference.dense", smol, decoding_shape=(32, 32)),
        inference("inference.moe", moonlight, decoding_shape=(16, 16)),
        Storage("storage", moonlight),
        Help("waiting.help"),
        SecondRead("waiting.read", smol),
        Recompiling("waiting.recompiling", smol),
    ]


def gpu(tiny: bool, full: bool) -> list[Row]:
    """For one GPU of 80 GB, most important first. The allowances are estimates, and add up to the time limit."""

    def subject(name: str, shape: dict, layers: int | None = None, needs_cut: bool = False) -> Subject:
        return Subject(name, shape, 3 if tiny else None if full and not needs_cut else layers, tiny)

    qwen = subject("Qwen3-1.7B", shapes.QWEN3_1_7B)
    small_qwen = subject("Qwen3-0.6B", shapes.QWEN3_0_6B)
    moonlight = subject("Moonlight", shapes.MOONLIGHT_INT4, 5, needs_cut=True)
    kimi = subject("Kimi K2", shapes.KIMI_INT4, 2, needs_cut=True)
    dense_fit = partial(Fit, speedup=2.7, batches=(64, 32, 128), compiled=True, prompts=6, allowance=40)
    matmul = partial(
        RoutedMatmul,
        speedups={48: 2, 768: 3, 4096: 1 / 1.2},
        least_shares={16: 0.75, 48: 0.75, 768: 0.75},
        allowance=25,
    )
    experiment = partial(Experiment, subject=qwen, speedup=500, batched_speedup=5, sampled=2, allowance=25)
    inference = partial(
        Inference,
        forward_speedup=1.5,
        decoding_speedup=5,
        forward_shape=(32, 128),
        decoding_shape=(64, 32),
        allowance=15,
    )
    rows = [
        dense_fit("fit.qwen3-1.7b", qwen, most_seconds=0.65, allowance=50),
        matmul("matmul.up", out_width=2048, in_width=7168),
        Parity("parity.moe", moonlight, allowance=35),
        Fit("fit.moe", moonlight, speedup=4, batches=(64, 32, 128), prompts=3, allowance=25),
        experiment("capture"),
        Audit("audit", qwen, speedup=20, allowance=20),
        Readout("readout", qwen, speedup=3, allowance=10),
        inference("inference.dense", qwen),
        inference("inference.moe", moonlight),
        Fit("fit.kimi", kimi, prompts=4, stream=True, most_seconds=60, allowance=50),
        Parity("parity.dense", small_qwen, allowance=20),
        dense_fit("fit.qwen3-0.6b", small_qwen, most_seconds=0.18, prompts=16),
        dense_fit("fit.qwen3-8b", subject("Qwen3-8B", shapes.QWEN3_8B, 6), most_seconds=5.6),
        dense_fit("fit.gemma-2-2b", subject("Gemma-2-2B", shapes.GEMMA_2_2B, 6)),
        experiment("language"),
        experiment("typo"),
        Storage("storage", moonlight, allowance=20),
        matmul("matmul.down", out_width=7168, in_width=2048),
    ]
    return list(map(_shrunk, rows)) if tiny else rows


def _shrunk(row: Row) -> Row:
    sizes = {
        Fit: {"tokens": 24, "prompts": 2, "batches": (16, 8), "compiled": False},
        RoutedMatmul: {"out_width": 128, "in_width": 256, "experts": 16, "top_k": 2, "tokens": (1, 48)},
        Parity: {"tokens": 24},
        Experiment: {"items": 3, "pairs": 2, "sampled": 4},
        Audit: {"items": 8},
        Readout: {"tokens": 16},
        Inference: {"forward_shape": (2, 16), "decoding_shape": (4, 8)},
    }
    return dataclasses.replace(row, **sizes.get(type(row), {}))
