"""A fit of the default multi-task model, apart from the `nn.Module` that holds it. Both regressors are built on it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from torchmtl.data.arguments import resolve
from torchmtl.data.features.scaling import FeatureScaler
from torchmtl.data.labels import Labels
from torchmtl.data.rows import count_rows, long_form, observed
from torchmtl.data.schema import Columns, Schema
from torchmtl.kernels.covariance import Points
from torchmtl.kernels.inputs import Inputs, as_inputs, dense_part, inputs_from_state, inputs_state
from torchmtl.multitask import fitting
from torchmtl.multitask.fitting import Solution
from torchmtl.multitask.model import Tuned
from torchmtl.multitask.sample import Sample
from torchmtl.multitask.subsample import WHOLE
from torchmtl.multitask.tuning import Tuner
from torchmtl.solvers.choose import restore, solution_state
from torchmtl.solvers.merge import Groups
from torchmtl.solvers.team import ALONE
from torchmtl.validation.calibration import Calibration
from torchmtl.validation.groups import grouping
from torchmtl.validation.holdout import Plan, Scaled, independent_labels

if TYPE_CHECKING:
    from lightning.fabric import Fabric
    from lightning.pytorch.loggers import Logger

RETUNE_ROWS = 2 * WHOLE  # distinct rows; with more, tuning has too few parameters to flatter their residuals
ENOUGH_ROWS = 400  # in one half, for the other not to be needed
MOST_WIDENING = 2.0  # a model tuned on two or three labels can be off by any factor


class Recipe(NamedTuple):
    """The settings of a fit. `templates` are a user's kernels and relation, by their names in `Model.parts`."""

    device: torch.device
    templates: dict[str, nn.Module] = {}
    solver: str = "auto"
    keep_columns: bool = False


