"""The model of what the large-data solver's global part leaves over."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchmtl.kernels.covariance import Covariance
from torchmtl.multitask.model import Model
from torchmtl.multitask.sample import Block
from torchmtl.solvers.posterior import Problem


@dataclass(frozen=True)
class LocalRefiner:
    """Tunes a second model of the same kind as `model` on cells of its residuals, where it finds the fine structure."""

    tune_blocks: Callable[..., Model]
    templates: dict[str, nn.Module]
    smooth: int
    model: Model

    @property
    def columns(self) -> int:
        """0 under a user's own kernel or relation, which says what functions are wanted."""
        return 0 if self.templates else self.smooth

    def tune(self, cells: list[Problem]) -> dict[str, Any]:
        unit = torch.cat([cell.y for cell in cells]).square().mean().sqrt().clamp_min(1e-8)
        blocks = [
            Block(
                cell.points,
                cell.y / unit,
                self.model.noise[cell.points.task] / cell.noise,
                *[torch.zeros_like(cell.y)] * 2,
            )
            for cell in cells
        ]
        local = self.tune_blocks(blocks, self.model.noise.sqrt(), guide=self.model)
        return local.times(unit).state()

    def build(self, state: dict[str, Any]) -> tuple[Covariance, Tensor]:
        local = Model.from_state(state, self.templates)
        return local.covariance(), local.noise / self.model.noise
