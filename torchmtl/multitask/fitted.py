"""A fit of the default multi-task model, apart from the `nn.Module` that holds it. Both regressors are built on it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from torchmtl.data.arguments import are_columns, column_name, resolve
from torchmtl.data.arrays import is_trained
from torchmtl.data.features.scaling import FeatureScaler
from torchmtl.data.features.time import find_time
from torchmtl.data.labels import Labels
from torchmtl.data.rows import Weighing, count_rows, is_wide, long_form, observed
from torchmtl.data.schema import Columns, Schema
from torchmtl.data.task_columns import TaskColumns
from torchmtl.gp.flattery import tune_and_check
from torchmtl.gp.model import Tuned
from torchmtl.gp.predictive import Predictive
from torchmtl.gp.solution import Solution
from torchmtl.gp.tuning import Tuner
from torchmtl.gp.warp import WarpChoice, check_labels
from torchmtl.kernels.covariance import Points
from torchmtl.kernels.inputs import Inputs, as_inputs, copied, dense_part, inputs_from_state, inputs_state, same_rows
from torchmtl.multitask.encoding import NEW_GROUP, Encoding
from torchmtl.multitask.unknowns import Unknowns
from torchmtl.questions.explanation import Explainer, Owners
from torchmtl.rows import Rows
from torchmtl.solvers.choose import solution_state
from torchmtl.solvers.team import ALONE, Team
from torchmtl.validation.distribution import Joint
from torchmtl.validation.drift import Drift
from torchmtl.validation.groups import grouping
from torchmtl.validation.outliers import Verdict, without_gross_errors

if TYPE_CHECKING:
    from lightning.fabric import Fabric
    from lightning.pytorch.loggers import Logger

_KEPT_ENTRIES = 2**22  # of the latest query


class Recipe(NamedTuple):
    """The settings of a fit. `templates` are a user's kernels and relation, by their names in `Model.parts`."""

    device: torch.device
    templates: dict[str, nn.Module] = {}
    solver: str = "auto"
    keep_columns: bool = False
    warp: WarpChoice = "auto"
    keep_outliers: bool = False


