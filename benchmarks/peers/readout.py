"""Reading one prompt through a lens in PyTorch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from benchmarks.peers import models


class Reader:
    def __init__(self, model: Any, jacobians: Mapping[int, torch.Tensor]) -> None:
        self.model, self.carriers = model, torch.stack(list(jacobians.values())).to(model.dtype).mT

    @torch.inference_mode()
    def best_ranks(
        self, ids: Sequence[int], words: Mapping[str, list[int]], stacked: bool
    ) -> dict[str, dict]:
        """At the last position, each word's best rank over its tokens and the layers, by lens and in the mouth."""
        *residuals, final = (each[-1:] for each in self._residuals(ids))
        plain = torch.stack(residuals)
        vectors = torch.cat([plain @ self.carriers, plain, final[None]])[:, 0]
        logits = self._unembed(vectors) if stacked else torch.stack(list(map(self._unembed, vectors)))
        own = (logits[:, tokens].amax(1, keepdim=True) for tokens in words.values())
        ranks = torch.stack([torch.count_nonzero(logits > each, 1) for each in own], 1).cpu()
        lenses = zip(("jacobian", "logit", "mouth"), ranks.split(len(plain)), strict=True)
        return {lens: dict(zip(words, part.amin(0).tolist(), strict=True)) for lens, part in lenses}

    @torch.inference_mode()
    def grid(self, ids: Sequence[int], top: int) -> tuple[np.ndarray, np.ndarray]:
        """The top tokens at every layer and position, and their ranks in the mouth."""
        *residuals, final = self._residuals(ids)
        mouth = self._unembed(final)
        read = (self._unembed(each @ carrier) for each, carrier in zip(residuals, self.carriers, strict=True))
        tokens = torch.stack([*(logits.topk(top).indices for logits in read), mouth.topk(top).indices], 1)
        below = torch.searchsorted(mouth.sort().values, mouth.gather(1, tokens.flatten(1)), right=True)
        ranks = mouth.shape[1] - below.view_as(tokens)
        return tokens.transpose(0, 1).cpu().numpy(), ranks.transpose(0, 1).cpu().numpy()

    def _residuals(self, ids: Sequence[int]) -> list[torch.Tensor]:
        found: list[torch.Tensor] = []
        with models.hooked(self.model, range(len(self.carriers) + 1), lambda _, out: found.append(out[0])):
            self.model.base_model(torch.tensor([ids], device=self.model.device), use_cache=False)
        return found

    def _unembed(self, vectors: torch.Tensor) -> torch.Tensor:
        return self.model.lm_head(self.model.base_model.norm(vectors))
