"""A solver's `Covariance` as GPyTorch modules."""

from __future__ import annotations

import copy

from gpytorch import kernels
from torch import Tensor, nn

from torchmtl.kernels.blend import BlendKernel
from torchmtl.kernels.columns import ColumnKernel, Persistence, Season, Trend
from torchmtl.kernels.covariance import BaseKernel, Covariance
from torchmtl.kernels.module import ModuleKernel
from torchmtl.kernels.multitask import MultiTaskKernel
from torchmtl.kernels.relations import FixedRelation
from torchmtl.kernels.trend import TrendKernel


def as_module(covariance: Covariance, tasks: Tensor, unit: Tensor) -> kernels.Kernel:
    """A sum of `MultiTaskKernel`s on dense inputs for those tasks, each with its labels times its `unit`."""
    terms = []
    for kernel, matrix in covariance.terms:
        relation = FixedRelation(matrix.cross(tasks, tasks) * unit * unit[:, None])
        terms.append(MultiTaskKernel(_base(kernel, unit), relation))
    return kernels.AdditiveKernel(*terms)


def _base(kernel: BaseKernel, like: Tensor) -> kernels.Kernel:
    if isinstance(kernel, ModuleKernel):
        return copy.deepcopy(kernel.module).requires_grad_(True).train()
    if not isinstance(kernel, BlendKernel):
        return _with(kernels.ConstantKernel(), constant=like.new_ones(()))
    if not len(kernel.scales):  # no feature varies
        return _with(kernels.ConstantKernel(), constant=(kernel.rough + kernel.smooth)[0])
    columns = {"ard_num_dims": len(kernel.scales), "active_dims": tuple(range(len(kernel.scales)))}
    rough = _with(kernels.MaternKernel(1.5, **columns), lengthscale=3**0.5 / kernel.scales)
    smooth = _with(kernels.RBFKernel(**columns), lengthscale=kernel.ratio.rsqrt() / kernel.scales)
    return kernels.AdditiveKernel(
        _with(kernels.ScaleKernel(rough), outputscale=kernel.rough[0]),
        _with(kernels.ScaleKernel(smooth), outputscale=kernel.smooth[0]),
        _with(kernels.LinearKernel(ard_num_dims=len(kernel.slopes)), variance=kernel.slopes),
        *(module for extra in kernel.extras for module in _extra(extra)),
    )


def _extra(extra: ColumnKernel) -> list[kernels.Kernel]:
    """New rows belong to no known group, so the groups' term is left out."""
    if isinstance(extra, Trend):
        values = {"log_walk": extra.walk.log(), "log_drift": extra.drift.log(), "pivot": extra.pivot.clone()}
        return [_with(TrendKernel((extra.column,)), **{name: nn.Parameter(value) for name, value in values.items()})]
    if isinstance(extra, Persistence):
        decay = _with(kernels.MaternKernel(0.5, active_dims=(extra.column,)), lengthscale=1 / extra.rate)
        return [_with(kernels.ScaleKernel(decay), outputscale=extra.persistence[0])]
    if not isinstance(extra, Season):
        return []
    width = (2 * extra.detail).rsqrt()
    cycles = [_with(kernels.RBFKernel(active_dims=(sine, sine + 1)), lengthscale=width) for sine in extra.columns]
    return [_with(kernels.ScaleKernel(cycle), outputscale=extra.season[0]) for cycle in cycles]


def _with(kernel: kernels.Kernel, **values: Tensor) -> kernels.Kernel:
    """Cast first: a float32 parameter would round the value."""
    for name, value in values.items():
        setattr(kernel.to(value), name, value)
    return kernel