@dataclass(frozen=True)
class Fitted:
    """Everything that a fit determines.

    Attributes:
        state: Plain values, from which `restore` gives the rest.
        columns: The training rows' features before scaling.
        rows: The training rows. Those of `solution` lack the gross errors.
    """

    recipe: Recipe
    state: dict[str, Any]
    encoding: Encoding
    labels: Labels
    columns: Inputs
    rows: Rows
    solution: Solution
    _latest: list[tuple[Inputs, Tensor, Predictive]] = field(default_factory=list, init=False)

    @classmethod
    def learn(
        cls,
        recipe: Recipe,
        X: Any,
        y: Any,
        task: Any = None,
        *,
        time: Any = None,
        groups: Any = None,
        sample_weight: Any = None,
        logger: Logger | None = None,
        fabric: Fabric | None = None,
    ) -> Fitted:
        """See `MultiTaskRegressor.fit`."""
        count, given = count_rows(X), {"y": y, "task": task, "groups": groups, "sample_weight": sample_weight}
        time, trained, columns = column_name(X, time), is_trained(X), None
        if are_columns(X, task) and len(task) > 1:
            if isinstance(y, str) and y in task:
                raise ValueError("y and task must name different columns.")
            columns, X, given["task"] = TaskColumns.infer(X, task)
        elif are_columns(X, task):
            given["task"] = task[0]
        arguments = resolve(X, given, keep_all=recipe.keep_columns, kept=[time])
        X, (y, task, _, sample_weight) = arguments.X, arguments.values.values()
        wide, grouped = task is None and is_wide(y), grouping(arguments, count)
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
        check_labels(recipe.warp, seen.y)
        index, y, weight, row, ids = (t.detach().to(recipe.device) for t in (*seen[:3], row, ids))
        dense, sparse = schema.encode(X)
        raw, ids = as_inputs(dense.detach().to(recipe.device), sparse)[row[index]], ids[index]
        time, plain = find_time(schema, dense_part(raw), ids, time), "shared" in recipe.templates
        scaler = FeatureScaler.fit(Columns.of(raw), weight, time=time, keep_layout=plain)
        members = None if plain or grouped["ids"] is None else _within_tasks(grouped["ids"].to(ids)[row[index]], ids)
        encoding = Encoding(schema, scaler, time, members is not None, plain)
        rows, team = Rows(encoding(raw, members), y, weight, ids).normalised(), ALONE
        weighing = Weighing(float(rows.weight[0] / weight[0]), sample_weight is not None)
        if fabric is not None:
            from torchmtl.training.distributed import join

            team = join(fabric, recipe.device, [dense_part(raw), y, weight, ids])
        tuner = Tuner(encoding.layout, len(labels) + 1, recipe.templates, recipe.warp, logger=logger)
        try:
            solution, sound = _solve(rows, tuner, recipe, team)
        finally:
            tuner.logger = None  # the solution keeps the tuner, for solves of other rows
        state = {
            "schema": schema.state(),
            "labels": labels.names,
            "wide": wide,
            "task_column": arguments.columns.get("task"),
            "task_columns": columns and columns._asdict(),
            "grouping": grouped,
            "weighing": list(weighing),
            "trained": trained,
            "drift": list(Drift(len(y))),
            "tuned_tasks": len(labels),
            "scaler": scaler.state(),
            "time": time,
            "x": inputs_state(raw),
            "task": ids,
            "group": members,
            "y": y,
            "weight": rows.weight,
            "trust": sound.to(y),  # a factor on each weight
            "index": index,  # of each training row among the rows given to `fit`; for a wide y, among its cells
            "rows": len(row),
            "missing": seen.missing,
            "tuned": solution.tuned.state(),
            "solution": solution_state(solution.posterior),
            "calibration": None,
        }
        return cls(recipe, state, encoding, labels, raw, rows, solution)

    @classmethod
    def restore(cls, recipe: Recipe, state: dict[str, Any]) -> Fitted:
        labels, raw, group = Labels(state["labels"]), inputs_from_state(state["x"]), state["group"]
        schema, scaler = Schema.from_state(state["schema"]), FeatureScaler(**state["scaler"])
        encoding = Encoding(schema, scaler, state["time"], group is not None, "shared" in recipe.templates)
        rows = Rows(encoding(raw, group), state["y"], state["weight"], state["task"])
        tuned = Tuner(encoding.layout, len(labels) + 1, recipe.templates).restore(state["tuned"])
        solution = Solution.restore(tuned, rows.trusted(state["trust"]), state)
        return cls(recipe, state, encoding, labels, raw, rows, solution)

    def saved(self) -> dict[str, Any]:
        """`state` with the calibration, so that a loaded model has nothing to work out."""
        solution = self.solution
        return self.state | {
            "solution": solution_state(solution.posterior),
            "calibration": solution.calibration.state(),
        }

    @property
    def schema(self) -> Schema:
        return self.encoding.schema

    def read(self, X: Any) -> Inputs:
        """The user's features, encoded but not scaled."""
        dense, sparse = self.schema.encode(X)
        return as_inputs(dense.to(self.recipe.device), sparse)

    def predictive(self, raw: Inputs, task: Tensor, solution: Solution | None = None) -> Predictive:
        """For rows as `read` gives them, under this fit's solution or another of the same encoding.

        The latest answer is kept, since the intervals of some rows are usually asked for after their means.
        """
        reusable = solution is None and not dense_part(raw).requires_grad
        for before, tasks, answer in list(self._latest) if reusable else ():
            if torch.equal(task, tasks) and same_rows(raw, before):
                return answer
        raw, task = (copied(raw), task.clone()) if reusable else (raw, task)
        predictive = (solution or self.solution).predictive(Points(self.encoding(raw), task))
        predictive = predictive.plus(partial(self.unknowns.variance, raw))
        if reusable:
            self._latest[:] = [(raw, task, predictive)] * (dense_part(raw).numel() <= _KEPT_ENTRIES)
        return predictive

    def joint(self, raw: Inputs, task: Tensor, who: Tensor, groups: Tensor, solution: Solution | None = None) -> Joint:
        """The same for the rows together. `who` tells unseen tasks apart, and `groups` are ids of new groups."""
        points = Points(self.encoding(raw, NEW_GROUP - groups), task)
        return (solution or self.solution).joint(points, who, self.unknowns.variance(raw))

    @cached_property
    def explainer(self) -> Explainer:
        def function(raw: Inputs, task: Tensor) -> Tensor:
            return self.solution.predictive(Points(self.encoding(raw), task)).median()

        return Explainer.of(Owners.of(self.schema, self.columns), Points(self.columns, self.rows.task), function)

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def alone(self) -> Solution:
        """Of the model in which each task learns from its own rows."""
        rows = self.solution.rows
        if (rows.task == rows.task[0]).all():
            return self.solution
        return Solution.of(self.tuned_again(rows, share=False), rows, self.recipe.solver)

    def tuned_again(self, rows: Rows, *, share: bool) -> Tuned:
        """On some of the sound rows, with a warp that takes them all."""
        tuned = self.tuner(share=share).tune(rows, float(self.solution.rows.y.min()))
        return replace(tuned, widening=tuned.widening.clamp_min(self.solution.tuned.widening.min()))

    @cached_property
    def task_columns(self) -> TaskColumns | None:
        return self.state["task_columns"] and TaskColumns(**self.state["task_columns"])

    @cached_property
    def unknowns(self) -> Unknowns:
        def function(raw: Inputs, task: Tensor) -> Tensor:
            return self.solution.posterior.mean(Points(self.encoding(raw), task))

        return Unknowns(self.schema, self.columns, self.rows.task, function)

    @property
    def outliers(self) -> Tensor:
        return self.state["index"][self.state["trust"] < 1]

    @property
    def time_name(self) -> str | None:
        return None if self.encoding.time is None else self.schema.names[self.encoding.time]

    def task_correlation(self) -> Tensor:
        return self.solution.tuned.model.task_correlation(self.rows.x)[:-1, :-1]

    def tuner(self, *, share: bool = True) -> Tuner:
        return Tuner(self.encoding.layout, len(self.labels) + 1, self.recipe.templates, self.recipe.warp, share)


