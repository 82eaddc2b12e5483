"""The ways in which a target may vary, as a fixed list of kernels that each have about unit variance."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmtl.data.features.scaling import FeatureScaler
from torchmtl.data.schema import Columns
from torchmtl.kernels.inputs import Inputs, SparseRows, as_inputs, dense_part, stack
from torchmtl.rows import Rows
from torchmtl.transfer.domains import unlabelled
from torchmtl.transfer.view import Profile, View

SMOOTH_WIDTHS = (2.0, 1.0, 0.5, 0.25, 0.125)  # of RBF kernels, in units of the inputs' spread
ROUGH_WIDTHS = (1.0, 0.3)  # of Matérn-3/2 kernels
BORROWED_WIDTHS = (1.5, 0.5)  # of Matérn-3/2 kernels, with the features weighted as in the source
MOST_ADDITIVE = 32  # features; with more, a sum of one curve for each is not tried
REFERENCE_WEIGHT = 5.0  # in target rows: how much the sources' inputs count in the scaling of features

# Positions in the list. Those from SLOPE on are built from the source's prediction f.
LEVEL, LINEAR, BORROWED_LINEAR = 0, 1, 2
PLAIN = range(3, 11)  # smooth, rough and additive functions
BORROWED = range(11, 14)  # the source's own kernel, and rough ones
DOUBT = 14  # the error of f, which is large where the source had no rows
SLOPE = 15  # a multiple of f
MIXTURE = 16  # a combination of several sources
LINK = 17  # a smooth function of f
VARYING = range(18, 20)  # f times a linear or a smooth function
COUNT = 20


@dataclass(frozen=True)
class Scaling:
    """Centres the features on the target, at a mean squared length of 1."""

    scaler: dict[str, Any]
    centre: Tensor
    gain: Tensor
    sparse_gain: float

    @classmethod
    def fit(cls, target: Rows, reference: Inputs) -> Scaling:
        """Spreads are the target's, shrunk towards those of `reference`, since a few rows tell little."""
        others = unlabelled(reference)
        weight = torch.cat([target.weight, others.weight * REFERENCE_WEIGHT / max(len(others), 1)])
        columns = Columns.of(stack(target.x, reference))
        scaler = FeatureScaler.fit(columns, weight)
        ours, theirs = scaler(columns).dense[:, : scaler.smooth].split([len(target), len(others)])
        centre = target.mean(ours.T)
        within = weight @ torch.cat([ours - centre, theirs - theirs.mean(0)]).square() / weight.sum()
        # Only a shift between the two sides is taken out: a rare category stays as near as the scaler left it.
        total = weight @ torch.cat([ours, theirs]).square() / weight.sum()
        parts = max(total.sum().item() + isinstance(reference, SparseRows), 1)
        gain = (total / within.clamp_min(1e-4 * total) / parts).sqrt()
        return cls(scaler.state(), centre, gain, parts**-0.5)

    def __call__(self, x: Inputs) -> Inputs:
        dense, sparse = FeatureScaler(**self.scaler)(Columns.of(x))
        dense = (dense[:, : len(self.centre)] - self.centre) * self.gain
        return as_inputs(dense, None if sparse is None else sparse * self.sparse_gain)


class Pairs(NamedTuple):
    """Inner products and squared distances."""

    inner: Tensor
    squared: Tensor

    @classmethod
    def of(cls, inner: Tensor, left: Tensor, right: Tensor) -> Pairs:
        """From the inner products and each side's squared lengths."""
        return cls(inner, (left[:, None] + right - 2 * inner).clamp_min(0))

    def plus(self, other: Pairs, inner: Tensor | float = 1.0, squared: Tensor | float = 1.0) -> Pairs:
        return Pairs(self.inner + inner * other.inner, self.squared + squared * other.squared)


