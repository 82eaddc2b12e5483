"""The weighted members as one predictor, whose cost does not grow with their number."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchmtl.solvers.linalg import cholesky, cholesky_solve, inverse_diagonal
from torchmtl.transfer import components as c
from torchmtl.transfer.components import Components
from torchmtl.transfer.evidence import Evidence
from torchmtl.transfer.view import View

NEGLIGIBLE = 1e-6  # a set of sources with less weight than this is left out of predictions
BLOCK_ENTRIES = 2**16  # pairs of rows, each of which takes a number per component


class Mean(NamedTuple):
    """A prediction, and the part of it that is built from the sources' predictions."""

    total: Tensor
    borrowed: Tensor


@dataclass(frozen=True)
class Average:
    """The members' weighted mean, collapsed: level + slopes·f(x) + Σ_c dual_c·k_c(X, x).

    Attributes:
        level, slopes: The prior mean, with a slope for each source's standardised prediction.
        sets: The sets of sources that kept some weight.
        duals: Shape (sets, components, rows).
        covariances: The posterior mean weight of each component and of the noise, shape (sets, components + 1).
    """

    level: Tensor
    slopes: Tensor
    sets: list[list[int]]
    duals: Tensor
    covariances: Tensor

    @classmethod
    def fit(cls, evidence: Evidence) -> Average:
        batches = evidence.batches
        logs = [batch.log_weight for batch in batches]
        shares = torch.stack([log.logsumexp(0) for log in logs]).softmax(0)
        shares = shares * (shares > NEGLIGIBLE)
        level, slopes, sets, duals, covariances = 0 * shares[0], torch.zeros_like(evidence.profile.unit), [], [], []
        for sources, batch, log, share in zip(evidence.source_sets, batches, logs, shares / shares.sum(), strict=True):
            if share > 0:
                weight = log.softmax(0) * share
                level = level + weight @ batch.level
                slopes[sources] += weight @ batch.slope / len(sources)
                sets.append(sources)
                duals.append((batch.covariances[:, :-1] * weight[:, None]).T @ batch.alpha)
                covariances.append((weight * batch.scatter / batch.freedom) @ batch.covariances)
        return cls(level, slopes, sets, torch.stack(duals), torch.stack(covariances))

    def mean(self, evidence: Evidence, rows: View) -> Mean:
        components = evidence.components(evidence.view, rows)
        pairs = zip(self.sets, self.duals, strict=True)
        parts = torch.stack([(dual[:, None] @ components(sources))[:, 0] for sources, dual in pairs]).sum(0)
        borrowed = self.level + evidence.profile.standardised(rows) @ self.slopes + parts[c.SLOPE :].sum(0)
        return Mean(borrowed + parts[: c.SLOPE].sum(0), borrowed)

    def source_slopes(self, evidence: Evidence) -> Tensor:
        """The posterior mean of the constant slope on each source's standardised prediction."""
        slopes, columns = self.slopes.clone(), evidence.profile.standardised(evidence.view)
        for sources, dual in zip(self.sets, self.duals, strict=True):
            mean = columns[:, sources].mean(1)
            shared = (dual[c.SLOPE] + dual[c.VARYING].sum(0)) @ mean
            slopes[sources] += (shared + dual[c.MIXTURE] @ (columns[:, sources] - mean[:, None])) / len(sources)
        return slopes


@dataclass(frozen=True)
class Spread:
    """Variances under the one Gaussian process whose kernel is the members' posterior mean kernel."""

    average: Average
    evidence: Evidence
    factor: Tensor

    @classmethod
    def of(cls, average: Average, evidence: Evidence) -> Spread:
        noise = torch.diag(average.covariances[:, -1].sum() / evidence.rows.weight)
        gram = _mean_kernel(average, evidence.components(evidence.view, evidence.view))
        return cls(average, evidence, cholesky(lambda: gram + noise)[0])

    def variance(self, rows: View) -> Tensor:
        """Of a new label, noise included."""
        prior = _mean_kernel(self.average, self.evidence.components(rows, None))
        return (prior - self._half(rows).square().sum(0)).clamp_min(0) + self.average.covariances[:, -1].sum()

    def covariance(self, rows: View) -> Tensor:
        """Of the function."""
        half, step = self._half(rows), BLOCK_ENTRIES // len(rows) + 1
        parts = (self.evidence.components(rows[at : at + step], rows) for at in range(0, len(rows), step))
        return torch.cat([_mean_kernel(self.average, part) for part in parts]) - half.T @ half

    def _half(self, rows: View) -> Tensor:
        cross = _mean_kernel(self.average, self.evidence.components(self.evidence.view, rows))
        return torch.linalg.solve_triangular(self.factor, cross, upper=False)

    def held_out_variance(self) -> Tensor:
        return 1 / inverse_diagonal(self.factor)

    def held_out_scores(self) -> Tensor:
        """Leave-one-out residuals over their standard deviations."""
        average, evidence = self.average, self.evidence
        gaps = evidence.rows.y - average.level - evidence.profile.standardised(evidence.view) @ average.slopes
        return cholesky_solve(self.factor, gaps) * self.held_out_variance().sqrt()


def _mean_kernel(average: Average, components: Components) -> Tensor:
    pairs = zip(average.sets, average.covariances, strict=True)
    return torch.stack([torch.tensordot(weights[:-1], components(sources), 1) for sources, weights in pairs]).sum(0)