def _solve(rows: Rows, tuner: Tuner, recipe: Recipe, team: Team) -> tuple[Solution, Tensor]:
    """Tune and solve, without gross errors. Every choice is made by the team's first process."""

    def fit(kept: Tensor) -> Solution:
        sound = rows.trusted(kept)
        state = team.from_first(lambda: tune_and_check(tuner, sound, recipe.solver).state())
        return Solution.of(tuner.restore(state), sound, recipe.solver, team)

    def judge(solution: Solution, kept: Tensor) -> Verdict:
        return Verdict(*team.from_first(partial(judged, rows, solution, kept)))

    return without_gross_errors(rows, fit, None if recipe.keep_outliers else judge)


def judged(rows: Rows, solution: Solution, kept: Tensor) -> Verdict:
    """Of all the rows, by a solution that has the `kept` ones."""
    scores = torch.zeros_like(rows.y)
    if len(out := rows[(~kept).nonzero()[:, 0]]):
        scores[~kept] = solution.new_scores(out)
    own, pooled = (scores.masked_scatter(kept, solution.scores(pooled=pooled)) for pooled in (False, True))
    return Verdict.of(rows, own, pooled, many=not solution.posterior.exact)


def _within_tasks(groups: Tensor, task: Tensor) -> Tensor | None:
    """The groups, unless each task lies in one: its level then serves, and stays with it for new rows."""
    return groups if len((task * (groups.max() + 1) + groups).unique()) > len(task.unique()) else None


def _labels(task: Any, relation: Any) -> Labels:
    labels, rows = Labels.infer(task), range(0 if relation is None else relation.num_tasks)
    return Labels(rows) if all(name in rows for name in labels.names) else labels
