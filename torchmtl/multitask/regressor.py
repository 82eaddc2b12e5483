"""Multi-task regression with no settings to choose."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from torchmtl.data.arguments import resolve, task_labels
from torchmtl.data.features.scaling import FeatureScaler
from torchmtl.data.labels import Labels
from torchmtl.data.rows import count_rows, every_task, long_form, observed
from torchmtl.data.schema import Columns, Schema
from torchmtl.estimator import Estimator
from torchmtl.kernels.covariance import Points
from torchmtl.kernels.inputs import Inputs, as_inputs, dense_part, inputs_from_state, inputs_state
from torchmtl.kernels.multitask import MultiTaskKernel
from torchmtl.kernels.named import base_kernel
from torchmtl.kernels.relations import Relation
from torchmtl.multitask import fitting
from torchmtl.multitask.assessment import regressor_report
from torchmtl.multitask.calibration import Calibration
from torchmtl.multitask.fitting import Solution
from torchmtl.multitask.groups import grouping
from torchmtl.multitask.sample import Sample
from torchmtl.multitask.tuning import Tuner
from torchmtl.report import BoundsTable, Report, StabilityTable
from torchmtl.risk.intervals import check_coverage
from torchmtl.solvers.choose import check_solver, restore, solution_state
from torchmtl.solvers.merge import Groups

if TYPE_CHECKING:
    from lightning.fabric import Fabric
    from lightning.pytorch.loggers import Logger


@dataclass(frozen=True)
class Fitted:
    """Everything that a fit determines.

    Attributes:
        columns: The training rows' features before scaling.
        index: The position of each training row among those given to `fit`; for a wide y, among its cells.
        rows: How many rows, or cells, were given to `fit`.
    """

    schema: Schema
    labels: Labels
    scaler: FeatureScaler
    solution: Solution
    columns: Inputs
    index: Tensor
    rows: int

    def inputs(self, X: Any) -> Inputs:
        """The user's features, encoded and scaled."""
        return as_inputs(*self.scaler(self.schema.encode(X)))


