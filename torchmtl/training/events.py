"""A folder of TensorBoard events, written without Lightning, whose import takes longer than most fits."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams


class EventLog:
    """The part of Lightning's `TensorBoardLogger` that fits and reports use. Nothing is written until it is used."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._writer: SummaryWriter | None = None

    @property
    def experiment(self) -> Any:
        if self._writer is None:
            self._writer = SummaryWriter(self.folder)
        return self._writer

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        for tag, value in metrics.items():
            self.experiment.add_scalar(tag, value, step)

    def log_hyperparams(self, params: Mapping[str, Any], metrics: Mapping[str, float], step: int | None) -> None:
        self.log_metrics(metrics, step)
        for summary in hparams(_flat(params), dict(metrics)):
            self.experiment.file_writer.add_summary(summary, step)

    def finalize(self, status: str) -> None:
        """Close the file. Any later event starts another."""
        if self._writer is not None:
            writer, self._writer = self._writer, None
            writer.close()


def _flat(params: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in params.items():
        flat |= _flat(value, f"{prefix}{name}/") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return flat
