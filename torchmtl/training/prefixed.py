"""A logger that lets several optimisations share one log."""

from __future__ import annotations

from typing import Any

from lightning.pytorch.loggers import Logger


class PrefixedLogger(Logger):
    """Passes metrics on to `logger`, with `<prefix>/` before each tag."""

    def __init__(self, logger: Logger, prefix: str) -> None:
        super().__init__()
        self.logger, self.prefix = logger, prefix

    @property
    def name(self) -> str:
        return self.prefix

    @property
    def version(self) -> str:
        return ""

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        self.logger.log_metrics({f"{self.prefix}/{tag}": value for tag, value in metrics.items()}, step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """One part of a fit has no settings of its own."""
