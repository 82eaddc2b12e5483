"""Regression across related tasks: multi-task kernel ridge regression, transfer and risk analysis.

Public names are imported on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchmtl.estimator import NotFittedError as NotFittedError
    from torchmtl.kernels.multitask import MultiTaskKernel as MultiTaskKernel
    from torchmtl.kernels.named import base_kernel as base_kernel
    from torchmtl.kernels.relations import CentralOffset as CentralOffset
    from torchmtl.kernels.relations import FixedRelation as FixedRelation
    from torchmtl.kernels.relations import Graph as Graph
    from torchmtl.kernels.relations import Independent as Independent
    from torchmtl.kernels.relations import LearnedRelation as LearnedRelation
    from torchmtl.kernels.relations import Pairwise as Pairwise
    from torchmtl.kernels.relations import Relation as Relation
    from torchmtl.kernels.relations import Temporal as Temporal
    from torchmtl.multitask.krr import MultiTaskKRR as MultiTaskKRR
    from torchmtl.multitask.regressor import MultiTaskRegressor as MultiTaskRegressor
    from torchmtl.persistence import load as load
    from torchmtl.persistence import save as save
    from torchmtl.transfer.papers.cdm import CDMTransfer as CDMTransfer
    from torchmtl.transfer.papers.multisource import MultiSourceTransfer as MultiSourceTransfer
    from torchmtl.transfer.papers.offset import OffsetTransfer as OffsetTransfer
    from torchmtl.transfer.papers.series import SeriesTransfer as SeriesTransfer
    from torchmtl.transfer.regressor import TransferRegressor as TransferRegressor

__version__ = "0.6.0"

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
    "CDMTransfer": "transfer.papers.cdm",
    "MultiSourceTransfer": "transfer.papers.multisource",
    "OffsetTransfer": "transfer.papers.offset",
    "SeriesTransfer": "transfer.papers.series",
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
