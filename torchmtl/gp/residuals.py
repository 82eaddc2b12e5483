"""The second model of large data: one of the same kind as the first, for the fine structure that the trend leaves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from torchmtl.gp.model import Model
from torchmtl.progress import stage
from torchmtl.rows import Rows
from torchmtl.solvers.choose import has_many_levels
from torchmtl.solvers.dense import DensePosterior
from torchmtl.solvers.local import row_weights
from torchmtl.solvers.partition import neighbourhoods, scaled
from torchmtl.solvers.posterior import Problem
from torchmtl.solvers.trend import AtRows

TUNING = ((200, 8), (400, 6))  # for each round: the rows in a neighbourhood, and how many there are
# Shares of the held-out squared error:
WORTH_CELLS = 0.02  # that the second model must remove; tuning alone flatters it by about half as much
WORTH_A_ROUND = 0.05  # and to be tuned again, on neighbourhoods in its own length-scales

_FARTHEST = 3.0  # standard deviations: a few neighbourhoods would else be tuned to their largest residuals

TuneResiduals = Callable[[list[Rows], Model], Model]


@dataclass(frozen=True)
class Leftover:
    """What the trend of a `first` model leaves. `problem` has the residuals, with their variance as the noise."""

    problem: Problem
    first: Model

    @classmethod
    def of(cls, problem: Problem, left: AtRows, first: Model) -> Leftover:
        return cls(
            replace(problem, y=left.residual, noise=(left.variance + problem.noise) / left.growth.square()), first
        )

    def under(self, second: Model, rows: Tensor | slice = slice(None)) -> Problem:
        """Those rows, as the second model sees them."""
        chosen = self.problem[rows]
        noise = chosen.noise * (second.noise / self.first.noise)[chosen.points.task]
        return replace(chosen, covariance=second.covariance(), noise=noise)

    def screened(self, tune: TuneResiduals) -> tuple[Model, float]:
        """A quickly tuned second model, and the share of the held-out squared error that it removes."""
        second, near = self._tuned(tune, self.first, *TUNING[0])
        before = after = 0.0
        for rows in near:
            weight = row_weights(self.problem.noise[rows])
            before += float(weight @ self.problem.y[rows].square())
            after += float(weight @ DensePosterior(self.under(second, rows)).leave_one_out().residual.square())
        return second, 1 - after / before if before else 0.0

    def settled(self, tune: TuneResiduals, second: Model, gain: float) -> Model | None:
        """From what `screened` gave. None if cells under a second model would not pay.

        Among many levels, the first model leaves all their interactions, which a few neighbourhoods hardly show. The
        trend also costs far more than the cells then, so they are always tried.
        """
        if gain > WORTH_A_ROUND or has_many_levels(self.problem.points.x):
            return self._tuned(tune, second, *TUNING[1])[0]
        return second if gain > WORTH_CELLS else None

    @stage("tuning the cells")
    def _tuned(self, tune: TuneResiduals, guide: Model, size: int, count: int) -> tuple[Model, list[Tensor]]:
        near = neighbourhoods(scaled(guide.covariance(), self.problem.points), size, count)
        rows = []
        for cell in (self.problem[index] for index in near):
            limit, task = _FARTHEST * cell.noise.sqrt(), cell.points.task
            rows.append(Rows(cell.points.x, cell.y.clamp(-limit, limit), self.first.noise[task] / cell.noise, task))
        return tune(rows, guide), near
