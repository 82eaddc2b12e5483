"""Multi-task regression with no settings to choose."""

from __future__ import annotations

import copy
import os
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch import Tensor

from torchmtl.data.rows import as_vector, count_rows
from torchmtl.data.schema import Schema
from torchmtl.estimator import Estimator, refuse_tracing
from torchmtl.gp.predictive import Predictive
from torchmtl.gp.warp import WarpChoice, check_warp
from torchmtl.kernels.covariance import Points
from torchmtl.kernels.inputs import Inputs, dense_part
from torchmtl.kernels.relations import Relation
from torchmtl.multitask.assessment import regressor_report
from torchmtl.multitask.evaluation import regressor_evaluation
from torchmtl.multitask.fitted import Fitted, Recipe
from torchmtl.multitask.query import Labelled, Query
from torchmtl.multitask.updating import updated
from torchmtl.progress import stage
from torchmtl.questions.asked import Asked
from torchmtl.questions.design import most_telling
from torchmtl.questions.draws import draws, totals
from torchmtl.questions.explanation import as_series
from torchmtl.report import BoundsTable, Report, StabilityTable
from torchmtl.risk.intervals import check_coverage, check_levels
from torchmtl.solvers.choose import check_solver
from torchmtl.training.loggers import as_logger
from torchmtl.validation.distribution import interval
from torchmtl.validation.drift import Drift

if TYPE_CHECKING:
    import pandas as pd
    from gpytorch.kernels import Kernel
    from lightning.fabric import Fabric
    from lightning.pytorch.loggers import Logger