class MultiTaskRegressor(Estimator[Fitted]):
    """Scales, encodes and tunes a Gaussian-process model of related tasks, and chooses its solver.

    Each task is a weighted share of functions common to all tasks, plus an offset function, a level and noise of its
    own. Everything is tuned by marginal likelihood, with each task's quantities shrunk towards common ones.

    Args:
        kernel: A GPyTorch kernel, or a name that `base_kernel` knows, in place of the default blend of Matérn, RBF
            and linear parts. It sees the standardised features. A copy of it is tuned.
        relation: Gives the task matrix, in place of the learned shares and offsets. Its rows follow the sorted task
            labels, or the labels themselves if they are integers below its size. A copy of it is tuned.
        solver: "auto" chooses from the data's structure and size; see `solver_`.
        unknown_task: Whether predicting for a task that was not fitted is an "error", or gives the "shared" function.
        keep_columns: Use even the columns of a frame that look like row numbers or identifiers.

    Example:
        >>> model = MultiTaskRegressor().fit(X, y, task)
        >>> model.predict(X_new, "site a")
    """

    def __init__(
        self,
        kernel: Kernel | str | None = None,
        relation: Relation | None = None,
        *,
        solver: str = "auto",
        unknown_task: Literal["error", "shared"] = "error",
        keep_columns: bool = False,
    ) -> None:
        super().__init__()
        if isinstance(kernel, MultiTaskKernel) or not isinstance(kernel, Kernel | str | None):
            raise TypeError("kernel must be a GPyTorch kernel on the features alone, or a name; pass M as relation.")
        if not isinstance(relation, Relation | None):
            raise TypeError("relation must be a torchmtl relation. Wrap a matrix in torchmtl.FixedRelation.")
        if unknown_task not in ("error", "shared"):
            raise ValueError(f"unknown_task must be 'error' or 'shared', got {unknown_task!r}.")
        self.kernel, self.relation, self.solver = kernel, relation, check_solver(solver)
        self.unknown_task, self.keep_columns = unknown_task, keep_columns
        self._templates()

    @torch.inference_mode(False)
    @torch.no_grad()
    def fit(
        self,
        X: Any,
        y: Any,
        task: Any = None,
        *,
        groups: Any = None,
        sample_weight: Any = None,
        logger: Logger | str | os.PathLike[str] | None = None,
        fabric: Fabric | None = None,
    ) -> Self:
        """Tune and solve. Rows whose label is NaN or whose weight is 0 are left out.

        Args:
            X: A tensor, array, sparse matrix, or pandas or polars frame. Missing values are allowed. With a frame, the
                next four may name columns, which are then not features.
            y: Shape (n,); or, without `task`, shape (n, T) with a column per task.
            task: A string or integer label per row. Without it, a y of shape (n,) is a single task.
            groups: The default for `report`. It does not change the fit.
            sample_weight: Each row's precision, relative to the others. Weight 2 is the same as repeating the row.
            logger: A folder for TensorBoard events, or a Lightning logger. By default nothing is written.
            fabric: A launched Fabric, whose ranks each pass all the rows and then share a large solve.
        """
        from torchmtl.training.distributed import join
        from torchmtl.training.driver import as_logger

        count, given = count_rows(X), {"y": y, "task": task, "groups": groups, "sample_weight": sample_weight}
        arguments = resolve(X, given, keep_all=self.keep_columns)
        X, (y, task, _, sample_weight) = arguments.X, arguments.values.values()
        wide, grouped = task is None and _is_wide(y), grouping(arguments, count)
        schema = Schema.infer(X, keep_all=self.keep_columns)
        if wide:
            row, ids, y, sample_weight, labels = long_form(y, count, sample_weight)
        else:
            labels = self._labels(0 if task is None else task)
            row, ids = torch.arange(count, device="cpu"), labels.encode(0 if task is None else task, count)
        if self.relation is not None and self.relation.num_tasks != len(labels):
            raise ValueError(
                f"The relation is for {self.relation.num_tasks} tasks, but the data has {len(labels)}. "
                f"Build it with num_tasks={len(labels)}, or label the tasks by its row numbers."
            )
        seen = observed(y, sample_weight, len(row))
        index, y, weight, row, ids = (t.detach().to(self.device) for t in (*seen[:3], row, ids))
        dense, sparse = schema.encode(X)
        raw = as_inputs(dense.detach().to(self.device), sparse)[row[index]]
        scaler = FeatureScaler.fit(_columns(raw), weight, keep_layout=self.kernel is not None)
        sample = Sample.of(Points(as_inputs(*scaler(_columns(raw))), ids[index]), y, weight, len(labels) + 1)
        tuner = Tuner(scaler.smooth, self._templates(), logger=as_logger(logger))
        team = join(fabric, self.device, [dense_part(raw), y, weight, sample.points.task])
        try:
            solution = fitting.fit(sample, tuner, self.solver, team)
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
            "index": index,
            "rows": len(row),
            "missing": seen.missing,
            "tuned": solution.tuned.state(),
            "solution": solution_state(solution.posterior),
        }
        return self._store(state, Fitted(schema, labels, scaler, solution, raw, index, len(row)))

    def forward(self, X: Any, task: Any = None) -> Tensor:
        points, shape = self._query(X, task)
        return self._fitted.solution.mean(points).reshape(shape)

    def predict(self, X: Any, task: Any = None) -> Tensor:
        """Predictions in y's units, shape (n,), differentiable in a tensor `X`.

        `task` is a label per row, one for all, or the name of a column; by default the column that `fit` was told.
        Without any, a model of several tasks, or of a wide y, gives shape (n, T) in the order of `tasks_`.
        """
        return self(X, task)

    def predict_std(self, X: Any, task: Any = None) -> Tensor:
        """The standard deviation of a new label about `predict`, noise included, calibrated on held-out rows."""
        points, shape = self._query(X, task)
        return Calibration.of(self).std(points).reshape(shape)

    def predict_interval(self, X: Any, task: Any = None, coverage: float = 0.9) -> tuple[Tensor, Tensor]:
        """(lower, upper), between which a share `coverage` of new labels lie. They part away from the data."""
        coverage, (points, shape) = check_coverage(coverage), self._query(X, task)
        lower, upper = Calibration.of(self).interval(points, coverage)
        return lower.reshape(shape), upper.reshape(shape)

    def report(self, groups: Any = None, *, feature: str | int | None = None) -> Report:
        """Each task's error to expect, with and without sharing, and a verdict. It costs a few fits.

        Args:
            groups: For rows that come in time order or in clusters: a value for each row given to `fit`, or the name
                of a feature. Whole groups are then held out; times are first cut into ten stretches.
            feature: The name or position of the feature to draw curves along. By default, the strongest.
        """
        return regressor_report(self, groups, feature)

    def bounds(self, *, delta: float = 0.05) -> BoundsTable:
        """Stability bounds on true minus empirical risk. Tuning voids their guarantee: use them only to compare."""
        solution = self._fitted.solution
        return BoundsTable.of(solution.posterior.problem, self.tasks_, solution.tuned.scale, delta=delta)

    def stability(self) -> StabilityTable:
        """The real largest change in loss from removing one row of each task, at fixed settings, beside its bound."""
        solution = self._fitted.solution
        return StabilityTable.of(solution.posterior.problem, self.tasks_, solution.tuned.scale)

    @property
    def tasks_(self) -> list[str | int]:
        """The task labels, in the order of every per-task result."""
        return list(self._fitted.labels.names)

    @property
    def solver_(self) -> str:
        """The solver that the fit used."""
        return self._fitted.solution.posterior.name

    @property
    def missing_labels_(self) -> int:
        """How many rows were left out for having no label."""
        return self._fitted_state["missing"]

    @property
    def ignored_columns_(self) -> dict[str, str]:
        """The columns of a frame that are not used, each with the reason."""
        return dict(self._fitted.schema.ignored)

    @property
    def schema_(self) -> Schema:
        """How each column is read and encoded."""
        return self._fitted.schema

    @property
    def outliers_(self) -> Tensor:
        """The positions of the rows (for a wide y, of its cells) that were down-weighted as gross errors."""
        return self._fitted.index[self._fitted.solution.trust < 1]

    @property
    def task_correlation_(self) -> Tensor:
        """The prior correlation between the tasks' functions, levels aside, shape (T, T)."""
        solution = self._fitted.solution
        return solution.tuned.model.task_correlation(solution.sample.points.x)[:-1, :-1]

    def _templates(self) -> dict[str, nn.Module]:
        kernel = base_kernel(self.kernel) if isinstance(self.kernel, str) else self.kernel
        parts = {"shared": kernel, "own": kernel, "relation": self.relation}
        return {name: part for name, part in parts.items() if part is not None}

    def _labels(self, task: Any) -> Labels:
        labels = Labels.infer(task)
        rows = range(0 if self.relation is None else self.relation.num_tasks)
        return Labels(rows) if all(name in rows for name in labels.names) else labels

    def _query(self, X: Any, task: Any) -> tuple[Points, tuple[int, ...]]:
        """The points that a prediction asks about, and the shape of its answer."""
        fitted = self._fitted
        task = task_labels(X, task, self._fitted_state.get("task_column"), fitted.labels.names)
        x, tasks = fitted.inputs(X), len(fitted.labels)
        if task is not None:
            ids = fitted.labels.encode(task, len(x), unknown=self.unknown_task)
            return Points(x, ids.to(self.device)), (len(x),)
        row, ids = every_task(len(x), tasks, self.device)
        return Points(x[row], ids), (len(x), tasks) if tasks > 1 or self._fitted_state["wide"] else (len(x),)

    def _build(self, state: dict[str, Any]) -> Fitted:
        labels, scaler, raw = Labels(state["labels"]), FeatureScaler(**state["scaler"]), inputs_from_state(state["x"])
        points = Points(as_inputs(*scaler(_columns(raw))), state["task"])
        groups, trust = Groups(*state["groups"]), state["trust"]
        sample = Sample(points, state["y"], state["weight"], groups, state["repeats"], len(labels) + 1)
        tuned = Tuner(scaler.smooth, self._templates()).restore(state["tuned"])
        posterior = restore(tuned.problem(points, sample.y, sample.weight * trust), state["solution"])
        solution = Solution(sample, trust, tuned, posterior)
        return Fitted(Schema.from_state(state["schema"]), labels, scaler, solution, raw, state["index"], state["rows"])


def _is_wide(y: Any) -> bool:
    shape = getattr(y, "shape", None)
    if shape is None:
        return isinstance(y, list | tuple) and len(y) > 0 and hasattr(y[0], "__len__") and not isinstance(y[0], str)
    return len(shape) == 2 and shape[1] > 1


def _columns(x: Inputs) -> Columns:
    return Columns(x, None) if isinstance(x, Tensor) else Columns(x.dense, x.sparse)
