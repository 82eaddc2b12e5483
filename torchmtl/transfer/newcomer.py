"""The target as one more task of the sources' joint model, which has learned from them how tasks differ."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchmtl.gp.model import Tuned
from torchmtl.gp.predictive import Predictive
from torchmtl.gp.solution import Solution
from torchmtl.kernels.inputs import Inputs, dense_part
from torchmtl.multitask.fitted import Fitted
from torchmtl.rows import Rows
from torchmtl.solvers.choose import solution_state, solve
from torchmtl.transfer.domains import points, thinned
from torchmtl.validation.distribution import Joint

RETUNE_ROWS = 500  # of the sources: with more, a new target would not be quick
SOURCE_ROWS = 3000  # of a large model's; a saved target depends on it
_PAIRED = 0.2  # of the distance between a source's neighbouring rows


@dataclass(frozen=True)
class Newcomer:
    """The `joint` model's hyperparameters, conditioned on the sources' rows and then the `target`'s."""

    joint: Fitted
    target: Rows
    solution: Solution

    @classmethod
    def fit(cls, joint: Fitted, rows: Rows, earlier: Tuned | None = None) -> Newcomer | None:
        """From rows as the schema encodes them. None if the model has nothing to say, or its warp does not take them.

        Where a source has labels for the target's own occasions, such as the same days, much of what it took for
        noise may be shared. Only a model that is tuned on the target too can tell. An `earlier` tuning replaces that.
        """
        target, tuned, sources = _as_task(joint, rows), earlier or joint.solution.tuned, _source_rows(joint)
        if earlier is None and len(sources) <= RETUNE_ROWS and len(target) > 1 and _paired(sources, target):
            tuner = joint.tuner() if target.y.min() >= 0 else replace(joint.tuner(), warp=False)
            tuned = tuner.tune(sources + target)
        elif tuned is joint.solution.tuned and (sources.task == sources.task[0]).all():
            return None  # one source cannot show how tasks differ
        if not tuned.warp.takes(target.y, target.task).all():
            return None
        rows = sources + target  # their evidence must be exact, so long as that is affordable
        return cls(joint, target, Solution.of(tuned, rows, "auto", approximate=len(target) > SOURCE_ROWS))

    def log_evidence(self) -> float:
        """Of the target's labels given the sources', in the user's units."""
        sources, rows, tuned = self.joint.solution, _source_rows(self.joint), self.solution.tuned
        before = sources.posterior if rows is sources.rows and tuned is sources.tuned else solve(tuned.problem(rows))
        slopes = tuned.warp.log_slope(self.target.y, self.target.task).sum()
        return float(self.solution.posterior.log_evidence() - before.log_evidence() + slopes)

    def predictive(self, raw: Inputs) -> Predictive:
        return self.joint.predictive(raw, points(raw, len(self.joint.labels)).task, self.solution)

    def together(self, raw: Inputs, groups: Tensor) -> Joint:
        task = points(raw, len(self.joint.labels)).task
        return self.joint.joint(raw, task, task, groups, self.solution)

    def left_out(self) -> Predictive:
        """Each of the target's labels, from all other rows."""
        solution, target = self.solution, self.target
        residual, variance = (part[-len(target) :] for part in solution.left_out)
        centre, noise = solution.tuned.warp(target.y, target.task) - residual, solution.noise(target.points)
        warp, total = solution.tuned.warp, variance + noise + solution.tuned.doubt[-1]
        return Predictive(warp, target.task, centre, noise, lambda: total, lambda: solution.calibration)

    def borrowed(self) -> Tensor:
        """The share of the fit's variation over the target's rows that the sources alone would give."""
        before, after = (part.predictive(self.target.points).mean() for part in (self.joint.solution, self.solution))
        shared, own = before.std(correction=0), (after - before).std(correction=0)
        return (shared / (shared + own)).nan_to_num(1.0)

    def state(self, *, calibrated: bool) -> dict[str, Any]:
        calibration = self.solution.calibration.state() if calibrated else None
        tuned = None if self.solution.tuned is self.joint.solution.tuned else self.solution.tuned.state()
        return {"tuned": tuned, "solution": solution_state(self.solution.posterior), "calibration": calibration}

    @classmethod
    def from_state(cls, state: dict[str, Any], joint: Fitted, rows: Rows) -> Newcomer:
        target = _as_task(joint, rows)
        tuned = joint.tuner().restore(state["tuned"]) if state["tuned"] else joint.solution.tuned
        return cls(joint, target, Solution.restore(tuned, _source_rows(joint) + target, state))


def _as_task(joint: Fitted, rows: Rows) -> Rows:
    return replace(rows, x=joint.encoding(rows.x), task=torch.full_like(rows.task, len(joint.labels)))


def _paired(sources: Rows, target: Rows) -> bool:
    """Whether the target's rows lie much nearer to rows of some source than those do to each other."""
    for task in sources.task.unique():
        x = dense_part(sources.x)[sources.task == task]
        if len(x) > 1 and x.shape[1]:
            apart = torch.cdist(x, x).fill_diagonal_(torch.inf).amin(1).median()
            if torch.cdist(dense_part(target.x), x).amin(1).quantile(0.75) < _PAIRED * apart:
                return True
    return False


def _source_rows(joint: Fitted) -> Rows:
    """All of them, or as many as are quickly solved exactly."""
    rows = joint.solution.rows
    if "log_evidence" in joint.solution.posterior.exact:
        return rows
    return rows[rows.twins.first[thinned(len(rows.twins.first), SOURCE_ROWS, rows.y.device)]]
