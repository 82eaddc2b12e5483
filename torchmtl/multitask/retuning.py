"""Tuning a fitted regressor's model again on some of its rows, to see what the first tuning flattered."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchmtl.multitask.evidence import DefaultEvidence, Evidence
from torchmtl.multitask.model import Tuned
from torchmtl.multitask.subsample import WHOLE
from torchmtl.multitask.tuning import Tuner

if TYPE_CHECKING:
    from torchmtl.multitask.regressor import MultiTaskRegressor

RETUNE_ROWS = 2 * WHOLE  # distinct rows; with more, tuning has too few parameters to flatter their residuals


def retune(model: MultiTaskRegressor, rows: Tensor, *, share: bool = True) -> Tuned:
    """Hyperparameters from the training rows at these positions alone. Gross errors stay down-weighted."""
    solution = model._fitted.solution
    trusted = replace(solution.sample, weight=solution.sample.weight * solution.trust)
    return _PlainTuner(model._fitted.scaler.smooth, model._templates(), share=share).tune(trusted[rows])


class _PlainTuner(Tuner):
    """Takes the steps in a plain loop, which is quicker and keeps Lightning out of predictions."""

    def _descend(self, evidence: Evidence, steps: int) -> None:
        free, start = [p for p in evidence.parameters() if p.requires_grad], evidence().item()
        best = start, [p.detach().clone() for p in free]

        @torch.enable_grad()
        def closure() -> Tensor:
            nonlocal best
            evidence.zero_grad()
            if not (loss := evidence()).isfinite():  # line searches recover from a finite penalty only
                return torch.full_like(loss, start + abs(start) + 1)
            if loss.item() < best[0]:
                best = loss.item(), [p.detach().clone() for p in free]
            loss.backward()
            return loss.detach()

        if not isinstance(evidence, DefaultEvidence):
            torch.optim.LBFGS(free, max_iter=steps, tolerance_change=1e-3, line_search_fn="strong_wolfe").step(closure)
            for parameter, value in zip(free, best[1], strict=True):  # a line search can end on NaN
                parameter.data = value
            return
        newton = evidence.newton(free)
        for _ in range(steps):
            newton.step(closure)
            if newton.converged:
                break
