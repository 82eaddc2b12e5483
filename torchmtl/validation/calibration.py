"""Error bars for both regressors: how far labels really lie from the model's mean, in its own standard deviations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from scipy.special import stdtrit
from torch import Tensor

MODEL_LABELS = 4.0  # the model's own variance counts as this many held-out labels
TASK_LABELS = 16.0  # and what all tasks show, as this many of one task's
SHAPE_LABELS = 100.0  # a normal shape counts as this many
FAR_FREEDOM = 10.0  # however many labels there are, the variance far from them is known no better than from so many
_NODES = (-4.5, 4.5, 73)  # of the standard normal, at which a shape is kept


def normal_nodes(like: Tensor) -> tuple[Tensor, Tensor]:
    """Points and weights, for means over a standard normal variable."""
    nodes = torch.linspace(*_NODES, dtype=like.dtype, device=like.device)
    return nodes, (nodes.square() / -2).softmax(0)


@dataclass(frozen=True)
class Calibration:
    """It is part of a saved model. A *score* is a held-out residual over its standard deviation under the model.

    Attributes:
        spread: For each task, the factor on the model's standard deviation.
        freedom: For each task, the Student-t degrees of freedom that say how well the variance is known.
        shape: At the levels of `normal_nodes`, the quantiles of each score over the spread that the others give.
        usual: The median variance of the function at a held-out row. The `shape` was measured on such rows.
        departure: For each task, the variance to add for the chance that it is unlike the others.
        lift: Under a warp, the factor on the gap from the unwarped latent mean to the mean that makes sums right.
    """

    spread: Tensor
    freedom: Tensor
    shape: Tensor
    usual: float
    departure: Tensor
    lift: float = 1.0

    @classmethod
    def of(cls, scores: Tensor, task: Tensor, tasks: int, usual: float, widening: Tensor | float = 1.0) -> Calibration:
        """From the scores of independent labels, which tuning has made too small by the factor `widening`."""
        count, squares = len(scores), scores.square()
        common = (MODEL_LABELS + squares.sum()) / (MODEL_LABELS + count)
        counts, sums = (scores.new_zeros(tasks).index_add(0, task, part) for part in (torch.ones_like(scores), squares))
        spread = ((TASK_LABELS * common + sums) / (TASK_LABELS + counts)).sqrt() * widening
        freedom = 1 / (1 / (TASK_LABELS + counts) + 1 / (MODEL_LABELS + count) + 1 / FAR_FREEDOM)
        others = (TASK_LABELS * common + sums[task] - squares) / (TASK_LABELS + counts[task] - 1)
        return cls(spread, freedom, _shape(scores / others.sqrt()), usual, 0 * spread)

    def quantiles(self, levels: Tensor, task: Tensor, likeness: Tensor) -> Tensor:
        """Of the scores over `spread`, shape (len(task), len(levels)).

        They have the measured shape as far as a row's `likeness` to the held-out ones goes, and else a Student-t one.
        """
        nodes, normal = normal_nodes(levels)[0], torch.special.ndtri(levels)
        measured = normal + at_scores(self.shape - nodes, normal)
        freedom, which = self.freedom[task].unique(return_inverse=True)
        student = torch.from_numpy(stdtrit(freedom.cpu().numpy()[:, None], levels.cpu().numpy())).to(levels)
        return student[which].lerp(measured, likeness[:, None])

    def state(self) -> dict[str, Any]:
        return dict(vars(self))


def _shape(scores: Tensor) -> Tensor:
    """Past the extreme scores, it runs parallel to the normal's quantiles."""
    nodes, count = normal_nodes(scores)[0], len(scores)
    if not count:
        return nodes
    rank = (torch.special.ndtr(nodes) * (count + 1)).clamp(1, count)
    departure = _interpolated(scores.sort().values, rank - 1) - torch.special.ndtri(rank / (count + 1))
    return nodes + departure * count / (count + SHAPE_LABELS)


def at_scores(values: Tensor, normal: Tensor) -> Tensor:
    """Values that are given at `normal_nodes` along their last axis, at other standard normal scores."""
    return _interpolated(values, (normal - _NODES[0]) * ((_NODES[2] - 1) / (_NODES[1] - _NODES[0])))


def _interpolated(values: Tensor, position: Tensor) -> Tensor:
    position = position.clamp(0, values.shape[-1] - 1)
    return values.gather(-1, position.floor().long()).lerp(values.gather(-1, position.ceil().long()), position.frac())
