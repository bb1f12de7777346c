"""torch's two ways to multiply rows by their int4 experts."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.peers.models import finished, nibbles, to_numpy, unpack_into
from benchmarks.row import Conditions

Launch = Callable[[], torch.Tensor]


class Experts:
    def __init__(self, packed: np.ndarray, scales: np.ndarray, conditions: Conditions) -> None:
        self.device, self.dtype = conditions.device, getattr(torch, conditions.dtype)
        self.packed, self.scales = torch.from_numpy(packed).to(self.device), self._tensor(scales)
        self.floats = self.scales.new_empty((*packed.shape[:2], 8 * packed.shape[2]))
        for parts in zip(self.floats, self.packed, self.scales, strict=True):
            unpack_into(*parts)
        self.group_size = self.floats.shape[2] // scales.shape[2]
        self.for_int4 = list(map(self._for_int4, self.packed, self.scales))

    def in_float32(self, rows: np.ndarray, experts: np.ndarray) -> np.ndarray:
        matrix, products = self.floats.new_empty(self.floats.shape[1:], dtype=torch.float32), []
        for row, expert in zip(self._tensor(rows).float(), experts, strict=True):
            unpack_into(matrix, self.packed[expert], self.scales[expert])
            products.append(matrix @ row)
        return to_numpy(torch.stack(products))

    def products(self, rows: np.ndarray, sizes: np.ndarray) -> dict[str, Launch]:
        x, ends = self._tensor(rows), torch.tensor(np.cumsum(sizes), dtype=torch.int32, device=self.device)
        multiply = torch._weight_int4pack_mm if self.device == "cuda" else torch._weight_int4pack_mm_for_cpu

        def per_expert() -> torch.Tensor:
            parts = zip(x.split(sizes.tolist()), self.for_int4, strict=True)
            return torch.cat(
                [multiply(own, words, self.group_size, scales) for own, (words, scales) in parts if len(own)]
            )

        found: dict[str, Launch] = {
            "torch's grouped matmul on unpacked weights": lambda: torch._grouped_mm(
                x, self.floats.mT, offs=ends
            )
        }
        if self.device == "cuda":
            found["torch's int4 matmul in a CUDA graph"] = _graphed(per_expert)
        elif len(x) <= 16:  # It gains nothing from more rows, so they would only take minutes.
            found["torch's int4 matmul"] = per_expert
        return found

    def _for_int4(self, packed: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.device == "cuda":
            pairs = packed.view(torch.uint8)
            words = torch._convert_weight_to_int4pack(pairs << 4 | pairs >> 4, 8)
        else:
            words = torch._convert_weight_to_int4pack_for_cpu(nibbles(packed).int(), 1)
        return words, torch.stack([scales.T, torch.zeros_like(scales.T)], -1)

    def _tensor(self, bfloat16: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(bfloat16.view(np.int16)).to(self.device).view(torch.bfloat16).to(self.dtype)


def repeated(launch: Launch, times: int) -> Any:
    for _ in range(times):
        launch()
    return finished()


def _graphed(launch: Launch) -> Launch:
    """A graph spares torch a launch from Python for each expert. It fixes the routing, which flatters it."""
    launch()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = launch()

    def replay() -> torch.Tensor:
        graph.replay()
        return out

    return replay
