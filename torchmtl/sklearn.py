"""scikit-learn adapters for the two regressors, with the task as a column of X."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags, check_array, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

import torchmtl
from torchmtl.data.arguments import are_columns, column_values, resolve
from torchmtl.data.arrays import as_array, comes_from, is_frame, is_sparse
from torchmtl.data.labels import Labels
from torchmtl.data.names import find_columns, simplified
from torchmtl.data.rows import as_vector, count_rows, take
from torchmtl.gp.warp import WarpChoice

if TYPE_CHECKING:
    import pandas as pd


class _Adapter(RegressorMixin, BaseEstimator):
    """Splits the task column off X, and returns NumPy arrays. The fitted torchmtl estimator is `module_`."""

    task_column: Any
    time: str | int | Literal[False] | None
    module_: Any
    _columns: list[str]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "module_")

    def _split(self, X: Any, *, reset: bool) -> tuple[Any, Any]:
        """The features and the task labels. A frame stays a frame, so that its text and dates are encoded.

        Several task columns stay among the features, and their names stand for the labels.
        """
        if not reset:
            check_is_fitted(self)
            X = resolve(X, {}, unwanted=getattr(self, "_named", ())).X
        if not is_frame(X):
            X = X if is_sparse(X) else as_array(X, "X")
            X = check_array(X, accept_sparse="csr", dtype=None, ensure_all_finite=False, estimator=self)
        validate_data(self, X, reset=reset, skip_check_array=True)
        task, tasks = None, self._task_positions(X)
        left = [at for at in range(X.shape[1]) if at not in tasks]
        if len(tasks) > 1:
            from torchmtl.data.features.frames import as_frame

            if is_sparse(X):
                raise ValueError("Several task columns need a frame or a dense X. Give one column, or convert X.")
            X = as_frame(X) if reset else as_frame(X).set_axis(self._columns, axis=1)
            task = [X.columns[at] for at in tasks]
        elif tasks:
            cells = X.iloc if comes_from(X, "pandas") else X
            task, X = X[:, tasks].toarray()[:, 0] if is_sparse(X) else cells[:, tasks[0]], cells[:, left]
        if not is_frame(X):
            X = check_array(X, accept_sparse="csr", dtype=np.float64, ensure_all_finite="allow-nan", estimator=self)
        if reset:  # What the module calls the columns that it is given, and where in X each feature is.
            self._columns = list(map(str, X.columns)) if is_frame(X) else [f"x{at}" for at in range(X.shape[1])]
            self._features = {self._columns[at if len(tasks) > 1 else own]: at for own, at in enumerate(left)}
        return X, task

    def _task_positions(self, X: Any) -> list[int]:
        given = self.task_column
        columns = given if isinstance(given, list | tuple) else [] if given is None else [given]
        return [self._position(X, "task_column", column) for column in columns]

    def _position(self, X: Any, parameter: str, column: Any) -> int:
        """Of the column of X that this parameter names."""
        width = X.shape[1]
        if isinstance(column, str):
            if is_frame(X):
                names = [str(name) for name in X.columns]
                return names.index(find_columns([column], names, "X")[0])
            if column in getattr(self, "feature_names_in_", ()):
                return list(self.feature_names_in_).index(column)
            raise ValueError(
                f"{parameter} is {column!r}, but X has no column names. Give the column's position, or pass a frame; "
                "in a Pipeline, call set_output(transform='pandas')."
            )
        if not isinstance(column, Integral) or not -width <= int(column) < width:
            raise ValueError(f"{parameter} must be a name or a position among X's {width} columns, got {column!r}.")
        return int(column) % width

    def _time(self, X: Any) -> Any:
        """`time`, which refers to the user's X, as a position among the features that are left of it."""
        if self.time is None or isinstance(self.time, bool):
            return self.time
        X = X if is_frame(X) or is_sparse(X) else as_array(X, "X")
        at = self._position(X, "time", self.time)
        by_position = {position: name for name, position in self._features.items()}
        name = str(X.columns[at]) if is_frame(X) else by_position.get(at, "")
        if name not in self._features:
            raise ValueError(f"time={self.time!r} is the column of the tasks, labels or weights. Give a feature.")
        return self._columns.index(name)

    def _labelled(self, X: Any, y: Any, weight: Any, *, reset: bool = False) -> tuple[Any, Any, Any]:
        """The same three, checked, with the columns that `y` and `weight` name taken out of X."""
        arguments = resolve(X, {"y": y, "sample_weight": weight})
        if reset:
            self._named = list(arguments.columns.values())
        return arguments.X, self._labels(arguments.values["y"]), arguments.values["sample_weight"]

    def _labels(self, y: Any) -> Any:
        """A frame stays one, since its columns name the tasks."""
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        labels = check_array(y, ensure_2d=False, dtype=np.float64, ensure_all_finite="allow-nan", input_name="y")
        return y if is_frame(y) else labels

    def _ask(self, method: str, X: Any, **options: Any) -> Any:
        raise NotImplementedError

    @torch.no_grad()
    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predictions and, with `return_std`, the standard deviations of new labels about them."""
        mean = self._ask("predict", X).cpu().numpy()
        return (mean, self._ask("predict_std", X).cpu().numpy()) if return_std else mean

    @torch.no_grad()
    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of an interval for a new label at each row."""
        lower, upper = self._ask("predict_interval", X, coverage=coverage)
        return lower.cpu().numpy(), upper.cpu().numpy()

    @torch.no_grad()
    def predict_quantiles(self, X: Any, levels: Any = (0.05, 0.5, 0.95)) -> np.ndarray:
        """The values below which those shares of new labels lie. The shape is that of `predict`, then len(levels)."""
        return self._ask("predict_quantiles", X, levels=levels).cpu().numpy()

    def sample(self, X: Any, count: int = 1000, random_state: Any = None) -> np.ndarray:
        """Joint draws of new labels. The shape is `count`, then that of `predict`."""
        generator = torch.Generator().manual_seed(int(check_random_state(random_state).randint(2**31 - 1)))
        return self._ask("sample", X, count=count, generator=generator).cpu().numpy()

    def predict_totals(self, X: Any, by: Any = None, coverage: float = 0.9, levels: Any = ()) -> pd.DataFrame:
        """The sum of new labels, with its interval, for each value of `by`: a value per row, or columns' names."""
        named = [by] if isinstance(by, str) else by if are_columns(X, by) else []
        known = set(map(simplified, getattr(self, "feature_names_in_", ())))
        rest = resolve(X, {}, unwanted=[name for name in named if simplified(name) not in known]).X
        return self._ask("predict_totals", rest, by=column_values(X, by), coverage=coverage, levels=levels)

    def explain(self, X: Any) -> pd.DataFrame:
        """Each prediction as a sum, as the module gives it. An array's columns are x0, x1... by their place in X."""
        parts = self._ask("explain", X)
        moved = {name: f"x{at}" for name, at in self._features.items()}
        return parts if is_frame(X) else parts.rename(columns=lambda name: moved.get(name, name))

    def suggest(self, X_pool: Any, count: int = 1) -> np.ndarray:
        """The positions of the rows that are most worth labelling next, best first."""
        return self._ask("suggest", X_pool, count=count).cpu().numpy()

    def evaluate(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Any:
        """The `Report` of the errors on rows that the model has not seen. `groups` is a value per row."""
        X, y, sample_weight = self._labelled(X, y, sample_weight)
        return self._ask("evaluate", X, y=y, sample_weight=sample_weight, groups=groups)

    def update(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add labelled rows, with no tuning. It warns when a fresh `fit` is due; see `module_.refit_due_`."""
        X, y, sample_weight = self._labelled(X, y, sample_weight)
        self._ask("update", X, y=y, sample_weight=sample_weight)
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`fit` the first time, and `update` after that. So the first batch alone settles the hyperparameters."""
        return (self.update if self.__sklearn_is_fitted__() else self.fit)(X, y, sample_weight)

    @property
    def feature_importances_(self) -> np.ndarray:
        """A share for each column of X. They sum to 1, and are 0 for task columns and ignored ones."""
        check_is_fitted(self)
        shares = self.module_.feature_importances_
        if not shares.index.isin(self._columns).all():
            raise AttributeError("A model of a sparse X has no feature_importances_. Fit it on a dense X or a frame.")
        found = np.zeros(self.n_features_in_)
        found[list(self._features.values())] = shares.reindex(list(self._features), fill_value=0.0)
        return found / (found.sum() or 1)


class MultiTaskRegressor(_Adapter):
    """`torchmtl.MultiTaskRegressor` as a scikit-learn regressor.

    Args:
        task_column: The name or position of the column of X that holds the task labels, or a list of several, nested
            or crossed. With None, y is one task, or has a column per task.
        time: The name or position of the column of X that is the rows' time. None finds it, and False takes none.
        kernel, relation, solver, unknown_task, keep_columns, warp, keep_outliers: As in `torchmtl.MultiTaskRegressor`.
        device: Where to compute.
    """

    def __init__(
        self,
        task_column: str | int | Sequence[str | int] | None = None,
        *,
        time: str | int | Literal[False] | None = None,
        kernel: Any = None,
        relation: Any = None,
        solver: str = "auto",
        unknown_task: str = "error",
        keep_columns: bool = False,
        warp: WarpChoice = "auto",
        keep_outliers: bool = False,
        device: str = "cpu",
    ) -> None:
        self.task_column, self.kernel, self.relation, self.solver = task_column, kernel, relation, solver
        self.unknown_task, self.keep_columns, self.device = unknown_task, keep_columns, device
        self.time, self.warp, self.keep_outliers = time, warp, keep_outliers

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self.task_column is None
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Tune and solve. Rows whose label is NaN are left out."""
        rest, y, sample_weight = self._labelled(X, y, sample_weight, reset=True)
        features, task = self._split(rest, reset=True)
        options = {k: v for k, v in self.get_params(deep=False).items() if k not in ("task_column", "time", "device")}
        module, time = torchmtl.MultiTaskRegressor(**options).to(self.device), self._time(X)
        self.module_ = module.fit(features, y, task, time=time, sample_weight=sample_weight)
        return self

    def _ask(self, method: str, X: Any, **options: Any) -> Any:
        features, task = self._split(X, reset=False)
        return getattr(self.module_, method)(features, task=None if isinstance(task, list) else task, **options)


class TransferRegressor(_Adapter):
    """`torchmtl.TransferRegressor` as a scikit-learn regressor, on one table of source and target rows.

    A source's rows are predicted by that source's own fit. To score the target alone, keep them out of the test folds
    with `PredefinedSplit`. With neither source rows nor a `source_model`, it learns from the target's rows alone.

    Args:
        task_column: The name or position of the column of X that says where each row is from. With None, every row is
            the target's.
        target: The label of the target's rows in that column. Every other label is a source.
        time: The name or position of the column of X that is the rows' time. None finds it, and False takes none.
        source_model, solver, warp, keep_outliers: As in `torchmtl.TransferRegressor`. `clone` copies `source_model`,
            still fitted.
        device: Where to compute.

    Attributes:
        sources_: The labels of the sources that had rows.
    """

    def __init__(
        self,
        task_column: str | int | None = None,
        target: str | int | None = None,
        *,
        time: str | int | Literal[False] | None = None,
        source_model: Any = None,
        solver: str = "auto",
        warp: WarpChoice = "auto",
        keep_outliers: bool = False,
        device: str = "cpu",
    ) -> None:
        self.task_column, self.target = task_column, target
        self.source_model, self.solver, self.device = source_model, solver, device
        self.time, self.warp, self.keep_outliers = time, warp, keep_outliers

    def __sklearn_clone__(self) -> Self:
        return super().__sklearn_clone__().set_params(source_model=copy.deepcopy(self.source_model))

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the sources, then the target. Rows whose label is NaN are left out."""
        if (self.task_column is None) != (self.target is None):
            raise ValueError("Give task_column and target together: the column of labels, and the target's label.")
        if isinstance(self.task_column, list | tuple) and len(self.task_column) != 1:
            raise ValueError("A transfer takes one task_column, in which `target` is a label. Join the columns first.")
        rest, y, sample_weight = self._labelled(X, y, sample_weight, reset=True)
        features, task = self._split(rest, reset=True)
        count, time = count_rows(features), self._time(X)
        y = as_vector(y, count, "y")
        weight = torch.ones_like(y) if sample_weight is None else as_vector(sample_weight, count, "sample_weight").cpu()
        is_target = torch.ones_like(y, dtype=torch.bool)
        if task is not None:
            labels = Labels.infer(task)
            is_target = labels.encode(task, count) == labels.encode(self.target, 1)
        own, other = is_target.nonzero()[:, 0], (~is_target).nonzero()[:, 0]
        source_model = _no_source if self.source_model is None and not len(other) else self.source_model
        options: dict[str, Any] = {"solver": self.solver, "warp": self.warp, "keep_outliers": self.keep_outliers}
        module = torchmtl.TransferRegressor(source_model, **options).to(self.device)
        if len(other):
            rows = take(features, other), y[other], take(features, own), y[own], take(task, other)
            module.fit(*rows, time=time, sample_weight=weight[own], source_sample_weight=weight[other])
        else:
            module.fit_target(features, y, time=time, sample_weight=weight)
        self.sources_ = list(module.source_weights_) if len(other) else []
        self.module_ = module
        return self

    def _labels(self, y: Any) -> Any:
        labels = super()._labels(y)
        return labels if getattr(labels, "ndim", 2) == 1 else column_or_1d(labels, warn=True)

    def _ask(self, method: str, X: Any, **options: Any) -> Any:
        features, task = self._split(X, reset=False)
        labels, ask = Labels([self.target, *self.sources_]), getattr(self.module_, method)  # type: ignore[list-item]
        if task is None or not (side := labels.encode(task, count_rows(features))).any():
            named = {"name": str(self.target)} if method == "evaluate" and task is not None else {}
            return ask(features, **options, **named)
        if method != "predict":
            raise ValueError(f"{method} is for the target alone. Pass only the rows labelled {self.target!r}.")
        answer = ask(features)
        every = torch.column_stack([answer, self.module_.contents().sources.view(features).predictions])
        return every.gather(1, side.to(every.device)[:, None])[:, 0]


def _no_source(X: Any) -> np.ndarray:
    return np.zeros(count_rows(X))
