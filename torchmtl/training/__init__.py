"""Optimisers, and all that needs Lightning or TensorBoard. Estimators import those only when they must."""

from importlib import import_module
from typing import Any

_EXPORTS = {
    "CDMModule": "cdm",
    "ObjectiveModule": "driver",
    "RiskLogger": "callback",
    "log_report": "tensorboard",
    "minimise": "driver",
}

__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'torchmtl.training' has no attribute {name!r}")
    return getattr(import_module(f"torchmtl.training.{_EXPORTS[name]}"), name)
