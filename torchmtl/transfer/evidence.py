"""How well each member explains the target's labels, with its overall scale integrated out."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchmtl.rows import Rows
from torchmtl.solvers.linalg import cholesky_solve, inverse_diagonal
from torchmtl.transfer.components import Components, Scaling
from torchmtl.transfer.domains import thinned
from torchmtl.transfer.members import FLAT, Members, from_draws, neighbours, prior_sample
from torchmtl.transfer.view import Profile, View

MEMBERS = ((12, 2048), (24, 1024), (40, 512), (100, 256))  # for up to so many labels, so many members
FEWEST_MEMBERS, MOST_LABELS = 128, 200
ENOUGH_MEMBERS, REFINEMENTS = 6, 3  # with a smaller effective sample, members are added up to so many times
CLOSE_FREEDOM, FREE_FREEDOM = 4.0, 0.5  # of the prior on σ², which is about 1, for close members and for the others
LEVEL_RANGE = 10.0  # in deviations of the labels: the range over which an unknown level is uniform


class Batch(NamedTuple):
    """The members of one set of sources, conditioned on the labels. Each tensor has a row per member.

    Attributes:
        covariances: The weight of each component, and last the noise variance, in the labels' units.
        slope, level: The prior mean is level + slope·f.
        alpha: (K + noise)⁻¹(y - prior mean).
        precision: The diagonal of that inverse, if it was asked for.
        freedom, scatter: σ² has an inverse-gamma posterior, that of scatter/χ²(freedom).
    """

    log_prior: Tensor
    log_weight: Tensor
    covariances: Tensor
    slope: Tensor
    level: Tensor
    alpha: Tensor
    precision: Tensor
    freedom: Tensor
    scatter: Tensor


@dataclass(frozen=True)
class Evidence:
    """The target's distinct labelled rows, and all that is needed to condition any member on them.

    With `alone`, the members are those of a user who has no source. With `discrete`, equal labels are common.
    """

    view: View
    rows: Rows
    profile: Profile
    scaling: Scaling
    alone: bool = False
    discrete: bool = False

    def __getitem__(self, index: Tensor) -> Evidence:
        return replace(self, view=self.view[index], rows=self.rows[index])

    @cached_property
    def thinned(self) -> Evidence:
        """At most `MOST_LABELS` of the rows."""
        return self if len(self.rows) <= MOST_LABELS else self[thinned(len(self.rows), MOST_LABELS, self.rows.y.device)]

    def components(self, a: View, b: View | None) -> Components:
        return Components(self.profile, self.scaling, self.view, a, b)

    @property
    def source_sets(self) -> list[list[int]]:
        """Each source by itself and, if there are several, all of them together."""
        every = list(range(len(self.profile.unit)))
        return [[0]] if self.alone else [[source] for source in every] + [every] * (len(every) > 1)

    @cached_property
    def batches(self) -> list[Batch]:
        return self._batches(held_out=False)

    @property
    def log_evidence(self) -> float:
        """The log of the labels' marginal likelihood under all members."""
        return float(torch.cat([batch.log_weight for batch in self.batches]).logsumexp(0))

    def _batches(self, *, held_out: bool) -> list[Batch]:
        components, sets, n = self.components(self.view, self.view), self.source_sets, len(self.rows)
        count = next((count for most, count in MEMBERS if n <= most), FEWEST_MEMBERS)
        shares = [1.0] if len(sets) == 1 else [0.5 / (len(sets) - 1)] * (len(sets) - 1) + [0.5]
        batches, draws = [], []
        for sources, share in zip(sets, shares, strict=True):
            size = min(max(2 ** math.ceil(math.log2(4 * count * share)), 32), count)
            drawn, members = prior_sample(size, self.alone, self.rows.y.device)
            log_prior = drawn.new_full((size,), math.log(share / size))
            batches.append(self._condition(members, log_prior, sources, components(sources), held_out))
            draws.append(drawn)
        best = int(torch.stack([batch.log_weight.logsumexp(0) for batch in batches]).argmax())
        batches[best] = self._refined(batches[best], draws[best], sets[best], components(sets[best]), held_out)
        return batches

    def _refined(self, batch: Batch, draws: Tensor, sources: list[int], grams: Tensor, held_out: bool) -> Batch:
        """While a few members hold all the weight, share the prior mass of the best with new ones around them."""
        for seed in range(REFINEMENTS):
            if 1 / batch.log_weight.softmax(0).square().sum() >= ENOUGH_MEMBERS:
                break
            parents, each = batch.log_weight.topk(4).indices, 24
            moved, change = neighbours(draws[parents], each, seed)
            for logs in (batch.log_prior, batch.log_weight):
                logs[parents] -= math.log(each + 1)
            log_prior = batch.log_prior[parents].repeat_interleave(each) + change
            more = self._condition(from_draws(moved, self.alone), log_prior, sources, grams, held_out)
            batch, draws = _joined([batch, more]), torch.cat([draws, moved])
        return batch

    def _condition(
        self, members: Members, log_prior: Tensor, sources: list[int], grams: Tensor, held_out: bool
    ) -> Batch:
        rows, n = self.rows, len(self.rows)
        level, unit, noise = (part[sources].quantile(0.5) for part in self.profile[:3])
        own = self._own_unit
        scale = torch.where(members.close, unit, own).square()
        noises = members.noise * (noise + 1e-3) ** members.noise_power + 1e-8
        covariances = torch.cat([members.amplitudes, noises[:, None]], 1) * scale[:, None]
        slope = members.slope * unit
        gaps = rows.y - slope[:, None] * self.profile.standardised(self.view)[:, sources].mean(1)
        levels = torch.where(members.flat, rows.mean(gaps), level)
        gaps = gaps - levels[:, None]
        grams = torch.cat([grams, torch.diag(1 / rows.weight)[None]]).flatten(1)
        step = max(2**17 // n**2, 1)
        solved = [
            _solve(*part, grams, held_out) for part in zip(covariances.split(step), gaps.split(step), strict=True)
        ]
        alpha, precision, log_root = (torch.cat(part) for part in zip(*solved, strict=True))

        prior = torch.where(members.close, CLOSE_FREEDOM, FREE_FREEDOM).to(gaps)
        count, scatter = n - members.flat.to(gaps), prior + (alpha * gaps).sum(1).clamp_min(0)
        evidence = _student(prior + count, scatter) - _student(prior, prior) - log_root - count / 2 * math.log(math.pi)
        # This replaces the wide normal prior of a flat level by the uniform one.
        evidence = evidence + members.flat * ((FLAT * scale).sqrt() / (LEVEL_RANGE * own)).log()
        return Batch(
            log_prior, log_prior + evidence, covariances, slope, levels, alpha, precision, prior + count, scatter
        )

    @cached_property
    def _own_unit(self) -> Tensor:
        """The labels' deviation. A few equal labels tell nothing of it; more are taken to be constant."""
        deviation, fallback = self.rows.deviation(), self.profile.unit.median()
        return deviation if deviation > 0 else fallback * (1 if self.discrete or len(self.rows) <= 5 else 1e-9)

    def held_out(self) -> Tensor:
        """Leave-one-out residuals. Without row i, a member's weight is its own over its density for y_i."""
        members = _joined(self._batches(held_out=True))
        residuals = members.alpha / members.precision
        freedom, scatter = members.freedom[:, None], members.scatter[:, None]
        rest = (scatter - members.alpha * residuals).clamp_min(1e-12 * scatter)
        log_density = _student(freedom, scatter) - _student(freedom - 1, rest) + members.precision.log() / 2
        weights = (members.log_weight[:, None] - log_density).softmax(0)
        return (weights * residuals).sum(0)


def _joined(batches: list[Batch]) -> Batch:
    return Batch(*map(torch.cat, zip(*batches, strict=True)))


def _student(freedom: Tensor, scatter: Tensor) -> Tensor:
    """The log of the normalising constant of an inverse-gamma density, up to a power of 2."""
    return (freedom / 2).lgamma() - freedom / 2 * scatter.log()


def _solve(covariances: Tensor, gaps: Tensor, grams: Tensor, held_out: bool) -> tuple[Tensor, Tensor, Tensor]:
    """α, the inverse's diagonal (if `held_out`) and half the log-determinant. A member that fails gets no weight."""
    n = gaps.shape[1]
    system = (covariances @ grams).view(-1, n, n).mT
    factor, failed = torch.linalg.cholesky_ex(system, out=(system, gaps.new_empty(len(gaps), dtype=torch.int32)))
    if failed.any():
        factor[failed > 0] = torch.eye(n, dtype=gaps.dtype, device=gaps.device)
    log_root = factor.diagonal(0, 1, 2).log().sum(1).masked_fill(failed > 0, math.inf)
    return cholesky_solve(factor, gaps), inverse_diagonal(factor) if held_out else gaps[:, :0], log_root
