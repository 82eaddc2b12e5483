"""A GPyTorch kernel as a function of dense or sparse inputs."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass

import torch
from gpytorch import kernels
from linear_operator import to_dense
from torch import Tensor

from torchmtl.kernels.inputs import Inputs, SparseRows, dense_part

_ONE_AT_A_TIME = threading.RLock()  # GPyTorch edits a kernel, and its own settings, while it evaluates one


@dataclass(frozen=True)
class ModuleKernel:
    """Gives a GPyTorch kernel the interface of `covariance.BaseKernel`.

    Sparse inputs work with kernels that depend on inner products alone: linear, polynomial, RBF and Matérn with one
    length-scale, and their scalings, sums and products.
    """

    module: kernels.Kernel

    def gram(self, a: Inputs, b: Inputs) -> Tensor:
        if isinstance(a, SparseRows) and isinstance(b, SparseRows):
            inner = a.inner(b) + a.dense @ b.dense.mT
            return _from_products(self.module, inner, _norms(a)[..., None] + _norms(b)[..., None, :] - 2 * inner)
        width, wanted = dense_part(a).shape[-1], self.module.ard_num_dims
        if self.module.active_dims is None and wanted not in (None, width):
            raise ValueError(f"The kernel cannot take {width} features: it has ard_num_dims={wanted}. Make them agree.")
        with _ONE_AT_A_TIME:
            return to_dense(self.module(a, b)).to(dense_part(a).dtype)

    def diagonal(self, a: Inputs) -> Tensor:
        if isinstance(a, SparseRows):
            norms = _norms(a)
            return _from_products(self.module, norms, torch.zeros_like(norms))
        with _ONE_AT_A_TIME:
            return self.module(a.flatten(0, -2), diag=True).reshape(a.shape[:-1]).to(a.dtype)

    def features(self, a: Inputs) -> Tensor | None:
        return None if isinstance(a, SparseRows) else _features(self.module, a)


def _norms(a: SparseRows) -> Tensor:
    return a.squared_norms() + a.dense.square().sum(-1)


def _features(kernel: kernels.Kernel, x: Tensor) -> Tensor | None:
    return _selected_features(kernel, x if kernel.active_dims is None else x[..., kernel.active_dims])


def _selected_features(kernel: kernels.Kernel, x: Tensor) -> Tensor | None:
    match type(kernel):
        case kernels.LinearKernel:
            return x * kernel.variance.sqrt().to(x.dtype)
        case kernels.ScaleKernel:  # it takes over its base kernel's active_dims
            inner = _selected_features(kernel.base_kernel, x)
            return None if inner is None else inner * kernel.outputscale.sqrt()
        case kernels.AdditiveKernel:
            parts = [features for part in kernel.kernels if (features := _features(part, x)) is not None]
            return torch.cat(parts, -1) if len(parts) == len(kernel.kernels) else None
    return None


def _from_products(kernel: kernels.Kernel, inner: Tensor, squared: Tensor) -> Tensor:
    """The kernel's values from inner products and squared distances."""
    if kernel.active_dims is None and (kernel.ard_num_dims or 1) == 1:
        match type(kernel):
            case kernels.LinearKernel:
                return kernel.variance.squeeze() * inner
            case kernels.PolynomialKernel:
                return (inner + kernel.offset.squeeze()) ** kernel.power
            case kernels.RBFKernel:
                return torch.exp(squared.clamp_min(0) / (-2 * kernel.lengthscale.squeeze() ** 2))
            case kernels.MaternKernel:
                r = math.sqrt(2 * kernel.nu) * squared.clamp_min(0).sqrt() / kernel.lengthscale.squeeze()
                return (1 + (kernel.nu > 1) * r + (kernel.nu > 2) * r**2 / 3) * torch.exp(-r)
            case kernels.ScaleKernel:
                return kernel.outputscale * _from_products(kernel.base_kernel, inner, squared)
            case kernels.AdditiveKernel | kernels.ProductKernel:
                parts = torch.stack([_from_products(part, inner, squared) for part in kernel.kernels])
                return parts.sum(0) if isinstance(kernel, kernels.AdditiveKernel) else parts.prod(0)
    raise ValueError(
        f"This {type(kernel).__name__} cannot take sparse input. Use linear, polynomial, RBF or Matérn kernels "
        "with one length-scale and no active_dims, or pass a dense X."
    )
