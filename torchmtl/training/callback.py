"""A report in a Trainer's loggers, as training goes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from torchmtl.report import Report
from torchmtl.training.tensorboard import log_report, scalars


class RiskLogger(Callback):
    """Logs a report to a Trainer's loggers: its scalars as training goes, and all of it at the end.

    Args:
        report: Makes the report from the LightningModule as it now is, in evaluation mode. Measure it on validation
            rows, since rows that trained a network or a kernel flatter it, even when they are left out of the solve:
            `lambda m: m.head.fit(m.net(X), y, task).evaluate(m.net(X_val), y_val, task_val)`.
        every_n_epochs: How often to do so. The step logged is the number of epochs done.
        settings: Hyperparameters to log beside the module's own `hparams`.
    """

    def __init__(
        self,
        report: Callable[[Any], Report],
        *,
        every_n_epochs: int = 1,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        if not callable(report) or hasattr(report, "report"):
            raise TypeError("RiskLogger takes a function that makes a report, such as lambda module: model.report().")
        if not isinstance(every_n_epochs, int) or every_n_epochs < 1:
            raise ValueError(f"every_n_epochs must be a positive integer, got {every_n_epochs!r}.")
        self.report, self.every_n_epochs, self.settings = report, every_n_epochs, settings or {}

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.loggers and trainer.current_epoch % self.every_n_epochs == 0:
            overall, by_task = scalars(self._report_on(module))
            for logger in trainer.loggers:
                logger.log_metrics(overall | by_task, trainer.current_epoch)

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.loggers:
            report = self._report_on(module)
            for logger in trainer.loggers if trainer.is_global_zero else ():
                log_report(report, logger, settings={**module.hparams, **self.settings}, step=trainer.current_epoch)
                logger.save()

    def _report_on(self, module: LightningModule) -> Report:
        """Without dropout, and without validation rows reaching the statistics of a batch norm."""
        modes = {part: part.training for part in module.modules()}
        try:
            return self.report(module.eval())
        finally:
            for part, mode in modes.items():
                part.training = mode
