"""The ways in which a target may vary, as a fixed list of kernels that each have about unit variance."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmtl.data.scaling import FeatureScaler
from torchmtl.kernels.blend import BlendKernel
from torchmtl.kernels.inputs import Inputs, SparseRows, as_inputs, dense_part
from torchmtl.transfer.domains import Sample, as_columns, stack
from torchmtl.transfer.similarity import unlabelled
from torchmtl.transfer.sources import Profile, View

SMOOTH_WIDTHS = (2.0, 1.0, 0.5, 0.25, 0.125)  # of RBF kernels, in units of the inputs' spread
ROUGH_WIDTHS = (1.0, 0.3)  # of Matérn-3/2 kernels
BORROWED_WIDTHS = (1.5, 0.5)  # of Matérn-3/2 kernels, with the features weighted as in the source

# Positions in the list. Those from SLOPE on multiply or transform the source's prediction f.
LEVEL, LINEAR, BORROWED_LINEAR = 0, 1, 2
PLAIN = range(3, 10)
BORROWED = range(10, 13)
SLOPE, MIXTURE, LINK = 13, 14, 15
VARYING = range(16, 18)
COUNT = 18

REFERENCE_WEIGHT = 5.0  # in target rows: how much the sources' inputs count in the scaling of features


@dataclass(frozen=True)
class Scaling:
    """Centres the features on the target, at a mean squared length of 1."""

    scaler: dict[str, Any]
    centre: Tensor
    gain: Tensor
    sparse_gain: float

    @classmethod
    def fit(cls, target: Sample, reference: Inputs) -> Scaling:
        """Spreads are the target's, shrunk towards those of `reference`, since a few rows tell little."""
        others = unlabelled(reference)
        weight = torch.cat([target.weight, others.weight * REFERENCE_WEIGHT / max(len(others), 1)])
        columns = as_columns(stack(target.x, reference))
        scaler = FeatureScaler.fit(columns, weight)
        ours, theirs = scaler(columns).dense[:, : scaler.smooth].split([len(target), len(others)])
        centre = target.mean(ours.T)
        within = weight @ torch.cat([ours - centre, theirs - theirs.mean(0)]).square() / weight.sum()
        # Only a shift between the two sides is taken out: a rare category stays as near as the scaler left it.
        total = weight @ torch.cat([ours, theirs]).square() / weight.sum()
        parts = max(total.sum().item() + isinstance(reference, SparseRows), 1)
        gain = (total / within.clamp_min(1e-6 * total) / parts).sqrt()
        return cls(scaler.state(), centre, gain, parts**-0.5)

    def __call__(self, x: Inputs) -> Inputs:
        dense, sparse = FeatureScaler(**self.scaler)(as_columns(x))
        dense = (dense[:, : len(self.centre)] - self.centre) * self.gain
        return as_inputs(dense, None if sparse is None else sparse * self.sparse_gain)


class Pairs(NamedTuple):
    """Inner products and squared distances between two sets of rows, or of each row with itself."""

    inner: Tensor
    squared: Tensor

    @classmethod
    def of(cls, a: Tensor, b: Tensor | None) -> Pairs:
        norms = a.square().sum(1)
        return (
            cls.from_products(norms, None, None) if b is None else cls.from_products(norms, b.square().sum(1), a @ b.T)
        )

    @classmethod
    def from_products(cls, left: Tensor, right: Tensor | None, inner: Tensor | None) -> Pairs:
        if right is None or inner is None:
            return cls(left, torch.zeros_like(left))
        return cls(inner, (left[:, None] + right - 2 * inner).clamp_min(0))


