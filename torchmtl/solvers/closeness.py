"""Blending of cells for rows that come in episodes, such as the hours of one day.

What a cell learns from such rows is mostly each episode's own error. That helps a query inside a known episode, and is
noise to any other. The first kind is told by a row that lies much nearer to it than the cell's others do.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchmtl.kernels.blend import squared_distances

_PREFERENCE = 3  # the power of a cell's `gap` by which its weight is divided
_STEEPNESS = 3.5  # of the fading, in log closeness
_SPENT = 1.5  # of what the preference for near cells gains on held-out rows, that the fading may lose
_MOST_COST = 0.02  # and the most that both together may add to their squared error
_FAR = 1e30


class Answers(NamedTuple):
    """What each cell says of each query that touches it.

    Attributes:
        query, weight: As in `Shares`.
        value: The cell's mean, or its variance.
        gap: The least variance of a row's label less the query's value.
        closeness: The log of the rows' harmonic mean distance over the nearest one's.
    """

    query: Tensor
    weight: Tensor
    value: Tensor
    gap: Tensor | None = None
    closeness: Tensor | None = None

    def total(self, values: Tensor, count: int) -> Tensor:
        return values.new_zeros(count).index_add(0, self.query, values)


def measure(
    cross: Tensor, variances: tuple[Tensor, Tensor], z: tuple[Tensor, Tensor], itself: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`gap` and `closeness`, from the covariance of rows with queries, and the variances and coordinates of each.

    `itself` marks the pairs of a row with itself, which are passed over.
    """
    centre = z[0].mean(-2, keepdim=True)
    gaps, squared = variances[0].unsqueeze(-1).add(cross, alpha=-2), squared_distances(z[0] - centre, z[1] - centre)
    if itself is not None:
        gaps, squared = gaps.masked_fill(itself, _FAR), squared.masked_fill(itself, _FAR)
    nearness = squared.clamp_min(1e-8).rsqrt()
    gap = (gaps.amin(-2) + variances[1]).clamp_min(0) + 0.01 * variances[0].amin(-1, keepdim=True)
    return gap, (nearness.amax(-2) / nearness.mean(-2)).log()


def blend(answers: Answers, count: int, fading: Tensor | None) -> Tensor:
    """One value for each of `count` queries. With `fading`, near cells count more, and that closeness keeps half."""
    if fading is None:
        return answers.total(answers.weight * answers.value, count)
    value, closeness = _preferred(answers, count)
    return value * _kept(closeness, fading)


def blend_variance(answers: Answers, prior: Tensor, fading: Tensor | None) -> Tensor:
    """The same for variances. Where the mean fades, they return to the `prior` ones."""
    if fading is None:
        return blend(answers, len(prior), None)
    value, closeness = _preferred(answers, len(prior))
    return value.lerp(prior.maximum(value), (1 - _kept(closeness, fading)).square())


def choose_fading(answers: Answers, y: Tensor, weight: Tensor) -> Tensor | None:
    """The strongest that held-out rows with labels `y` can afford. None if preferring near cells does not help them."""
    value, closeness = _preferred(answers, len(y))
    plain, preferred = (weight @ (y - mean).square() for mean in (blend(answers, len(y), None), value))
    if preferred >= plain:
        return None
    allowed = (preferred + _SPENT * (plain - preferred)).minimum(plain * (1 + _MOST_COST))
    candidates = closeness.median() + torch.arange(-200, 1, device=y.device) / 40
    errors = (y - value * _kept(closeness, candidates[:, None])).square() @ weight
    return candidates.where(errors <= allowed, candidates[0]).max()


def _kept(closeness: Tensor, fading: Tensor) -> Tensor:
    return (_STEEPNESS * (closeness - fading)).sigmoid()


def _preferred(answers: Answers, count: int) -> tuple[Tensor, Tensor]:
    assert answers.gap is not None and answers.closeness is not None
    weight = answers.weight * answers.gap**-_PREFERENCE
    weight = weight / answers.total(weight, count)[answers.query]
    return answers.total(weight * answers.value, count), answers.total(weight * answers.closeness, count)
