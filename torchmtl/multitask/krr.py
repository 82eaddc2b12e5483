"""Multi-task kernel ridge regression, exactly as its formula says."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from torchmtl.data.arguments import Arguments, column_values, resolve, task_labels
from torchmtl.data.arrays import is_trained
from torchmtl.data.rows import Observed, as_vector, count_rows, every_task, long_form, observed
from torchmtl.data.schema import Schema
from torchmtl.estimator import Estimator, frozen, snapshot
from torchmtl.kernels.covariance import Covariance, Points, summands
from torchmtl.kernels.inputs import as_inputs, inputs_from_state, inputs_state
from torchmtl.kernels.multitask import task_ids
from torchmtl.multitask.assessment import krr_report
from torchmtl.multitask.evaluation import krr_evaluation
from torchmtl.progress import stage
from torchmtl.report import BoundsTable, Report, StabilityTable
from torchmtl.rows import Rows
from torchmtl.solvers.choose import check_solver, restore, solution_state, solve
from torchmtl.solvers.dense import DensePosterior
from torchmtl.solvers.posterior import LeaveOneOut, Posterior, Problem
from torchmtl.validation.groups import group_ids, grouping


@dataclass(frozen=True)
class Conditioned:
    """A posterior that takes the same `X` and `task` as the estimator."""

    posterior: Posterior
    schema: Schema
    task_column: str | None = None

    def points(self, X: Any, task: Any) -> Points:
        problem = self.posterior.problem
        return _points(self.schema, X, task, problem.covariance.num_tasks, problem.y)

    def mean(self, X: Any, task: Any = None) -> Tensor:
        return self._ask(self.posterior.mean, X, task)

    @stage("variances")
    def variance(self, X: Any, task: Any = None) -> Tensor:
        """The Gaussian-process variance of the function, with the ridge read as the noise variance."""
        return self._ask(self.posterior.variance, X, task)

    def _ask(self, question: Callable[[Points], Tensor], X: Any, task: Any) -> Tensor:
        values = question(self.points(X, task := task_labels(X, task, self.task_column)))
        return values.reshape(-1, self.posterior.problem.covariance.num_tasks) if task is None else values

    def leave_one_out(self) -> LeaveOneOut:
        return self.posterior.leave_one_out()

    def log_evidence(self) -> Tensor:
        return self.posterior.log_evidence()


class MultiTaskKRR(Estimator[Conditioned]):
    """Minimises (1/m) Σ_i w_i (y_i - f_{t_i}(x_i))² + Σ_st Ω_st ⟨f_s, f_t⟩, where m = Σ w_i.

    With G_ij = M[t_i, t_j]·k(x_i, x_j) and M = Ω⁻¹, the solution is α = (G + diag(m/w))⁻¹y. Nothing is scaled, centred
    or tuned: for that, use `MultiTaskRegressor`. `fit` keeps the kernel's parameters as they are at that moment; to
    train them, use `condition`.

    Args:
        kernel: A `MultiTaskKernel`, or a sum of them.
        ridge: Replaces m: one number, or one per task.
        loss: "pooled" is the loss above. "per_task" sums the tasks' mean losses, so the ridge is each task's Σ w_i.
        solver: "auto" picks an exact solver from the data's structure and the free memory; see `solver_`. Or name one:
            "dense", "blocks" (independent tasks), "primal" (linear kernels), "kronecker" (tasks on the same inputs)
            or "conjugate" (iterative, with predictions checked to 1e-7 of the labels' size).
        dtype: "float64" or "float32", the precision of the solve.
    """

    def __init__(
        self,
        kernel: Kernel,
        ridge: Any = None,
        *,
        loss: Literal["pooled", "per_task"] = "pooled",
        solver: str = "auto",
        dtype: str | torch.dtype = "float64",
    ) -> None:
        super().__init__()
        self.num_tasks = summands(kernel)[0].relation.num_tasks
        if loss not in ("pooled", "per_task"):
            raise ValueError(f"loss must be 'pooled' or 'per_task', got {loss!r}.")
        if ridge is not None:
            if loss == "per_task":
                raise ValueError("loss='per_task' sets each task's ridge itself. Give either it or ridge.")
            values = torch.as_tensor(ridge, dtype=torch.float64).detach()
            if values.shape not in ((), (self.num_tasks,)) or not (values.isfinite() & (values > 0)).all():
                raise ValueError(f"ridge must be one number above 0, or {self.num_tasks} of them; got {ridge}.")
            ridge = ridge if isinstance(ridge, Tensor) else values.tolist()
        self.dtype = str(dtype).removeprefix("torch.")
        if self.dtype not in ("float64", "float32"):
            raise ValueError(f"dtype must be 'float64' or 'float32', got {dtype!r}.")
        self.kernel, self.ridge, self.loss, self.solver = kernel, ridge, loss, check_solver(solver)
        self._trained_on: Tensor | None = None  # the labels of the latest batch through which features were trained

    @torch.inference_mode(False)
    @torch.no_grad()
    @stage("fitting")
    def fit(self, X: Any, y: Any, task: Any = None, *, groups: Any = None, sample_weight: Any = None) -> Self:
        """Solve, and keep detached state. Rows whose label is NaN or whose weight is 0 are left out.

        Args:
            X: Shape (n, d): a tensor, array, sparse matrix or frame. The other arguments may name a frame's columns.
            y: Shape (n,) or, without `task`, shape (n, T) with column t holding task t.
            task: Integer ids from 0 to T-1, shape (n,), or one id for all rows.
            groups: The default for `report`, with a value for each row of X. It does not change the fit.
            sample_weight: Weight 2 is the same as repeating the row.
        """
        values = snapshot(copy.deepcopy(self.kernel).to(getattr(torch, self.dtype)))  # some kernels cannot mix two
        given = resolve(X, {"y": y, "task": task, "groups": groups, "sample_weight": sample_weight}, keep_all=True)
        schema, problem, rows = self._problem(frozen(self.kernel, values), given)
        grouped, cells = grouping(given, count_rows(X)), self.num_tasks if task is None else 1
        if groups is not None:
            grouped["ids"] = grouped["ids"][rows.index.cpu() // cells]
        posterior = solve(problem, self.solver, mean_only=True)
        state = {
            "kernel": values,
            "schema": schema.state(),
            "task_column": given.columns.get("task"),
            "grouping": grouped,
            "trained": is_trained(X) or self._was_trained_on(problem.y),
            "x": inputs_state(problem.points.x),
            "task": problem.points.task,
            "y": problem.y,
            "noise": problem.noise,
            "weight": rows.weight.to(problem.y),
            "missing": rows.missing,
            "solution": solution_state(posterior),
        }
        return self._store(state, Conditioned(posterior, schema, given.columns.get("task")))

    def condition(self, X: Any, y: Any, task: Any = None, *, sample_weight: Any = None) -> Conditioned:
        """A dense posterior that is differentiable in the data, the kernel's parameters and a tensor ridge.

        The estimator is left as it was.
        """
        given = resolve(X, {"y": y, "task": task, "sample_weight": sample_weight}, keep_all=True)
        schema, problem, _ = self._problem(self.kernel, given)
        if is_trained(X):
            self._trained_on = problem.y.detach()
        return Conditioned(DensePosterior(problem), schema, given.columns.get("task"))

    @stage("predicting")
    def forward(self, X: Any, task: Any = None) -> Tensor:
        return self._fitted.mean(X, task)

    def predict(self, X: Any, task: Any = None) -> Tensor:
        """f_task(X), shape (n,), or without `task` every task's, shape (n, T). Differentiable in `X`."""
        return self(X, task)

    @stage("holding out")
    def leave_one_out(self) -> Tensor:
        """For each row used in the fit, its label minus the fit to the other rows at the same ridge."""
        return self._fitted.leave_one_out().residual

    @stage("report")
    def report(self, groups: Any = None) -> Report:
        """Each task's risks at the kernel's present parameters, beside those with M cut down to its diagonal.

        `groups` has a value for each row used in the fit, and holds out whole groups in place of single rows.
        """
        return krr_report(self._fitted.posterior, self._fitted.schema, self._fitted_state, groups)

    @torch.no_grad()
    @stage("evaluating")
    def evaluate(self, X: Any, y: Any, task: Any = None, *, groups: Any = None, sample_weight: Any = None) -> Report:
        """`report`, with errors measured on rows that the model has not seen. The arguments are as in `fit`."""
        fitted, count = self._fitted, count_rows(X)
        groups = column_values(X, groups, self._fitted_state["grouping"]["column"])
        y, weight, _ = resolve(X, {"y": y, "sample_weight": sample_weight, "groups": groups}).values.values()
        points = fitted.points(X, task := task_labels(X, task, fitted.task_column))
        if task is None:
            y, weight = _unstack(y, weight, count, self.num_tasks)
        seen, like = observed(y, weight, len(points)), fitted.posterior.problem.y
        index = seen.index.to(self.device)
        rows = Rows(points.x[index], seen.y.to(like), seen.weight.to(like), points.task[index])
        ids = None if groups is None else group_ids(groups, count).to(index)[index // (len(points) // count)]
        return krr_evaluation(fitted.posterior, self._fitted_state, rows, ids, seen.missing)

    def bounds(self, *, label_bound: float | None = None, delta: float = 0.05, safe: bool = True) -> BoundsTable:
        """Bounds on true minus empirical risk, each holding with probability 1 - `delta`; see `torchmtl.risk`.

        Args:
            label_bound: B ≥ |y|. By default, the largest label seen.
            safe: False gives the papers' σ = 4B, which real fits can break.
        """
        problem, names = self._fitted.posterior.problem, range(self.num_tasks)
        return BoundsTable.of(problem, names, label_bound=label_bound, delta=delta, safe=safe)

    def stability(self, *, label_bound: float | None = None) -> StabilityTable:
        """The real largest change in loss from removing one row of each task, beside its safe bound."""
        return StabilityTable.of(self._fitted.posterior.problem, range(self.num_tasks), label_bound=label_bound)

    @property
    def posterior_(self) -> Conditioned:
        return self._fitted

    @property
    def solver_(self) -> str:
        """The solver that the fit used."""
        return self._fitted.posterior.name

    @property
    def missing_labels_(self) -> int:
        """How many rows were left out for having no label."""
        return self._fitted_state["missing"]

    def _was_trained_on(self, y: Tensor) -> bool:
        batch = getattr(self, "_trained_on", None)  # an estimator pickled by an earlier release has none
        return batch is not None and bool(torch.isin(batch.to(y), y).all())

    def _problem(self, kernel: Kernel, given: Arguments) -> tuple[Schema, Problem, Observed]:
        X, (y, task, weight) = given.X, (given.values[name] for name in ("y", "task", "sample_weight"))
        like = self._anchor.to(getattr(torch, self.dtype))
        schema = Schema.infer(X, keep_all=True)
        points = _points(schema, X, task, self.num_tasks, like)
        if task is None:
            y, weight = _unstack(y, weight, len(points) // self.num_tasks, self.num_tasks)
        rows = observed(y, weight, len(points))
        points, weight = points[rows.index.to(self.device)], rows.weight.to(like)
        if self.ridge is not None:
            ridge = torch.as_tensor(self.ridge, dtype=like.dtype, device=like.device)
        elif self.loss == "per_task":
            ridge = like.new_zeros(self.num_tasks).index_add(0, points.task, weight)
        else:
            ridge = weight.sum()
        noise = ridge.expand(self.num_tasks)[points.task] / weight
        return schema, Problem(Covariance.of(kernel, like.dtype), points, rows.y.to(like), noise), rows

    def _build(self, state: dict[str, Any]) -> Conditioned:
        covariance = Covariance.of(frozen(self.kernel, state["kernel"]), state["y"].dtype)
        problem = Problem(covariance, Points(inputs_from_state(state["x"]), state["task"]), state["y"], state["noise"])
        return Conditioned(
            restore(problem, state["solution"]), Schema.from_state(state["schema"]), state["task_column"]
        )


def _unstack(Y: Any, weight: Any, rows: int, num_tasks: int) -> tuple[Tensor, Tensor | None]:
    cells, ids = long_form(Y, rows, weight), list(range(num_tasks))
    if len(cells.labels) != num_tasks:
        raise ValueError(f"y has {len(cells.labels)} columns but the kernel has {num_tasks} tasks. Give each a column.")
    if cells.labels.names != ids and set(cells.labels.names) == set(ids):
        raise ValueError("The columns of y are named by task id but are out of order. Sort them: column t is task t.")
    return cells.y, cells.weight


def _points(schema: Schema, X: Any, task: Any, num_tasks: int, like: Tensor) -> Points:
    dense, sparse = schema.encode_complete(X, "MultiTaskRegressor")
    if task is None:
        row, ids = every_task(len(dense), num_tasks, like.device)
        return Points(as_inputs(dense.to(like), sparse)[row], ids)
    if getattr(task, "ndim", None) == 0 or isinstance(task, int | float):
        task = dense.new_full((len(dense),), float(task))
    ids = task_ids(as_vector(task, len(dense), "task"), num_tasks)
    return Points(as_inputs(dense.to(like), sparse), ids.to(like.device))
