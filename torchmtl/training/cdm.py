"""The LightningModule of conditional distribution matching."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from torchmtl.training.driver import ObjectiveModule, OptimiserChoice


class CDMModule(ObjectiveModule):
    """Optimises the scale and shift of a `CDMTransfer`, one step an epoch, and stops the Trainer on convergence.

    Get one from `CDMTransfer.module(...)`, fit it in any Trainer, and hand it to `CDMTransfer.finish`. It logs
    `cdm/objective`, `cdm/discrepancy`, `cdm/penalty`, `cdm/target_risk` and `cdm/unmoved_risk`. A checkpoint holds
    the transform and the optimiser, not the rows: resume it on a module made from the same rows.

    Args:
        objective: The matching objective.
        optimiser: As for `ObjectiveModule`.
        context: What the estimator needs to finish the fit.
    """

    def __init__(self, objective: nn.Module, *, optimiser: OptimiserChoice = "lbfgs", context: Any = None) -> None:
        with torch.no_grad():
            start = objective().item()
        patience = 10 if optimiser == "adam" else 2  # Adam's loss also stands still where it turns round
        super().__init__(objective, optimiser=optimiser, tolerance=1e-14 * start, patience=patience, name="cdm")
        self.context = context