class Components:
    """The kernels between rows `a` and `b`, or between each row of `a` and itself, for any set of sources."""

    def __init__(self, profile: Profile, scaling: Scaling, centre: View, a: View, b: View | None) -> None:
        self.profile, self.a, self.b = profile, a, b
        self.centres = [part.mean(0) for part in centre.scaled]
        left, right = scaling(a.x), None if b is None else scaling(b.x)
        dense = Pairs.of(dense_part(left), None if right is None else dense_part(right))
        self.sparse = Pairs(*(torch.zeros_like(dense.inner),) * 2)
        if isinstance(left, SparseRows):
            other = (right.squared_norms(), left.inner(right)) if isinstance(right, SparseRows) else (None, None)
            self.sparse = Pairs.from_products(left.squared_norms(), *other)
        inner, squared = dense.inner + self.sparse.inner, dense.squared + self.sparse.squared
        self.sparse = Pairs(*(part / scaling.sparse_gain**2 for part in self.sparse))
        self.squared, self.linear = squared, inner
        self.plain = [_varied(_smooth, squared, w) for w in SMOOTH_WIDTHS] + [
            _varied(_rough, squared, w) for w in ROUGH_WIDTHS
        ]

    def __call__(self, sources: list[int]) -> Tensor:
        """Shape (COUNT, rows of a, rows of b), with f the mean of the standardised predictions of `sources`."""
        columns = [None if rows is None else standardised(rows, self.profile)[:, sources] for rows in (self.a, self.b)]

        def pairs(function: Any) -> Pairs:
            return Pairs.of(*(None if part is None else function(part) for part in columns))  # type: ignore[arg-type]

        slope = pairs(lambda f: f.mean(1, keepdim=True))
        mixture = pairs(lambda f: f - f.mean(1, keepdim=True)).inner / len(sources) ** 1
        varying = [slope.inner * (1 + self.linear), slope.inner * _smooth(self.squared / 1.0**2)]
        linear, borrowed = self._borrowed(sources)
        of_source = [slope.inner, mixture, _varied(_smooth, slope.squared, 1.5), *varying]
        return torch.stack([torch.ones_like(self.linear), self.linear, linear, *self.plain, *borrowed, *of_source])

    def _borrowed(self, sources: list[int]) -> tuple[Tensor, list[Tensor]]:
        """The kernels that weight the features as the sources' own tuned kernels do."""
        kernels = self.profile.kernels
        if not kernels:
            return self.linear, [self.plain[1], *self.plain[-2:]]
        parts = [self._of_kernel(kernels[at], at) for at in (sources if len(kernels) > 1 else [0])]
        linear, squared, own = (torch.stack(part).mean(0) for part in zip(*parts, strict=True))
        return linear, [own, *(_varied(_rough, squared, width) for width in BORROWED_WIDTHS)]

    def _of_kernel(self, kernel: BlendKernel, at: int) -> tuple[Tensor, Tensor, Tensor]:
        left, right = (None if rows is None else rows.scaled[at] - self.centres[at] for rows in (self.a, self.b))
        assert left is not None
        has_sparse = len(kernel.slopes) > left.shape[1]
        scales = kernel.scales[: len(kernel.scales) - has_sparse]

        def pairs(gains: Tensor) -> Pairs:
            return Pairs.of(left[:, : len(gains)] * gains, None if right is None else right[:, : len(gains)] * gains)

        inner, squared = pairs(kernel.slopes[: left.shape[1]].sqrt()).inner, pairs(scales).squared
        if has_sparse:
            inner = inner + kernel.slopes[-1] * self.sparse.inner
            squared = squared + kernel.scales[-1] ** 2 * self.sparse.squared
        spread = kernel.scales.square().sum().clamp_min(1e-6)

        def tuned(distances: Tensor) -> Tensor:
            return kernel.rough * _rough(distances / 3) + kernel.smooth * _smooth(distances * kernel.ratio)

        return inner / kernel.slopes.sum().clamp_min(1e-12), squared / spread, _varied(tuned, squared, 1.0, 2 * spread)


def standardised(rows: View, profile: Profile) -> Tensor:
    return (rows.predictions - profile.level) / profile.unit


def _smooth(squared: Tensor) -> Tensor:
    return (squared / -2).clamp_min(-60).exp()


def _rough(squared: Tensor) -> Tensor:
    r = (3 * squared).clamp(1e-30, 3600).sqrt()
    return (1 + r) * (-r).exp()


def _varied(kernel: Any, squared: Tensor, width: float, typical: Any = 2.0) -> Tensor:
    """The kernel, scaled so that its functions have unit variance among rows at the `typical` squared distance."""
    near, far = kernel(squared.new_tensor([0.0, 1.0]) * (typical / width**2))
    return kernel(squared / width**2) / (near - far).clamp_min(1e-2 * near)
