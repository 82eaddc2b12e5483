"""Gross errors among the target's labels, of which one can outweigh all the rest."""

from __future__ import annotations

import torch
from torch import Tensor

from torchmtl.transfer.average import Average, Spread
from torchmtl.transfer.evidence import Evidence

GROSS = 15.0  # in standard deviations: far beyond what a skewed but sound target usually gives
FEWEST_LABELS = 6
MOST_GROSS = 0.2  # as a share of the labels; more are a feature of the target


def trust(evidence: Evidence) -> Tensor:
    """A factor for each label's weight: 1, or for a gross error what makes it count like an ordinary residual.

    A label is a gross error if it is far from the other labels, and also from what they and the sources predict.
    """
    y, factors = evidence.rows.y, torch.ones_like(evidence.rows.y)
    distance = (y - y.quantile(0.5)).abs()
    far = distance > GROSS * 1.5 * distance.quantile(0.5)
    if len(y) < FEWEST_LABELS or not 0 < far.sum() <= MOST_GROSS * len(y) or not distance.quantile(0.5):
        return factors
    rest, suspects = evidence[(~far).nonzero()[:, 0]].thinned(), evidence.view[far.nonzero()[:, 0]]
    average = Average.fit(rest)
    squares = (y[far] - average.mean(rest, suspects).total).square() / Spread.of(average, rest).variance(suspects)
    return factors.masked_scatter(far, torch.where(squares > GROSS**2, 1 / squares, 1))