class MultiTaskRegressor(Estimator[Fitted]):
    """Scales, encodes and tunes a Gaussian-process model of related tasks, and chooses its solver.

    On warped labels, each task is a function common to all tasks, plus an offset function, a level and noise of its
    own. Everything is tuned by marginal likelihood, with each task's quantities shrunk towards common ones.

    Args:
        kernel: A GPyTorch kernel, or a name that `base_kernel` knows, in place of the default blend of Matérn, RBF
            and linear parts. It sees the standardised features. A copy of it is tuned.
        relation: Gives the task matrix, in place of the learned shares and offsets. Its rows follow the sorted task
            labels, or the labels themselves if they are integers below its size. A copy of it is tuned.
        solver: "auto" chooses from the data's structure and size; see `solver_`.
        unknown_task: Whether predicting for a task that was not fitted is an "error", or gives the "shared" function.
        keep_columns: Use even the columns of a frame that look like row numbers or identifiers.
        warp: "auto" learns a Box-Cox power for labels that are never negative. A number fixes it, such as 0 for the
            logarithm, and False leaves the labels as they are.
        keep_outliers: Use even the labels that look like gross errors; see `outliers_`.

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
        warp: WarpChoice = "auto",
        keep_outliers: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(relation, Relation | None):
            raise TypeError("relation must be a torchmtl relation. Wrap a matrix in torchmtl.FixedRelation.")
        if unknown_task not in ("error", "shared"):
            raise ValueError(f"unknown_task must be 'error' or 'shared', got {unknown_task!r}.")
        self.kernel, self.relation, self.solver = kernel, relation, check_solver(solver)
        self.unknown_task, self.keep_columns = unknown_task, keep_columns
        self.warp, self.keep_outliers = check_warp(warp), keep_outliers
        recipe_of(self)  # refuses a bad kernel

    @torch.inference_mode(False)
    @torch.no_grad()
    @stage("fitting")
    def fit(
        self,
        X: Any,
        y: Any,
        task: Any = None,
        *,
        time: str | int | Literal[False] | None = None,
        groups: Any = None,
        sample_weight: Any = None,
        logger: Logger | str | os.PathLike[str] | None = None,
        fabric: Fabric | None = None,
    ) -> Self:
        """Tune and solve. Rows whose label is NaN or whose weight is 0 are left out.

        Args:
            X: A tensor, array, sparse matrix, or pandas or polars frame. Missing values are allowed. With a frame, the
                labels, tasks, groups and weights may name columns, which are then not features.
            y: Shape (n,); or, without `task`, shape (n, T) with a column per task.
            task: A string or integer label per row. Without it, a y of shape (n,) is a single task. A list of columns
                makes their combination the task, and gives each an effect of its own.
            time: The name or position of the feature that is the rows' time. By default it is a date, or a number that
                plainly is a time; see `time_`. False takes none.
            groups: For rows that come in batches or clusters, a value per row. What a group's rows have in common is
                learned, and counts as error for new rows. `report` holds out whole groups.
            sample_weight: Each row's precision, relative to the others. Weight 2 is the same as repeating the row.
            logger: A folder for TensorBoard events, or a Lightning logger. By default nothing is written.
            fabric: A launched Fabric, whose ranks each pass all the rows and then share a large solve.
        """
        logger = as_logger(logger)
        options: dict[str, Any] = {"groups": groups, "sample_weight": sample_weight, "logger": logger, "fabric": fabric}
        fitted = Fitted.learn(recipe_of(self), X, y, task, time=time, **options)
        if logger is not None:
            logger.finalize("success")
        return self._store(fitted.state, fitted)

    @torch.inference_mode(False)
    @torch.no_grad()
    @stage("updating")
    def update(self, X: Any, y: Any, task: Any = None, *, groups: Any = None, sample_weight: Any = None) -> Self:
        """Add labelled rows, of known tasks or new ones, with no tuning. The arguments are as in `fit`.

        It warns when a fresh fit becomes due; see `refit_due_`. If it fails, the model is as it was.
        """
        fitted = updated(self._fitted, Labelled.of(self._fitted, X, y, task, groups, sample_weight))
        Drift(*fitted.state["drift"]).warn_after(Drift(*self._fitted_state["drift"]))
        return self._store(fitted.state, fitted)

    @stage("predicting")
    def forward(self, X: Any, task: Any = None) -> Tensor:
        predictive, shape = self._predictive(X, task)
        return predictive.mean().reshape(shape)

    def predict(self, X: Any, task: Any = None) -> Tensor:
        """The mean of a new label, in y's units, shape (n,), differentiable in a tensor `X`.

        `task` is a label per row, one for all, or the name of a column; by default the column that `fit` was told.
        Without any, a model of several tasks, or of a wide y, gives shape (n, T) in the order of `tasks_`.
        """
        return self(X, task)

    @stage("error bars")
    def predict_std(self, X: Any, task: Any = None) -> Tensor:
        """The standard deviation of a new label about `predict`, noise included, calibrated on held-out rows."""
        predictive, shape = self._predictive(X, task)
        return predictive.std().reshape(shape)

    @stage("intervals")
    def predict_interval(self, X: Any, task: Any = None, coverage: float = 0.9) -> tuple[Tensor, Tensor]:
        """(lower, upper), between which a share `coverage` of new labels lie. They part away from the data."""
        coverage, (predictive, shape) = check_coverage(coverage), self._predictive(X, task)
        lower, upper = interval(predictive, coverage)
        return lower.reshape(shape), upper.reshape(shape)

    @stage("quantiles")
    def predict_quantiles(self, X: Any, task: Any = None, levels: Any = (0.05, 0.5, 0.95)) -> Tensor:
        """The values below which those shares of new labels lie. The shape is that of `predict`, then len(levels)."""
        levels, (predictive, shape) = check_levels(levels), self._predictive(X, task)
        return predictive.quantiles(levels).reshape(*shape, -1)

    @stage("drawing")
    def sample(
        self,
        X: Any,
        task: Any = None,
        count: int = 1000,
        generator: torch.Generator | None = None,
        *,
        groups: Any = None,
    ) -> Tensor:
        """Joint draws of new labels, for totals, differences and risks. The shape is `count`, then that of `predict`.

        `groups` says which rows share a new group; by default the column that `fit` was told, and else none do.
        """
        return draws(self.asked(X, task, groups), count, generator)

    @stage("totals")
    def predict_totals(
        self, X: Any, task: Any = None, by: Any = None, coverage: float = 0.9, levels: Any = (), groups: Any = None
    ) -> pd.DataFrame:
        """The sum of new labels for each value of `by`: its rows, prediction, interval and any quantiles.

        `by` is a value per row, or one or more columns. Without it there is one total. The answer is always the same.
        """
        return totals(self.asked(X, task, groups), X, by, coverage, levels)

    @torch.no_grad()
    @stage("explaining")
    def explain(self, X: Any, task: Any = None) -> pd.DataFrame:
        """Each prediction as a sum, in y's units: "baseline", "task", then a column for each feature.

        The baseline is for a typical row, of median numbers and commonest categories, averaged over the tasks. "task"
        is what the row's task adds to it, and a feature's column is what its value adds in that task.
        """
        return self._query(X, task).explained(self._fitted, X)

    @stage("suggesting")
    def suggest(self, X_pool: Any, task: Any = None, count: int = 1) -> Tensor:
        """The positions of the `count` rows whose labels, together, would most reduce the error over the whole pool."""
        return most_telling(self.asked(X_pool, task), count)

    @torch.no_grad()
    @stage("evaluating")
    def evaluate(self, X: Any, y: Any, task: Any = None, *, groups: Any = None, sample_weight: Any = None) -> Report:
        """`report`, with errors measured on rows that the model has not seen. The arguments are as in `fit`."""
        given = Labelled.of(self._fitted, X, y, task, groups, sample_weight, self.unknown_task)
        return regressor_evaluation(self._fitted, given)

    @stage("report")
    def report(self, groups: Any = None, *, feature: str | int | None = None) -> Report:
        """Each task's error to expect, with and without sharing, a verdict, and each use's error. It costs some fits.

        Args:
            groups: For rows that come in clusters: a value for each row given to `fit`, or the name of a feature.
                Whole groups are then held out for the headline, in place of later times or single rows.
            feature: The name or position of the feature to draw curves along. By default, the strongest.
        """
        return regressor_report(self._fitted, groups, feature)

    def bounds(self, *, delta: float = 0.05) -> BoundsTable:
        """Stability bounds on true minus empirical risk. Tuning voids their guarantee: use them only to compare."""
        solution = self._fitted.solution
        return BoundsTable.of(solution.posterior.problem, self.tasks_, solution.tuned.warp.scale, delta=delta)

    @stage("stability")
    def stability(self) -> StabilityTable:
        """The real largest change in loss from removing one row of each task, at fixed settings, beside its bound."""
        solution = self._fitted.solution
        return StabilityTable.of(solution.posterior.problem, self.tasks_, solution.tuned.warp.scale)

    @property
    def tasks_(self) -> list[str | int]:
        """The task labels, in the order of every per-task result."""
        return list(self._fitted.labels.names)

    @property
    def task_columns_(self) -> list[str]:
        """The columns of a frame that gave the tasks, if `fit` was told any."""
        several, one = self._fitted.task_columns, self._fitted_state["task_column"]
        return list(several.names) if several else [] if one is None else [one]

    @property
    def feature_importances_(self) -> pd.Series:
        """By name, each feature's share in how much the columns of `explain` vary over the training rows."""
        return as_series(self._fitted.explainer.importances())

    @property
    def refit_due_(self) -> str | None:
        """Why a fresh `fit` on all the rows would now be better than the updates so far; None if it would not."""
        return Drift(*self._fitted_state["drift"]).reason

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
        """The positions of the rows (for a wide y, of its cells) that were set aside as gross errors."""
        return self._fitted.outliers

    @property
    def time_(self) -> str | None:
        """The name of the feature that was taken as the time, if any was."""
        return self._fitted.time_name

    @property
    def warp_(self) -> float | None:
        """The Box-Cox power of the labels; None if they were left as they are."""
        return self._fitted.solution.tuned.warp.exponent

    @property
    def task_correlation_(self) -> Tensor:
        """The prior correlation between the tasks' functions, levels aside, shape (T, T)."""
        return self._fitted.task_correlation()

    @property
    def kernel_(self) -> Kernel:
        """A new copy of the tuned covariance of `warp_labels`, for the rows that `transform` gives.

        With `prior_mean_` and `noise_at` it is the whole of an exact fit without groups. Of the cells solver's, it is
        the global part. After the last time, `predict` slows a rise that it would give in full.
        """
        from torchmtl.kernels.export import as_module

        tuned, tasks = self._fitted.solution.tuned, self._exported_tasks()
        _require_dense(self._fitted.columns)
        return as_module(tuned.model.covariance(), tasks, tuned.warp.scale[tasks])

    def transform(self, X: Any, task: Any = None) -> Tensor:
        """The encoded and scaled features, then the task's position in `tasks_`: a row for each entry of `predict`."""
        raw, ids, *_ = self._query(X, task)
        encoding = self._fitted.encoding
        return torch.column_stack([_require_dense(encoding(raw))[:, : encoding.layout.linear], ids])

    def warp_labels(self, y: Any, task: Any = None) -> Tensor:
        """Labels of shape (n,) on the scale where the model is Gaussian. They stay as they are if `warp_` is None."""
        y, ids = self._labels(y, task)
        if self.warp_ is not None and (y < 0).any():
            raise ValueError("This model's warp takes no negative labels. Fit it with warp=False if there can be any.")
        return self._fitted.solution.tuned.warp.bend(y, ids)

    def unwarp_labels(self, values: Any, task: Any = None) -> Tensor:
        """The inverse of `warp_labels`."""
        return self._fitted.solution.tuned.warp.unbend(*self._labels(values, task))

    @property
    def prior_mean_(self) -> Tensor:
        """Each task's mean of `warp_labels`, before it has labels."""
        return self._fitted.solution.tuned.warp.centre[self._exported_tasks()]

    @property
    def noise_(self) -> Tensor:
        """Each task's `noise_at` a row of average features."""
        tasks, like = self._exported_tasks(), dense_part(self._fitted.rows.x)
        return self._noise(Points(like.new_zeros(len(tasks), like.shape[1]), tasks))

    def noise_at(self, X: Any, task: Any = None) -> Tensor:
        """The noise variance of `warp_labels` at each row, for the median weight."""
        raw, ids, shape, _ = self._query(X, task)
        return self._noise(Points(self._fitted.encoding(raw), ids)).reshape(shape)

    @property
    def relation_(self) -> Relation | None:
        """A new copy of `relation` as it was tuned, or None without one. Only its matrix's proportions were used."""
        parts, twin = self._fitted.solution.tuned.model.parts, copy.deepcopy(self.relation)
        if twin is not None:
            twin.load_state_dict(parts["relation"].state_dict())
        return twin

    def get_extra_state(self) -> dict[str, Any] | None:
        """With the calibration, so that a loaded model has nothing to work out."""
        return self._state and self._fitted.saved()

    def _exported_tasks(self) -> Tensor:
        """One more than `tasks_` if an unknown task gets the shared function."""
        return torch.arange(len(self.tasks_) + (self.unknown_task == "shared"), device=self.device)

    def _noise(self, points: Points) -> Tensor:
        solution = self._fitted.solution
        return solution.noise(points) * solution.tuned.warp.scale[points.task].square()

    def _labels(self, y: Any, task: Any) -> tuple[Tensor, Tensor]:
        """As a vector, with their task ids."""
        labels, y = self._fitted.labels, as_vector(y, count_rows(y), "y").to(self.device)
        if task is None and len(labels) > 1:
            raise ValueError("Give task, with a label for each value or one for all.")
        return y, labels.encode(labels.names[0] if task is None else task, len(y), unknown=self.unknown_task).to(
            self.device
        )

    def _predictive(self, X: Any, task: Any) -> tuple[Predictive, tuple[int, ...]]:
        raw, ids, shape, _ = self._query(X, task)
        return self._fitted.predictive(raw, ids), shape

    def _query(self, X: Any, task: Any) -> Query:
        refuse_tracing()
        return Query.of(self._fitted, X, task, self.unknown_task)

    def asked(self, X: Any, task: Any = None, groups: Any = None) -> Asked:
        """Those rows, for other parts of torchmtl to ask about together."""
        return self._query(X, task).asked(self._fitted, X, groups)

    def _build(self, state: dict[str, Any]) -> Fitted:
        return Fitted.restore(recipe_of(self), state)


def recipe_of(model: MultiTaskRegressor) -> Recipe:
    """The model's present settings."""
    kernel = None if model.kernel is None else _as_kernel(model.kernel)
    parts = {"shared": kernel, "own": kernel, "relation": model.relation}
    templates = {name: part for name, part in parts.items() if part is not None}
    return Recipe(model.device, templates, model.solver, model.keep_columns, model.warp, model.keep_outliers)


def _as_kernel(kernel: Any) -> Kernel:
    from gpytorch.kernels import Kernel

    from torchmtl.kernels.multitask import MultiTaskKernel
    from torchmtl.kernels.named import base_kernel

    if isinstance(kernel, MultiTaskKernel) or not isinstance(kernel, Kernel | str):
        raise TypeError("kernel must be a GPyTorch kernel on the features alone, or a name; pass M as relation.")
    return base_kernel(kernel) if isinstance(kernel, str) else kernel


def _require_dense(x: Inputs) -> Tensor:
    if not isinstance(x, Tensor):
        raise ValueError(
            "This model has sparse features (text, a sparse X, or a category of over 50 levels), which GPyTorch's "
            "kernels do not take. Fit it on dense columns to use kernel_ or transform."
        )
    return x
