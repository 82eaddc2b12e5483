"""The one Lightning driver: minimises any full-batch objective, one optimiser step an epoch."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from torch import Tensor, nn
from tqdm import tqdm

from torchmtl.training.guest import GuestTrainer, contained

OptimiserChoice: TypeAlias = str | Callable[[list[nn.Parameter]], torch.optim.Optimizer]

PROGRESS_DELAY = 3.0  # seconds before a fit shows its bar, on a terminal only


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
        self._last: tuple[Tensor, Tensor] | None = None  # parameters and loss of the gradients now held
        self._best: tuple[float, Tensor] | None = None

    def train_dataloader(self) -> list[int]:
        return [0]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.optimiser == "adam":
            return torch.optim.Adam(self._free(), lr=self.learning_rate)
        if isinstance(self.optimiser, str):
            return torch.optim.LBFGS(
                self._free(),
                max_iter=1,
                max_eval=25,  # the default leaves the line search no evaluations
                tolerance_grad=1e-14,
                tolerance_change=1e-18,
                line_search_fn="strong_wolfe",
            )
        return self.optimiser(self._free())

    def on_train_start(self) -> None:
        self._last, self._best, self.converged = None, None, False

    def training_step(self, batch: Any, batch_index: int) -> None:
        if self._best is None:
            self._best = self._evaluate().item(), self._point()
        optimiser: Any = self.optimizers()
        optimiser.step(closure=self._evaluate)
        finished = getattr(optimiser, "converged", False)
        with torch.no_grad():  # the last point needs no gradient
            loss = (self.objective() if finished else self._evaluate()).item()
        self.losses.append(loss)
        if loss <= self._best[0]:
            self._best = loss, self._point()
        self._record(loss)
        recent = self.losses[-self.patience - 1 :]
        settled = len(recent) > self.patience and max(recent) - min(recent) <= self.tolerance * self.patience
        self.converged = settled or finished
        if self.converged:
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        if self._best is None:
            return
        with torch.no_grad():
            values = self._best[1].split([parameter.numel() for parameter in self._free()])
            for parameter, value in zip(self._free(), values, strict=True):
                parameter.copy_(value.view_as(parameter))

    def _free(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.objective.parameters() if parameter.requires_grad]

    def _point(self) -> Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in self._free()])

    def _evaluate(self) -> Tensor:
        """The loss, with gradients left on the parameters. Optimisers ask again at an accepted point: that is free."""
        point = self._point()
        if self._last is None or not torch.equal(point, self._last[0]):
            self.objective.zero_grad()
            with torch.enable_grad():
                loss = self.objective()
                if math.isfinite(loss.item()):
                    self.manual_backward(loss)
                elif self._best is None:
                    raise ValueError("The objective is not finite at the start. Check the kernel and the data's scale.")
                else:  # line searches recover from a finite penalty, but not from NaN or infinity
                    loss = torch.full_like(loss, self._best[0] + abs(self._best[0]) + 1)
            self._last = point, loss.detach()
        return self._last[1]

    def _record(self, loss: float) -> None:
        extra: Any = getattr(self.objective, "metrics", dict)
        with torch.no_grad():
            values = {f"{self.name}/{key}": float(value) for key, value in {"objective": loss, **extra()}.items()}
        self.log_dict(values, logger=False, batch_size=1)  # for callbacks that monitor a value
        for logger in self.loggers:  # directly, since Trainers log only every 50th step by default
            logger.log_metrics(values, step=self.first_step + self.current_epoch)


class _Progress(Callback):
    def __init__(self, bar: tqdm) -> None:
        self.bar = bar

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.bar.update()


def as_logger(logger: Logger | str | os.PathLike[str] | None) -> Logger | None:
    """A Lightning logger as it is, or a TensorBoard logger that writes straight into the given folder."""
    if isinstance(logger, str | os.PathLike):
        return TensorBoardLogger(os.fspath(logger), name="", version="", default_hp_metric=False)
    if logger is not None and not isinstance(logger, Logger):
        raise TypeError(f"logger must be a folder or a Lightning logger, got {type(logger).__name__}.")
    return logger


def minimise(module: ObjectiveModule, *, max_steps: int, logger: Logger | None = None) -> list[float]:
    """Run `module` in a fresh Trainer that prints and writes nothing of its own. Returns the loss after each step."""
    device = next(module.parameters()).device
    with (
        contained(),
        torch.inference_mode(False),
        tqdm(desc=module.name, unit=" steps", delay=PROGRESS_DELAY, leave=False, disable=None) as bar,
    ):
        trainer = GuestTrainer(
            accelerator=device.type,
            devices=1 if device.index is None else [device.index],
            max_epochs=max_steps,
            logger=logger or False,
            callbacks=[_Progress(bar)],
        )
        try:
            trainer.fit(module)
        finally:
            module.to(device)  # Lightning's teardown moves it to the CPU
    return module.losses
