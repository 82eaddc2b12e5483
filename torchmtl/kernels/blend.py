"""The default base kernel: rough, smooth and linear parts on shared distances."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchmtl.kernels.columns import FAR, ColumnKernel
from torchmtl.kernels.inputs import Inputs, SparseRows, dense_part

_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class BlendKernel:
    """rough·(1 + r)e^(-r) + smooth·e^(-ratio·r²/2) + Σ_j slopes_j·x_j x'_j, with r² = Σ_j scales_j²(x_j - x'_j)².

    The parts are Matérn-3/2, RBF and linear. `scales` and `slopes` cover the leading dense columns. For sparse rows,
    each has one more entry, which serves the whole sparse block. The `extras` are added to the sum.
    """

    scales: Tensor
    slopes: Tensor
    rough: Tensor
    smooth: Tensor
    ratio: Tensor
    extras: tuple[ColumnKernel, ...] = ()

    def stretch(self, x: Inputs) -> Tensor:
        """The dense columns in units of their length-scales."""
        count = len(self.scales) - isinstance(x, SparseRows)
        return dense_part(x)[..., :count] * self.scales[:count]

    def tilt(self, x: Inputs) -> Tensor:
        """The features of the linear part on the dense columns."""
        count = len(self.slopes) - isinstance(x, SparseRows)
        return dense_part(x)[..., :count] * self.slopes[:count].sqrt()

    def profiles(self, squared: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """rough·e^(-r) and the two stationary parts, with no graph. Clamps `squared` in place."""
        r = squared.clamp_(1e-30, FAR**2).rsqrt().mul_(squared)  # rsqrt and exp2 are quicker than sqrt and exp
        decay = torch.sub(self.rough.log2(), r, alpha=_LOG2_E).exp2_()
        smooth = (squared * (self.ratio * (-_LOG2_E / 2))).clamp_(min=-FAR * _LOG2_E).exp2_().mul_(self.smooth)
        return decay, r.add_(1).mul_(decay), smooth

    def gram(self, a: Inputs, b: Inputs) -> Tensor:
        squared, inner = squared_distances(self.stretch(a), self.stretch(b)), None
        if isinstance(a, SparseRows) and isinstance(b, SparseRows):
            inner = a.inner(b)
            apart = (a.squared_norms()[..., None] + b.squared_norms()[..., None, :]).sub_(inner, alpha=2)
            squared = squared.addcmul(apart, self.scales[-1] ** 2)
        if squared.requires_grad or self.rough.requires_grad:
            r = squared.clamp(1e-30, FAR**2).sqrt()
            values = self.rough * (1 + r) * (-r).exp() + self.smooth * (squared * self.ratio / -2).clamp_min(-FAR).exp()
            values = values + self.tilt(a) @ self.tilt(b).mT
        else:
            _, rough, smooth = self.profiles(squared)
            values = rough.add_(smooth)
            (values.addmm_ if values.ndim == 2 else values.baddbmm_)(self.tilt(a), self.tilt(b).mT)
        for extra in self.extras:
            values += extra(dense_part(a).unsqueeze(-2), dense_part(b).unsqueeze(-3))
        return values if inner is None else values.addcmul(inner, self.slopes[-1])

    def diagonal(self, a: Inputs) -> Tensor:
        values = self.rough + self.smooth + self.tilt(a).square().sum(-1)
        values = sum((extra(dense_part(a), dense_part(a)) for extra in self.extras), values)
        return values + self.slopes[-1] * a.squared_norms() if isinstance(a, SparseRows) else values

    def features(self, a: Inputs) -> None:
        return None


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """‖a_i - b_j‖² by one matrix product, for inputs near the origin. Rounding can leave it just below zero."""
    left = torch.cat([-2 * a, a.square().sum(-1, keepdim=True), a.new_ones(*a.shape[:-1], 1)], -1)
    right = torch.cat([b, b.new_ones(*b.shape[:-1], 1), b.square().sum(-1, keepdim=True)], -1)
    return left @ right.mT


@dataclass(frozen=True)
class SparseLinearKernel:
    """slope·Σ_j x_j x'_j over some `columns` of the sparse block."""

    slope: Tensor
    columns: Tensor

    def gram(self, a: Inputs, b: Inputs) -> Tensor:
        return self.features(a) @ self.features(b).T

    def diagonal(self, a: Inputs) -> Tensor:
        return self.features(a).square().sum(1)

    def features(self, a: Inputs) -> Tensor:
        assert isinstance(a, SparseRows)
        return torch.from_numpy(a.sparse[:, self.columns.cpu().numpy()].toarray()).to(a.dense) * self.slope.sqrt()


class ConstantKernel:
    """k = 1: with a diagonal task matrix, a level for each task."""

    def gram(self, a: Inputs, b: Inputs) -> Tensor:
        return dense_part(a).new_ones(*dense_part(a).shape[:-1], dense_part(b).shape[-2])

    def diagonal(self, a: Inputs) -> Tensor:
        return dense_part(a).new_ones(dense_part(a).shape[:-1])

    def features(self, a: Inputs) -> Tensor:
        return self.diagonal(a).unsqueeze(-1)
