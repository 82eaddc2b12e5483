"""A `Descent` under a Lightning Trainer, one optimiser step an epoch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import Logger
from torch import nn

from torchmtl.progress import stage
from torchmtl.training.descent import Descent, free_parameters, lbfgs
from torchmtl.training.guest import GuestTrainer, contained

OptimiserChoice: TypeAlias = str | Callable[[list[nn.Parameter]], torch.optim.Optimizer]


class ObjectiveModule(LightningModule):
    """Minimises `objective()` over the objective's parameters, and stops the Trainer on convergence.

    It needs no data loader. The loss at each accepted point is logged as `<name>/objective`, with the entries of
    `objective.metrics()` beside it if the objective has that method. The best point is restored at the end.

    Args:
        objective: A module whose `forward()` returns a scalar.
        optimiser: "lbfgs", "adam", or a function from the parameters to an optimiser.
        tolerance: Stop once `patience` steps in a row each change the loss by no more than this.
        patience: See `tolerance`.
        learning_rate: Adam's.
        name: The prefix of the logged tags.
        first_step: The number under which the first step is logged.
    """

    def __init__(
        self,
        objective: nn.Module,
        *,
        optimiser: OptimiserChoice = "lbfgs",
        tolerance: float = 1e-9,
        patience: int = 2,
        learning_rate: float = 0.05,
        name: str = "tuning",
        first_step: int = 0,
    ) -> None:
        super().__init__()
        if isinstance(optimiser, str) and optimiser not in ("lbfgs", "adam"):
            raise ValueError(f"optimiser must be 'lbfgs' or 'adam', got {optimiser!r}.")
        self.objective, self.optimiser, self.learning_rate = objective, optimiser, learning_rate
        self.tolerance, self.patience, self.name, self.first_step = tolerance, patience, name, first_step
        self.automatic_optimization = False
        self.losses: list[float] = []
        self.converged = False

    def train_dataloader(self) -> list[int]:
        return [0]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        free = free_parameters(self.objective)
        if self.optimiser == "adam":
            return torch.optim.Adam(free, lr=self.learning_rate)
        return lbfgs(free) if isinstance(self.optimiser, str) else self.optimiser(free)

    def on_train_start(self) -> None:
        self._descent, self.converged = (
            Descent(self.objective, self.tolerance, self.patience, self.manual_backward),
            False,
        )

    def training_step(self, batch: Any, batch_index: int) -> None:
        self.losses.append(self._descent.step(self.optimizers()))
        self._record(self.losses[-1])
        self.converged = self._descent.converged
        if self.converged:
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        self._descent.restore_best()

    def _record(self, loss: float) -> None:
        extra: Any = getattr(self.objective, "metrics", dict)
        with torch.no_grad():
            values = {f"{self.name}/{key}": float(value) for key, value in {"objective": loss, **extra()}.items()}
        self.log_dict(values, logger=False, batch_size=1)  # for callbacks that monitor a value
        for logger in self.loggers:  # directly, since Trainers log only every 50th step by default
            logger.log_metrics(values, step=self.first_step + self.current_epoch)


def minimise(module: ObjectiveModule, *, max_steps: int, logger: Logger | None = None) -> list[float]:
    """Run `module` in a fresh Trainer that prints and writes nothing of its own. Returns the loss after each step."""
    device = next(module.parameters()).device
    with (
        contained(),
        torch.inference_mode(False),
        stage(module.name),
    ):
        trainer = GuestTrainer(
            accelerator=device.type,
            devices=1 if device.index is None else [device.index],
            max_epochs=max_steps,
            logger=logger or False,
        )
        try:
            trainer.fit(module)
        finally:
            module.to(device)  # Lightning's teardown moves it to the CPU
    return module.losses
