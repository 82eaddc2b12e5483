"""Transfer with no settings to choose."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch import Tensor

from torchmtl.data.arguments import column_name, column_values, resolve
from torchmtl.data.arrays import is_trained
from torchmtl.data.features.time import find_time
from torchmtl.data.rows import count_rows, take
from torchmtl.data.schema import Schema
from torchmtl.estimator import Estimator, NotFittedError, refuse_tracing
from torchmtl.gp.warp import WarpChoice, check_warp
from torchmtl.kernels.inputs import dense_part, stack
from torchmtl.multitask.fitted import Recipe
from torchmtl.multitask.regressor import MultiTaskRegressor, recipe_of
from torchmtl.progress import stage
from torchmtl.questions.asked import Asked, new_groups
from torchmtl.questions.design import most_telling
from torchmtl.questions.draws import draws, totals
from torchmtl.questions.explanation import as_series
from torchmtl.risk.intervals import check_coverage, check_levels
from torchmtl.solvers.choose import check_solver
from torchmtl.training.loggers import as_logger
from torchmtl.transfer.assessment import transfer_evaluation, transfer_report
from torchmtl.transfer.domains import blaming, points, source_arguments, thinned
from torchmtl.transfer.explaining import explained, target_explainer
from torchmtl.transfer.fitted import FittedTransfer
from torchmtl.transfer.labelled import Labelled
from torchmtl.transfer.sources import REFERENCE_ROWS, ForeignSource, OurSources, encode
from torchmtl.transfer.updating import updated
from torchmtl.transfer.view import View
from torchmtl.transfer.warped import Setting
from torchmtl.validation.distribution import Distribution, interval
from torchmtl.validation.drift import Drift

if TYPE_CHECKING:
    import pandas as pd

    from torchmtl.report import Report


class TransferRegressor(Estimator[FittedTransfer]):
    """Learns a target from few labels and one or more sources, and ignores a source that does not help.

    The sources are the tasks of a `MultiTaskRegressor`, and each gives an f(x). On warped labels, the target is
    w(x)·f(x) + b(x), averaged by evidence over a fixed sample of smooth priors for w and b. Offset (w = 1), a source in
    other units or of the other sign, and the target alone (w = 0) are all among them. With several sources, so is the
    target as one more task of their model. With over 40 labels, models tuned on the target are stacked with those.

    Args:
        source_model: A fitted model to use in place of source rows, through `fit_target`: a `MultiTaskRegressor`,
            each of whose tasks is a source, or any torch module, object with `predict`, or function from X to shape
            (n,) or (n, sources). It is never changed.
        solver: For the sources; see `MultiTaskRegressor`.
        keep_columns: Use even the columns of the source's frame that look like row numbers or identifiers.
        warp, keep_outliers: For the sources and the target; see `MultiTaskRegressor`.

    Example:
        >>> model = TransferRegressor().fit(X_source, y_source, X_target, y_target)
        >>> lower, upper = model.predict_interval(X_new)
    """

    def __init__(
        self,
        source_model: Any = None,
        *,
        solver: str = "auto",
        keep_columns: bool = False,
        warp: WarpChoice = "auto",
        keep_outliers: bool = False,
    ) -> None:
        super().__init__()
        if not (source_model is None or callable(source_model) or hasattr(source_model, "predict")):
            kind = type(source_model).__name__
            raise TypeError(f"source_model must be a fitted model or a function, got {kind}. Pass source rows to fit.")
        self.source_model, self.solver, self.keep_columns = source_model, check_solver(solver), keep_columns
        self.warp, self.keep_outliers = check_warp(warp), keep_outliers

    @torch.inference_mode(False)
    @torch.no_grad()
    @stage("fitting")
    def fit(
        self,
        X_source: Any,
        y_source: Any,
        X_target: Any,
        y_target: Any,
        source: Any = None,
        X_unlabelled: Any = None,
        *,
        time: str | int | Literal[False] | None = None,
        groups: Any = None,
        sample_weight: Any = None,
        source_sample_weight: Any = None,
        logger: Any = None,
        fabric: Any = None,
    ) -> Self:
        """Fit the sources, then the target. Rows whose label is NaN or whose weight is 0 are left out.

        Args:
            X_source: A tensor, array, sparse matrix, or pandas or polars frame. Missing values are allowed. With
                frames, the labels, `source`, `groups` and the weights may name columns, which are then not features.
            y_source: Shape (m,).
            X_target: With the same columns.
            y_target: Shape (n,), with at least one label.
            source: A string or integer name for each source row, if there are several sources.
            X_unlabelled: Further target inputs. They only steady the scaling of the features.
            time: The feature that is the rows' time, as in `MultiTaskRegressor.fit`.
            groups: For target rows that come in batches or clusters, a value per row. The error bars and `report` are
                then for new groups.
            sample_weight: Each target row's precision, relative to the others. Weight 2 is the same as repeating it.
            source_sample_weight: The same for the source rows.
            logger: A folder for TensorBoard events, or a Lightning logger. By default nothing is written.
            fabric: A launched Fabric, whose ranks each pass all the rows and then share the solve of a large source.
        """
        if self.source_model is not None:
            raise ValueError("This TransferRegressor has a source_model, so it takes no source rows. Call fit_target.")
        time = column_name(X_source, time)
        target = Labelled.of(X_target, y_target, groups, sample_weight, time, self.warp)  # before the costly part
        X_source, y_source, source, source_sample_weight = source_arguments(
            X_source,
            y_source,
            source,
            source_sample_weight,
            keep_all=self.keep_columns,
            kept=[time],
            unwanted=[y_target, None if isinstance(groups, str) and groups == time else groups, sample_weight],
        )
        logger = as_logger(logger)
        with blaming("source"):
            options = {"time": time, "sample_weight": source_sample_weight, "logger": logger, "fabric": fabric}
            sources = OurSources.fit(self._recipe(), X_source, y_source, source, **options)
        return self._fit_target(sources, target, X_unlabelled, logger)

    @torch.inference_mode(False)
    @torch.no_grad()
    @stage("fitting")
    def fit_target(
        self,
        X: Any,
        y: Any,
        X_unlabelled: Any = None,
        *,
        time: str | int | Literal[False] | None = None,
        groups: Any = None,
        sample_weight: Any = None,
        logger: Any = None,
    ) -> Self:
        """Replace the target, and keep the fitted sources or `source_model`. The arguments are as in `fit`."""
        target = Labelled.of(X, y, groups, sample_weight, column_name(X, time), self.warp)
        sources, given = self._fitted.sources if self.is_fitted else None, self.source_model
        if isinstance(given, MultiTaskRegressor):
            is_current = isinstance(sources, OurSources) and sources.models[0] is given.contents()
            sources = sources if is_current else OurSources.adopt(given.contents())
        elif given is not None:
            sources = ForeignSource.adopt(given, target.X, self.device)
        if sources is None:
            raise NotFittedError("There is no source yet. Call fit first, or pass source_model= to the constructor.")
        return self._fit_target(sources, target, X_unlabelled, as_logger(logger))

    def _fit_target(self, sources: OurSources | ForeignSource, given: Labelled, X_unlabelled: Any, logger: Any) -> Self:
        view, rows, groups = given.read(sources, self.device)
        with blaming("target"):
            reference = sources.profile(view, rows.y, None).reference
            if isinstance(sources, OurSources) and given.time is None:
                time = sources.models[0].encoding.time
            else:
                every = points(stack(view.x, reference))
                time = find_time(sources.schema, dense_part(every.x), every.task, given.time)
        if X_unlabelled is not None:
            with blaming("unlabelled"):
                some = take(X_unlabelled, thinned(count_rows(X_unlabelled), REFERENCE_ROWS, torch.device("cpu")))
                reference = encode(sources.schema, some, self.device)
        fitted = FittedTransfer.learn(
            Setting(sources, reference, self.warp, time), view, rows, groups, self.keep_outliers
        )
        kept = {
            "index": given.seen.index.to(self.device),
            "rows": count_rows(given.X),
            "weighing": [*fitted.state["weighing"], given.weighted],
            "trained": is_trained(given.X),
            "drift": list(Drift(len(rows))),
            "grouping": given.grouping,
            "named": given.named,
            "missing": given.seen.missing,
        }
        fitted = fitted._replace(state=fitted.state | kept)
        if logger is not None:
            risk = rows.mean((rows.y - fitted.adapted.distribution(view).mean()).square())
            logger.log_metrics({"transfer/empirical_risk": risk.item()}, step=0)
            logger.finalize("success")
        return self._store(fitted.state, fitted)

    @torch.inference_mode(False)
    @torch.no_grad()
    @stage("updating")
    def update(self, X: Any, y: Any, *, groups: Any = None, sample_weight: Any = None) -> Self:
        """Add labelled rows of the target. The sources stay as they are, and so does whatever was tuned on the target.

        It warns when a fresh fit becomes due; see `refit_due_`. If it fails, the model is as it was.
        """
        fitted = updated(self._fitted, self._later_rows(X, y, groups, sample_weight, self.warp), self.keep_outliers)
        Drift(*fitted.state["drift"]).warn_after(Drift(*self._fitted_state["drift"]))
        return self._store(fitted.state, fitted)

    def _later_rows(self, X: Any, y: Any, groups: Any, weight: Any, warp: WarpChoice) -> Labelled:
        groups = column_values(X, groups, self._fitted_state["grouping"]["column"])
        given = Labelled.of(X, y, groups, weight, None, warp)
        return given._replace(X=self._features(given.X))

    @stage("predicting")
    def forward(self, X: Any) -> Tensor:
        return self._distribution(X).mean()

    def predict(self, X: Any) -> Tensor:
        """The mean of a new label, in the target's units, shape (n,), differentiable in a tensor `X`."""
        return self(X)

    @stage("error bars")
    def predict_std(self, X: Any) -> Tensor:
        """The standard deviation of a new label about its prediction, calibrated on held-out residuals."""
        return self._distribution(X).std()

    @stage("intervals")
    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Tensor, Tensor]:
        """(lower, upper), which hold a new label with probability `coverage`. They widen away from the labels."""
        return interval(coverage=check_coverage(coverage), distribution=self._distribution(X))

    @stage("quantiles")
    def predict_quantiles(self, X: Any, levels: Any = (0.05, 0.5, 0.95)) -> Tensor:
        """The values below which those shares of new labels lie, shape (n, len(levels))."""
        levels = check_levels(levels)
        return self._distribution(X).quantiles(levels)

    @stage("drawing")
    def sample(
        self, X: Any, count: int = 1000, generator: torch.Generator | None = None, *, groups: Any = None
    ) -> Tensor:
        """Joint draws of new labels, shape (count, n); see `MultiTaskRegressor.sample`."""
        return draws(self.asked(X, groups), count, generator)

    @stage("totals")
    def predict_totals(
        self, X: Any, by: Any = None, coverage: float = 0.9, levels: Any = (), groups: Any = None
    ) -> pd.DataFrame:
        """The sum of new labels for each value of `by`; see `MultiTaskRegressor.predict_totals`."""
        return totals(self.asked(X, groups), X, by, coverage, levels)

    @torch.no_grad()
    @stage("explaining")
    def explain(self, X: Any) -> pd.DataFrame:
        """Each prediction as a sum, in the target's units: "baseline", for a typical row, then a column per feature.

        A `source_model` of another library is looked into only if X is all numbers. Else it has a column, "source".
        """
        return explained(self._fitted, self._view(X), X)

    @stage("suggesting")
    def suggest(self, X_pool: Any, count: int = 1) -> Tensor:
        """The positions of the `count` rows whose labels, together, would most reduce the error over the whole pool."""
        return most_telling(self.asked(X_pool), count)

    @torch.inference_mode(False)
    @torch.no_grad()
    @stage("evaluating")
    def evaluate(
        self, X: Any, y: Any, *, groups: Any = None, sample_weight: Any = None, name: str = "target"
    ) -> Report:
        """`report`, with errors measured on target rows that the model has not seen."""
        return transfer_evaluation(self._fitted, self._later_rows(X, y, groups, sample_weight, False), name)

    @stage("report")
    def report(self, groups: Any = None, *, feature: str | int | None = None, name: str = "target") -> Report:
        """The target's risk with and without the sources, a verdict on whether they helped, and their weights.

        Args:
            groups: For rows that come in clusters: a value for each target row, or the name of a feature. Whole
                groups are then held out for the headline, in place of later times or single rows.
            feature: The name or position of the feature to draw the curve along. By default, the strongest.
            name: What the report calls the target.
        """
        return transfer_report(self._fitted, groups, feature, name)

    @property
    def source_weights_(self) -> dict[str | int, float]:
        """The share of the fit's variation that follows each source, by name. The rest is the target's own."""
        return self._fitted.source_weights()

    @property
    def feature_importances_(self) -> pd.Series:
        """By name, each feature's share in how much the columns of `explain` vary over the labelled rows."""
        return as_series(target_explainer(self._fitted).importances())

    @property
    def refit_due_(self) -> str | None:
        """Why `fit_target` on all the rows would now be better than the updates so far; None if it would not."""
        return Drift(*self._fitted_state["drift"]).reason

    @property
    def outliers_(self) -> Tensor:
        """The positions of the target rows whose labels were set aside as gross errors."""
        return self._fitted.outliers

    @property
    def time_(self) -> str | None:
        """The name of the feature that was taken as the time, if any was."""
        return self._fitted.time_name

    @property
    def warp_(self) -> float | None:
        """The Box-Cox power of the target's labels; None if they were left as they are."""
        return self._fitted.adapted.warped.warp.exponent

    @property
    def missing_labels_(self) -> int:
        """How many target rows were left out for having no label."""
        return self._fitted_state["missing"]

    @property
    def ignored_columns_(self) -> dict[str, str]:
        """The columns of a frame that are not used, each with the reason."""
        return dict(self._fitted.sources.schema.ignored)

    @property
    def schema_(self) -> Schema:
        """How each column is read and encoded."""
        return self._fitted.sources.schema

    def asked(self, X: Any, groups: Any = None) -> Asked:
        """Those rows, for other parts of torchmtl to ask about together."""
        view, adapted = self._view(X), self._fitted.adapted
        ids = new_groups(X, groups, self._fitted_state["grouping"]["column"], len(view)).to(self.device)
        return Asked(torch.zeros_like(ids), lambda rows: adapted.joint(view[rows], ids[rows]), (len(view),))

    def _distribution(self, X: Any) -> Distribution:
        return self._fitted.adapted.distribution(self._view(X))

    def _view(self, X: Any) -> View:
        refuse_tracing()
        return self._fitted.sources.view(self._features(X))

    def _features(self, X: Any) -> Any:
        """A source of the user's is shown the columns that it saw in the fit."""
        return resolve(X, {}, unwanted=self._fitted_state["named"]).X

    def get_extra_state(self) -> dict[str, Any] | None:
        """With the calibration, so that a loaded model has nothing to work out."""
        return self._state and self._fitted.saved()

    def _recipe(self) -> Recipe:
        if isinstance(self.source_model, MultiTaskRegressor):
            return recipe_of(self.source_model)
        return Recipe(self.device, {}, self.solver, self.keep_columns, self.warp, self.keep_outliers)

    def _build(self, state: dict[str, Any]) -> FittedTransfer:
        saved = state["sources"]
        ours = "models" in saved
        sources = (
            OurSources.restore(self._recipe(), saved) if ours else ForeignSource(self.source_model, saved, self.device)
        )
        return FittedTransfer.restore(sources, self.warp, state)
