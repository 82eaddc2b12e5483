"""The model of what the large-data solver's global part leaves over."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Covariance
from torchmtl.multitask.model import Model
from torchmtl.multitask.sample import Block
from torchmtl.solvers.posterior import Problem

if TYPE_CHECKING:
    from torchmtl.multitask.tuning import Tuner


@dataclass(frozen=True)
class LocalRefiner:
    """Tunes a second model of the same kind as `model` on cells of its residuals, where it finds the fine structure."""

    tuner: Tuner
    model: Model

    @property
    def columns(self) -> int:
        """0 under a user's own kernel or relation, which says what functions are wanted."""
        return 0 if self.tuner.templates else self.tuner.smooth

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
        local = self.tuner.tune_blocks(blocks, self.model.noise.sqrt(), guide=self.model)
        return local.times(unit).state()

    def build(self, state: dict[str, Any]) -> tuple[Covariance, Tensor]:
        local = Model.from_state(state, self.tuner.templates)
        return local.covariance(), local.noise / self.model.noise
