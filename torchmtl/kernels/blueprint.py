"""The constructor arguments of the stock kernels and relations, so that a saved model can rebuild them."""

from __future__ import annotations

from typing import Any

from gpytorch import constraints, kernels
from torch import nn

from torchmtl.kernels import relations
from torchmtl.kernels.multitask import MultiTaskKernel
from torchmtl.kernels.trend import TrendKernel

_STATIONARY = ("ard_num_dims", "active_dims")
_ARGUMENTS: dict[type[nn.Module], tuple[str, ...]] = {
    relations.Independent: ("num_tasks",),
    relations.CentralOffset: ("num_tasks",),
    relations.Pairwise: ("num_tasks",),
    relations.Temporal: ("num_tasks",),
    relations.Graph: ("adjacency",),
    relations.FixedRelation: ("task_matrix",),
    relations.LearnedRelation: ("num_tasks", "rank"),
    MultiTaskKernel: ("base_kernel", "relation"),
    TrendKernel: ("active_dims",),
    kernels.ConstantKernel: ("active_dims",),
    kernels.RBFKernel: _STATIONARY,
    kernels.RQKernel: _STATIONARY,
    kernels.LinearKernel: _STATIONARY,
    kernels.PeriodicKernel: _STATIONARY,
    kernels.MaternKernel: ("nu", *_STATIONARY),
    kernels.PolynomialKernel: ("power", "active_dims"),
    kernels.ScaleKernel: ("base_kernel", "active_dims"),
    kernels.AdditiveKernel: ("kernels",),
    kernels.ProductKernel: ("kernels",),
}
STOCK = {kind.__name__: kind for kind in _ARGUMENTS}


def arguments(module: Any) -> dict[str, Any] | None:
    """What `build` needs to make a module that accepts this one's `state_dict`; None if it is not a stock one."""
    if type(module) not in _ARGUMENTS:
        return None
    for child in module.children():  # a prior or a constraint other than the default is not in the arguments
        if isinstance(child, constraints.Interval) and (
            type(child) is not constraints.Positive or child._transform is not constraints.Positive()._transform
        ):
            return None
    if isinstance(module, kernels.Kernel) and module._priors:
        return None
    values = {name: getattr(module, name) for name in _ARGUMENTS[type(module)]}
    if values.get("active_dims") is not None:
        values["active_dims"] = values["active_dims"].tolist()
    if "kernels" in values:
        values["kernels"] = list(values["kernels"])
    return {name: value for name, value in values.items() if value is not None}


def build(name: str, values: dict[str, Any]) -> nn.Module:
    return STOCK[name](*values["kernels"]) if "kernels" in values else STOCK[name](**values)
