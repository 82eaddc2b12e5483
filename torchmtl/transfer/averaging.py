"""Bayesian averaging over the members, with the overall scale of each integrated out."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchmtl.solvers.linalg import cholesky, cholesky_solve, inverse_diagonal
from torchmtl.transfer import components as c
from torchmtl.transfer.components import Components, Scaling, standardised
from torchmtl.transfer.domains import Sample
from torchmtl.transfer.members import FLAT, Members, prior_members
from torchmtl.transfer.sources import Profile, View

NEGLIGIBLE = 1e-6  # a set of sources with less weight than this is left out of predictions


class Batch(NamedTuple):
    """The members of one set of sources, conditioned on the labels. Each tensor has a row per member.

    Attributes:
        covariances: The weight of each component, and last the noise variance, in the labels' units.
        slope, level: The prior mean is level + slope·f.
        alpha: (K + noise)⁻¹(y - prior mean).
        precision: The diagonal of that inverse, if it was asked for.
        freedom, scatter: σ² has an inverse-gamma posterior, that of scatter/χ²(freedom).
    """

    log_weight: Tensor
    covariances: Tensor
    slope: Tensor
    level: Tensor
    alpha: Tensor
    precision: Tensor
    freedom: Tensor
    scatter: Tensor
    alone: Tensor


@dataclass(frozen=True)
class Evidence:
    """The target's distinct labelled rows, and all that is needed to condition any member on them."""

    view: View
    rows: Sample
    profile: Profile
    scaling: Scaling

    def components(self, a: View, b: View | None) -> Components:
        return Components(self.profile, self.scaling, self.view, a, b)

    @property
    def source_sets(self) -> list[list[int]]:
        """Each source by itself and, if there are several, all of them together."""
        every = list(range(len(self.profile.unit)))
        return [[source] for source in every] + [every] * (len(every) > 1)

    def batches(self, *, held_out: bool = False) -> list[Batch]:
        components, sets, n = self.components(self.view, self.view), self.source_sets, len(self.rows)
        count = 1024 if n <= 16 else 512 if n <= 128 else 256
        shares = [1.0] if len(sets) == 1 else [(1 - 0.5) / (len(sets) - 1)] * (len(sets) - 1) + [0.5]
        batches = []
        for sources, share in zip(sets, shares, strict=True):
            size = max(min(count, 2 ** math.ceil(math.log2(4 * count * share))), 32)
            members = prior_members(size, self.rows.y.device)
            batch = self._condition(members, sources, components(sources), held_out)
            batches.append(batch._replace(log_weight=batch.log_weight + math.log(share / size)))
        return batches

    def _condition(self, members: Members, sources: list[int], grams: Tensor, held_out: bool) -> Batch:
        rows, n = self.rows, len(self.rows)
        level, unit, noise = (part[sources].quantile(0.5) for part in self.profile[:3])
        own = rows.deviation().clamp_min(1e-9 * unit) if n > 2 or rows.deviation() > 0 else unit
        scale = torch.where(members.close, unit, own).square()
        noises = (
            members.noise
            * torch.where(members.close, noise + 1e-3, torch.where(members.alone, 1, (noise / 0.2) ** 0.5))
            + 1e-8
        )
        covariances = torch.cat([members.amplitudes, noises[:, None]], 1) * scale[:, None]
        slope = members.slope * unit
        gaps = rows.y - slope[:, None] * standardised(self.view, self.profile)[:, sources].mean(1)
        levels = torch.where(members.flat, rows.mean(gaps), level)
        gaps = gaps - levels[:, None]
        grams = torch.cat([grams, torch.diag(1 / rows.weight)[None]]).flatten(1)
        step = max(2**20 // n**2, 1)
        solved = [
            _solve(*part, grams, held_out) for part in zip(covariances.split(step), gaps.split(step), strict=True)
        ]
        alpha, precision, log_root = (torch.cat(part) for part in zip(*solved, strict=True))

        prior = torch.where(members.close, 4.0, 0.5).to(gaps)
        count, scatter = n - members.flat.to(gaps), prior + (alpha * gaps).sum(1).clamp_min(0)
        freedom = prior + count
        evidence = (freedom / 2).lgamma() - (prior / 2).lgamma() + (prior * prior.log() - freedom * scatter.log()) / 2
        evidence = evidence - log_root - count / 2 * math.log(math.pi)
        # A flat level is uniform over a range of some deviations, whatever stands for "flat" in the kernel.
        evidence = evidence + members.flat * ((FLAT * scale).sqrt() / (10 * own)).log()
        evidence = evidence + ~members.close * math.log(1)
        evidence = evidence.nan_to_num(-math.inf, neginf=-math.inf)
        return Batch(evidence, covariances, slope, levels, alpha, precision, freedom, scatter, members.alone)

    def held_out(self) -> tuple[Tensor, Tensor]:
        """Leave-one-out residuals of the average, and of the average of the members that use no source.

        Each fold weighs the members anew: without row i, a member's weight is its own over its density for y_i.
        """
        members = Batch(*map(torch.cat, zip(*self.batches(held_out=True), strict=True)))
        residuals, freedom = members.alpha / members.precision, members.freedom[:, None]
        scatter = members.scatter[:, None]
        rest = (scatter - members.alpha * residuals).clamp_min(1e-12 * scatter)
        log_density = (freedom / 2).lgamma() - ((freedom - 1) / 2).lgamma() + members.precision.log() / 2
        log_density = log_density + ((freedom - 1) * rest.log() - freedom * scatter.log()) / 2
        logs = members.log_weight[:, None] - log_density
        shared, alone = ((logs[m].softmax(0) * residuals[m]).sum(0) for m in (slice(None), members.alone))
        return shared, alone


def _solve(covariances: Tensor, gaps: Tensor, grams: Tensor, held_out: bool) -> tuple[Tensor, Tensor, Tensor]:
    """α, the inverse's diagonal (if `held_out`) and half the log-determinant. A member that fails gets no weight."""
    n = gaps.shape[1]
    system = (covariances @ grams).view(-1, n, n).mT
    factor, failed = torch.linalg.cholesky_ex(system, out=(system, gaps.new_empty(len(gaps), dtype=torch.int32)))
    if failed.any():
        factor[failed > 0] = torch.eye(n, dtype=gaps.dtype, device=gaps.device)
    log_root = factor.diagonal(0, 1, 2).log().sum(1).masked_fill(failed > 0, math.inf)
    return cholesky_solve(factor, gaps), inverse_diagonal(factor) if held_out else gaps[:, :0], log_root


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
    def of(cls, evidence: Evidence, batches: list[Batch], *, alone: bool = False) -> Average:
        """With `alone`, the mean of the members that use no source."""
        logs = [batch.log_weight.masked_fill(alone & ~batch.alone, -math.inf) for batch in batches]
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

    def mean(self, evidence: Evidence, rows: View, first: int = 0) -> Tensor:
        """The prediction, from the components at position `first` and later."""
        components = evidence.components(evidence.view, rows)
        parts = (
            dual[first:].flatten() @ components(s)[first:].flatten(0, 1)
            for s, dual in zip(self.sets, self.duals, strict=True)
        )
        return self.level + standardised(rows, evidence.profile) @ self.slopes + sum(parts)

    def source_slopes(self, evidence: Evidence) -> Tensor:
        """The posterior mean of the constant slope on each source's standardised prediction."""
        slopes, columns = self.slopes.clone(), standardised(evidence.view, evidence.profile)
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
        cross = _mean_kernel(self.average, self.evidence.components(self.evidence.view, rows))
        explained = torch.linalg.solve_triangular(self.factor, cross, upper=False).square().sum(0)
        prior = _mean_kernel(self.average, self.evidence.components(rows, None))
        return (prior - explained).clamp_min(0) + self.average.covariances[:, -1].sum()

    def held_out_variance(self) -> Tensor:
        return 1 / inverse_diagonal(self.factor)


def _mean_kernel(average: Average, components: Components) -> Tensor:
    pairs = zip(average.sets, average.covariances, strict=True)
    return torch.stack([torch.tensordot(weights[:-1], components(sources), 1) for sources, weights in pairs]).sum(0)
