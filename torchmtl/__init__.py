"""Regression across related tasks: multi-task kernel ridge regression, transfer and risk analysis.

Public names are imported on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_EXPORTS = {
    "CentralOffset": "kernels.relations",
    "FixedRelation": "kernels.relations",
    "Graph": "kernels.relations",
    "Independent": "kernels.relations",
    "LearnedRelation": "kernels.relations",
    "Pairwise": "kernels.relations",
    "Relation": "kernels.relations",
    "Temporal": "kernels.relations",
    "MultiTaskKernel": "kernels.multitask",
    "base_kernel": "kernels.named",
    "MultiTaskKRR": "multitask.krr",
    "MultiTaskRegressor": "multitask.regressor",
    "CDMTransfer": "transfer.cdm",
    "MultiSourceTransfer": "transfer.multisource",
    "OffsetTransfer": "transfer.offset",
    "SeriesTransfer": "transfer.series",
    "TransferRegressor": "transfer.regressor",
    "NotFittedError": "estimator",
    "load": "persistence",
    "save": "persistence",
}

__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'torchmtl' has no attribute {name!r}")
    return getattr(import_module(f"torchmtl.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
