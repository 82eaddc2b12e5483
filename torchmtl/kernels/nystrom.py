"""Nyström's low-rank stand-in for a base kernel."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from torchmtl.kernels.covariance import BaseKernel
from torchmtl.kernels.inputs import Inputs


@dataclass(frozen=True)
class NystromKernel:
    """k(x, Z) P Pᵀ k(Z, x') for landmarks Z, where P = `mixing` is upper triangular and P Pᵀ ≈ k(Z, Z)⁻¹.

    `delicate` says that P is so ill-conditioned that it must be applied before sums of products are formed.
    """

    kernel: BaseKernel
    landmarks: Inputs
    mixing: Tensor
    delicate: bool = False

    def basis(self, a: Inputs) -> Tensor:
        return self.kernel.gram(self.landmarks, a).T

    def features(self, a: Inputs) -> Tensor:
        return self.basis(a) @ self.mixing

    def gram(self, a: Inputs, b: Inputs) -> Tensor:
        return self.features(a) @ self.features(b).T

    def diagonal(self, a: Inputs) -> Tensor:
        return self.features(a).square().sum(1)

    def first(self, rank: int) -> NystromKernel:
        """The same on the first `rank` landmarks."""
        return replace(self, landmarks=self.landmarks[:rank], mixing=self.mixing[:rank, :rank].clone())
