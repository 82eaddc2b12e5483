"""The loggers that fits write to. Lightning is imported only for a Trainer, or if the logger is one of its own."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger


def as_logger(logger: Logger | str | os.PathLike[str] | None, *, for_trainer: bool = False) -> Logger | None:
    """A logger as it is, or one that writes TensorBoard's events straight into the given folder."""
    if logger is None:
        return None
    from torchmtl.training.events import EventLog

    found: Any = EventLog(Path(logger)) if isinstance(logger, str | os.PathLike) else logger
    if isinstance(found, EventLog) and not for_trainer:
        return found  # type: ignore[return-value]
    from lightning.pytorch.loggers import Logger, TensorBoardLogger

    if isinstance(found, EventLog):
        return TensorBoardLogger(found.folder, name="", version="", default_hp_metric=False)
    if not isinstance(found, Logger):
        raise TypeError(f"logger must be a folder or a Lightning logger, got {type(logger).__name__}.")
    return found


def source_logger(logger: Logger | None, position: int) -> Logger | None:
    """`logger`, with tags under `source_<position>/`."""
    if logger is None:
        return None
    from torchmtl.training.prefixed import PrefixedLogger

    return PrefixedLogger(logger, f"source_{position}")