@dataclass(frozen=True)
class Fitted:
    """Everything that a fit determines.

    Attributes:
        state: Plain values, from which `restore` gives the rest.
        columns: The training rows' features before scaling.
    """

    recipe: Recipe
    state: dict[str, Any]
    schema: Schema
    labels: Labels
    scaler: FeatureScaler
    columns: Inputs
    solution: Solution

    @classmethod
    def learn(
        cls,
        recipe: Recipe,
        X: Any,
        y: Any,
        task: Any = None,
        *,
        groups: Any = None,
        sample_weight: Any = None,
        logger: Logger | None = None,
        fabric: Fabric | None = None,
    ) -> Fitted:
        """See `MultiTaskRegressor.fit`."""
        count, given = count_rows(X), {"y": y, "task": task, "groups": groups, "sample_weight": sample_weight}
        arguments = resolve(X, given, keep_all=recipe.keep_columns)
        X, (y, task, _, sample_weight) = arguments.X, arguments.values.values()
        wide, grouped = task is None and _is_wide(y), grouping(arguments, count)
        schema, relation = Schema.infer(X, keep_all=recipe.keep_columns), recipe.templates.get("relation")
        if wide:
            row, ids, y, sample_weight, labels = long_form(y, count, sample_weight)
        else:
            labels = _labels(0 if task is None else task, relation)
            row, ids = torch.arange(count, device="cpu"), labels.encode(0 if task is None else task, count)
        if relation is not None and relation.num_tasks != len(labels):
            raise ValueError(
                f"The relation is for {relation.num_tasks} tasks, but the data has {len(labels)}. "
                f"Build it with num_tasks={len(labels)}, or label the tasks by its row numbers."
            )
        seen = observed(y, sample_weight, len(row))
        index, y, weight, row, ids = (t.detach().to(recipe.device) for t in (*seen[:3], row, ids))
        dense, sparse = schema.encode(X)
        raw = as_inputs(dense.detach().to(recipe.device), sparse)[row[index]]
        scaler = FeatureScaler.fit(Columns.of(raw), weight, keep_layout="shared" in recipe.templates)
        sample = Sample.of(Points(as_inputs(*scaler(Columns.of(raw))), ids[index]), y, weight, len(labels) + 1)
        tuner, team = Tuner(scaler.smooth, recipe.templates, logger=logger), ALONE
        if fabric is not None:
            from torchmtl.training.distributed import join

            team = join(fabric, recipe.device, [dense_part(raw), y, weight, sample.points.task])
        try:
            solution = fitting.fit(sample, tuner, recipe.solver, team)
        finally:
            tuner.logger = None  # the solution keeps the tuner, for solves of other rows
        state = {
            "schema": schema.state(),
            "labels": labels.names,
            "wide": wide,
            "task_column": arguments.columns.get("task"),
            "grouping": grouped,
            "scaler": scaler.state(),
            "x": inputs_state(raw),
            "task": sample.points.task,
            "y": y,
            "weight": sample.weight,
            "groups": list(sample.groups),
            "repeats": sample.repeats,
            "trust": solution.trust,
            "index": index,  # of each training row among the rows given to `fit`; for a wide y, among its cells
            "rows": len(row),
            "missing": seen.missing,
            "tuned": solution.tuned.state(),
            "solution": solution_state(solution.posterior),
            "calibration": None,
        }
        return cls(recipe, state, schema, labels, scaler, raw, solution)

    @classmethod
    def restore(cls, recipe: Recipe, state: dict[str, Any]) -> Fitted:
        labels, scaler, raw = Labels(state["labels"]), FeatureScaler(**state["scaler"]), inputs_from_state(state["x"])
        points = Points(as_inputs(*scaler(Columns.of(raw))), state["task"])
        groups, trust = Groups(*state["groups"]), state["trust"]
        sample = Sample(points, state["y"], state["weight"], groups, state["repeats"], len(labels) + 1)
        tuned = Tuner(scaler.smooth, recipe.templates).restore(state["tuned"])
        posterior = restore(tuned.problem(points, sample.y, sample.weight * trust), state["solution"])
        solution = Solution(sample, trust, tuned, posterior)
        return cls(recipe, state, Schema.from_state(state["schema"]), labels, scaler, raw, solution)

    def inputs(self, X: Any) -> Inputs:
        """The user's features, encoded and scaled."""
        return self.scaled(self.schema.encode(X))

    def scaled(self, columns: Columns) -> Inputs:
        return as_inputs(*self.scaler(columns))

    @property
    def outliers(self) -> Tensor:
        return self.state["index"][self.solution.trust < 1]

    def task_correlation(self) -> Tensor:
        return self.solution.tuned.model.task_correlation(self.solution.sample.points.x)[:-1, :-1]

    @property
    def is_flattered(self) -> bool:
        """Whether the rows are so few that their residuals are to be judged under a tuning without them."""
        return len(self.solution.sample.groups.first) <= RETUNE_ROWS

    def retune(self, rows: Tensor, *, share: bool = True) -> Tuned:
        """Hyperparameters from the training rows at these positions alone. Gross errors stay down-weighted."""
        sample = self.solution.sample
        trusted = replace(sample, weight=sample.weight * self.solution.trust)
        return Tuner(self.scaler.smooth, self.recipe.templates, share=share).tune(trusted[rows])

    def problem(self, tuned: Tuned) -> Scaled:
        """All the training rows, under those hyperparameters."""
        sample = self.solution.sample
        problem = tuned.problem(sample.points, sample.y, sample.weight * self.solution.trust)
        return Scaled(problem, tuned.scale[sample.points.task])

    def held_out(self, plan: Plan, *, share: bool = True) -> tuple[Tensor, bool]:
        """Each row's residual had it been held out by the plan, and whether the model was tuned again without it."""
        if self.is_flattered and plan.fold.any():
            return plan.retuned(lambda rows: self.problem(self.retune(rows, share=share))), True
        if share:
            return plan.fixed(self.problem(self.solution.tuned), self.solution.posterior), False
        every = torch.arange(len(plan.ids), device=plan.ids.device)
        return plan.fixed(self.problem(self.retune(every, share=False))), False

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def calibration(self) -> Calibration:
        """From leave-one-out residuals. Unless it was saved, it is computed on first use, without random numbers."""
        if self.state["calibration"] is not None:
            return Calibration(*self.state["calibration"])
        scores, labels = self.solution.scores(), independent_labels(self.solution.posterior).unique()
        return Calibration.of(scores[labels] * self._widening(scores, labels), self.solution.trust[labels])

    def interval(self, points: Points, coverage: float) -> tuple[Tensor, Tensor]:
        return self.calibration.interval(self.solution.mean(points), self.solution.variance(points), coverage)

    def _widening(self, scores: Tensor, labels: Tensor) -> float:
        """How much larger the scores of new rows will be than those of rows that the hyperparameters were tuned on.

        With p parameters tuned on n rows, the log-likelihood of a row is p/2n too good if it was among them, p/2n too
        poor if it is new, and p/n too poor under a tuning on the other half. So new rows lie two thirds of the way
        from the first to the last, both of which can be measured.
        """
        solution, solver = self.solution, self.recipe.solver
        if len(labels) < 2 or not self.is_flattered:
            return 1.0
        half = Plan.of(solution.posterior, None, solver, folds=2).fold
        seen = unseen = 0.0
        for side in range(1 if len(labels) >= 2 * ENOUGH_ROWS else 2):
            other = fitting.condition(
                self.retune((half != side).nonzero()[:, 0]), solution.sample, solution.trust, solver
            )
            rows = labels[half[labels] == side]
            trust = solution.trust[rows].sqrt()  # gross errors are large either way, and would hide the difference
            seen += float(trust @ scores[rows].abs())
            unseen += float(trust @ other.scores()[rows].abs())
        return min((unseen / seen) ** (2 / 3), MOST_WIDENING) if unseen > seen > 0 else 1.0


def _labels(task: Any, relation: Any) -> Labels:
    labels, rows = Labels.infer(task), range(0 if relation is None else relation.num_tasks)
    return Labels(rows) if all(name in rows for name in labels.names) else labels


def _is_wide(y: Any) -> bool:
    shape = getattr(y, "shape", None)
    if shape is None:
        return isinstance(y, list | tuple) and len(y) > 0 and hasattr(y[0], "__len__") and not isinstance(y[0], str)
    return len(shape) == 2 and shape[1] > 1
