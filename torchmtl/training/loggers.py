"""The loggers that fits write to. Lightning is imported only if there is one."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger


def as_logger(logger: Logger | str | os.PathLike[str] | None) -> Logger | None:
    """A Lightning logger as it is, or a TensorBoard logger that writes straight into the given folder."""
    if logger is None:
        return None
    from lightning.pytorch.loggers import Logger, TensorBoardLogger

    if isinstance(logger, str | os.PathLike):
        return TensorBoardLogger(os.fspath(logger), name="", version="", default_hp_metric=False)
    if not isinstance(logger, Logger):
        raise TypeError(f"logger must be a folder or a Lightning logger, got {type(logger).__name__}.")
    return logger


def source_logger(logger: Logger | None, position: int) -> Logger | None:
    """`logger`, with tags under `source_<position>/`."""
    if logger is None:
        return None
    from torchmtl.training.prefixed import PrefixedLogger

    return PrefixedLogger(logger, f"source_{position}")
