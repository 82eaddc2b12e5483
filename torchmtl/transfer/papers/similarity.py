"""The kernels that a transfer method tries: the user's own as it is, or a named one at several length-scales."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from torchmtl.data.features.scaling import FeatureScaler
from torchmtl.data.schema import Columns
from torchmtl.estimator import frozen, snapshot
from torchmtl.kernels import blend
from torchmtl.kernels.inputs import Inputs, SparseRows, as_inputs, dense_part
from torchmtl.kernels.module import ModuleKernel
from torchmtl.kernels.named import base_kernel
from torchmtl.rows import Rows
from torchmtl.transfer.domains import thinned

KernelChoice: TypeAlias = str | Kernel

WIDTHS = (8.0, 4.0, 2.0, 1.0, 0.5, 0.25, 0.125, 0.0625)  # in units of the inputs' spread, smoothest first
LANDMARKS = 400  # rows that span a low-rank feature map


def check_kernel(kernel: KernelChoice) -> KernelChoice:
    if not isinstance(kernel, str | Kernel):
        raise TypeError(f"A kernel is a name such as 'rbf', or a GPyTorch kernel; got {type(kernel).__name__}.")
    if isinstance(kernel, str):
        base_kernel(kernel)
    return kernel


@lru_cache(maxsize=64)
def _named(name: str, lengthscale: float, device: torch.device) -> ModuleKernel:
    """Shared between fits, since building a GPyTorch kernel costs more than a small fit does."""
    return ModuleKernel(base_kernel(name, lengthscale).to(device).requires_grad_(False))


@dataclass(frozen=True)
class Similarity:
    """A `covariance.BaseKernel` on the user's inputs, defined by the estimator's setting and plain `state`."""

    choice: KernelChoice
    state: dict[str, Any]

    @cached_property
    def _kernel(self) -> ModuleKernel:
        with torch.inference_mode(False):
            if isinstance(self.choice, str):
                return _named(self.choice, self.state["lengthscale"], self.state["scaler"]["centre"].device)
            return ModuleKernel(frozen(self.choice, self.state["values"]).double())

    def scaled(self, x: Inputs) -> Inputs:
        """What the kernel sees: standardised inputs for a named one, and the user's own otherwise."""
        if not isinstance(self.choice, str):
            return x
        return as_inputs(*FeatureScaler(**self.state["scaler"])(Columns.of(x)))

    def gram(self, a: Inputs, b: Inputs) -> Tensor:
        return self._kernel.gram(self.scaled(a), self.scaled(b))

    def diagonal(self, a: Inputs) -> Tensor:
        return self._kernel.diagonal(self.scaled(a))

    def features(self, a: Inputs) -> Tensor | None:
        return self._kernel.features(self.scaled(a))

    def basis(self, x: Inputs) -> tuple[Inputs, Tensor]:
        """Landmarks Z and a matrix P with k(x, x) ≈ ΦΦᵀ for Φ = k(x, Z)·P. Exact up to `LANDMARKS` rows."""
        landmarks = x[thinned(len(x), LANDMARKS, dense_part(x).device)]
        values, vectors = torch.linalg.eigh(self.gram(landmarks, landmarks))
        keep = values >= 1e-13 * values[-1]
        return landmarks, vectors[:, keep] / values[keep].clamp_min(1e-100).sqrt()


def candidates(choice: KernelChoice, rows: Rows, widths: Sequence[float] = WIDTHS) -> list[Similarity]:
    """The kernels to try. A named one sees inputs standardised over `rows`, at each width times their spread."""
    if not isinstance(choice, str):
        return [Similarity(choice, {"values": snapshot(choice)})]
    scaler = FeatureScaler.fit(Columns.of(rows.x), rows.weight, keep_layout=True)
    spread = max(int(scaler.scale.isfinite().sum()) + isinstance(rows.x, SparseRows), 1) ** 0.5
    return [
        Similarity(choice, {"scaler": scaler.state(), "width": width, "lengthscale": width * spread})
        for width in ((1.0,) if choice == "linear" else widths)
    ]


def squared_distances(a: Inputs, b: Inputs) -> Tensor:
    """‖a_i - b_j‖², shape (len(a), len(b)). A column does not depend on the other rows of `b`."""
    centre = dense_part(a).mean(0)
    squared = blend.squared_distances(dense_part(a) - centre, dense_part(b) - centre)
    if isinstance(a, SparseRows) and isinstance(b, SparseRows):
        squared = squared + a.squared_norms()[:, None] + b.squared_norms() - 2 * a.inner(b)
    return squared.clamp_min(0)