class Components:
    """The kernels between rows `a` and `b` or, without `b`, between each row of `a` and itself.

    Args:
        labelled: The target's rows, on which the linear kernels are centred.
    """

    def __init__(self, profile: Profile, scaling: Scaling, labelled: View, a: View, b: View | None) -> None:
        self.profile, self.labelled, self.sides = profile, labelled, [a] if b is None else [a, b]
        scaled = [scaling(side.x) for side in self.sides]
        dense = [dense_part(x) for x in scaled]
        self.inputs = _pairs(dense)
        self.sparse = Pairs(*[torch.zeros_like(self.inputs.inner)] * 2)
        if isinstance(left := scaled[0], SparseRows) and isinstance(right := scaled[-1], SparseRows):
            norms = left.squared_norms()
            block = Pairs(norms, 0 * norms) if b is None else Pairs.of(left.inner(right), norms, right.squared_norms())
            self.inputs, self.sparse = self.inputs.plus(block), self.sparse.plus(block, *[scaling.sparse_gain**-2] * 2)
        self.plain = [_varied(_smooth, self.inputs.squared, width) for width in SMOOTH_WIDTHS]
        self.plain += [_varied(_rough, self.inputs.squared, width) for width in ROUGH_WIDTHS]
        if 1 < (features := dense[0].shape[1]) <= MOST_ADDITIVE:
            apart = 0 * dense[0] if b is None else dense[0][:, None] - dense[1]
            self.plain.append(_varied(_smooth, features * apart.square(), 1.0).mean(-1))
        else:
            self.plain.append(_varied(_smooth, self.inputs.squared, 0.35))

    def __call__(self, sources: list[int]) -> Tensor:
        """Shape (COUNT, rows of a, rows of b), with f the mean of the standardised predictions of `sources`."""
        columns = [self.profile.standardised(side)[:, sources] for side in self.sides]
        slope = _pairs([f.mean(1, keepdim=True) for f in columns])
        mixture = _pairs([f - f.mean(1, keepdim=True) for f in columns]).inner / len(sources)
        varying = [slope.inner * (1 + self.inputs.inner), slope.inner * _smooth(self.inputs.squared)]
        linear, borrowed, doubt = self._borrowed(sources)
        of_source = [doubt, slope.inner, mixture, _varied(_smooth, slope.squared, 1.5), *varying]
        return torch.stack([torch.ones_like(linear), self.inputs.inner, linear, *self.plain, *borrowed, *of_source])

    def _borrowed(self, sources: list[int]) -> tuple[Tensor, list[Tensor], Tensor]:
        """The kernels that weight the features as the sources' own tuned kernels do."""
        models = len(self.profile.kernels)
        if not models:
            return self.inputs.inner, [self.plain[2], *self.plain[5:7]], torch.zeros_like(self.inputs.inner)
        parts = [self._of_model(at) for at in (sources if models > 1 else [0])]
        linear, squared, own, doubt = (torch.stack(part).mean(0) for part in zip(*parts, strict=True))
        return linear, [own, *(_varied(_rough, squared, width) for width in BORROWED_WIDTHS)], doubt

    def _of_model(self, at: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        kernel, centre = self.profile.kernels[at], self.labelled.scaled[at].mean(0)
        sides = [side.scaled[at] - centre for side in self.sides]
        has_sparse = len(kernel.slopes) > len(centre)
        scales, slopes = kernel.scales[: len(kernel.scales) - has_sparse], kernel.slopes[: len(centre)]
        inner = _pairs([x * slopes.sqrt() for x in sides]).inner
        pairs = Pairs(inner, _pairs([x[:, : len(scales)] * scales for x in sides]).squared)
        if has_sparse:
            pairs = pairs.plus(self.sparse, kernel.slopes[-1], kernel.scales[-1] ** 2)
        spread = kernel.scales.square().sum().clamp_min(1e-6)

        def tuned(squared: Tensor) -> Tensor:
            blend = kernel.rough * _rough(squared / 3) + kernel.smooth * _smooth(squared * kernel.ratio)
            return blend / (kernel.rough + kernel.smooth)

        doubt = _pairs([side.doubt[:, at, None] for side in self.sides]).inner * tuned(pairs.squared)
        own = _varied(tuned, pairs.squared, 1.0, 2 * spread)
        return pairs.inner / kernel.slopes.sum().clamp_min(1e-12), pairs.squared / spread, own, doubt


def _pairs(sides: list[Tensor]) -> Pairs:
    norms = [side.square().sum(1) for side in sides]
    return Pairs(norms[0], 0 * norms[0]) if len(sides) == 1 else Pairs.of(sides[0] @ sides[1].T, *norms)


def _smooth(squared: Tensor) -> Tensor:
    return (squared / -2).clamp_min(-60).exp()


def _rough(squared: Tensor) -> Tensor:
    r = (3 * squared).clamp(1e-30, 3600).sqrt()
    return (1 + r) * (-r).exp()


def _varied(kernel: Callable[[Tensor], Tensor], squared: Tensor, width: float, typical: Tensor | float = 2.0) -> Tensor:
    """A kernel with k(x, x) = 1, scaled to functions of unit variance among rows at the `typical` squared distance."""
    return kernel(squared / width**2) / (1 - kernel(squared.new_ones(()) * typical / width**2)).clamp_min(1e-2)
