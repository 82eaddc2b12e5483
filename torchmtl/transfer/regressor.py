"""Transfer with no settings to choose."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor

from torchmtl.data.arguments import resolve
from torchmtl.data.rows import Observed, count_rows, take
from torchmtl.data.schema import Schema
from torchmtl.estimator import Estimator, NotFittedError
from torchmtl.multitask.fitted import Recipe
from torchmtl.multitask.regressor import MultiTaskRegressor, recipe_of
from torchmtl.risk.intervals import check_coverage
from torchmtl.solvers.choose import check_solver
from torchmtl.training.loggers import as_logger
from torchmtl.transfer.assessment import transfer_report
from torchmtl.transfer.components import Scaling
from torchmtl.transfer.domains import Sample, blaming, source_arguments, target_rows, thinned
from torchmtl.transfer.evidence import Evidence
from torchmtl.transfer.fitted import FittedTransfer
from torchmtl.transfer.outliers import trust
from torchmtl.transfer.sources import REFERENCE_ROWS, ForeignSource, OurSources, encode
from torchmtl.transfer.target import Target
from torchmtl.transfer.view import View
from torchmtl.validation.groups import grouping

if TYPE_CHECKING:
    from torchmtl.report import Report


class Labelled(NamedTuple):
    """The target's arguments, checked: its features, its usable rows, its groups, and the columns that were named."""

    X: Any
    seen: Observed
    grouping: dict[str, Any]
    named: list[str]


class TransferRegressor(Estimator[FittedTransfer]):
    """Learns a target from few labels and one or more sources, and ignores a source that does not help.

    Each source is fitted by a `MultiTaskRegressor`, giving f(x). The target is y = w(x)·f(x) + b(x), averaged by
    evidence over a fixed sample of smooth priors for w and b. Offset (w = 1), a source in other units or of the other
    sign, and the target alone (w = 0) are all among them. With more than 40 labels, models tuned on the target itself
    are stacked with that average.

    Args:
        source_model: A fitted model to use in place of source rows, through `fit_target`: a `MultiTaskRegressor`,
            each of whose tasks is a source, or any torch module, object with `predict`, or function from X to shape
            (n,) or (n, sources). It is never changed.
        solver: For the sources; see `MultiTaskRegressor`.
        keep_columns: Use even the columns of the source's frame that look like row numbers or identifiers.

    Example:
        >>> model = TransferRegressor().fit(X_source, y_source, X_target, y_target)
        >>> lower, upper = model.predict_interval(X_new)
    """

    def __init__(self, source_model: Any = None, *, solver: str = "auto", keep_columns: bool = False) -> None:
        super().__init__()
        if not (source_model is None or callable(source_model) or hasattr(source_model, "predict")):
            kind = type(source_model).__name__
            raise TypeError(f"source_model must be a fitted model or a function, got {kind}. Pass source rows to fit.")
        self.source_model, self.solver, self.keep_columns = source_model, check_solver(solver), keep_columns

    @torch.inference_mode(False)
    @torch.no_grad()
    def fit(
        self,
        X_source: Any,
        y_source: Any,
        X_target: Any,
        y_target: Any,
        source: Any = None,
        X_unlabelled: Any = None,
        *,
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
            groups: Of the target rows: the default for `report`. It does not change the fit.
            sample_weight: Each target row's precision, relative to the others. Weight 2 is the same as repeating it.
            source_sample_weight: The same for the source rows.
            logger: A folder for TensorBoard events, or a Lightning logger. By default nothing is written.
            fabric: A launched Fabric, whose ranks each pass all the rows and then share the solve of a large source.
        """
        if self.source_model is not None:
            raise ValueError("This TransferRegressor has a source_model, so it takes no source rows. Call fit_target.")
        target = self._target(X_target, y_target, groups, sample_weight)  # before the costly part
        X_source, y_source, source, source_sample_weight = source_arguments(
            X_source,
            y_source,
            source,
            source_sample_weight,
            keep_all=self.keep_columns,
            unwanted=[y_target, groups, sample_weight],
        )
        logger = as_logger(logger)
        with blaming("source"):
            sources = OurSources.fit(self._recipe(), X_source, y_source, source, source_sample_weight, logger, fabric)
        return self._fit_target(sources, target, X_unlabelled, logger)

    @torch.inference_mode(False)
    @torch.no_grad()
    def fit_target(
        self,
        X: Any,
        y: Any,
        X_unlabelled: Any = None,
        *,
        groups: Any = None,
        sample_weight: Any = None,
        logger: Any = None,
    ) -> Self:
        """Replace the target, and keep the fitted sources or `source_model`. The arguments are as in `fit`."""
        target = self._target(X, y, groups, sample_weight)
        sources, given = self._fitted.sources if self.is_fitted else None, self.source_model
        if isinstance(given, MultiTaskRegressor):
            is_current = isinstance(sources, OurSources) and sources.models[0] is given.contents()
            sources = sources if is_current else OurSources.adopt(given.contents())
        elif given is not None:
            sources = ForeignSource.adopt(given, target.X, self.device)
        if sources is None:
            raise NotFittedError("There is no source yet. Call fit first, or pass source_model= to the constructor.")
        return self._fit_target(sources, target, X_unlabelled, as_logger(logger))

    def _target(self, X: Any, y: Any, groups: Any, weight: Any) -> Labelled:
        with blaming("target"):
            given = resolve(X, {"y": y, "groups": groups, "sample_weight": weight})
        seen = target_rows(given.X, given.values["y"], given.values["sample_weight"], type(self).__name__)
        return Labelled(given.X, seen, grouping(given, count_rows(X)), list(given.columns.values()))

    def _fit_target(self, sources: OurSources | ForeignSource, given: Labelled, X_unlabelled: Any, logger: Any) -> Self:
        X, seen, count = given.X, given.seen, count_rows(given.X)
        with blaming("target"):
            view = sources.view(X if len(seen.index) == count else take(X, seen.index))
        rows, place = Sample(view.x, seen.y.to(self.device), seen.weight.to(self.device)).merged()
        view = view[place.new_empty(len(rows)).scatter_(0, place, torch.arange(len(place), device=self.device))]
        rows = replace(rows, weight=rows.weight / rows.weight.median())
        profile = sources.profile(view, rows.y)
        reference = profile.reference
        if X_unlabelled is not None:
            with blaming("unlabelled"):
                some = take(X_unlabelled, thinned(count_rows(X_unlabelled), REFERENCE_ROWS, torch.device("cpu")))
                reference = encode(sources.schema, some, self.device)
        scaling = Scaling.fit(rows, reference)
        trusted = trust(Evidence(view, rows, profile, scaling))
        target = Target.fit(view, replace(rows, weight=rows.weight * trusted), profile, scaling, logger)
        state = {
            "sources": sources.state,
            "target": target.state(),
            "index": seen.index.to(self.device),
            "place": place,
            "trust": trusted,
            "rows": count,
            "grouping": given.grouping,
            "named": given.named,
            "missing": seen.missing,
            "calibration": None,
        }
        if logger is not None:
            risk = rows.mean((rows.y - target.mean(view)).square())
            logger.log_metrics({"transfer/empirical_risk": risk.item()}, step=0)
            logger.finalize("success")
        return self._store(state, FittedTransfer(sources, target, state))

    def forward(self, X: Any) -> Tensor:
        return self._fitted.target.mean(self._view(X))

    def predict(self, X: Any) -> Tensor:
        """Predictions in the target's units, shape (n,), differentiable in a tensor `X`."""
        return self(X)

    def predict_std(self, X: Any) -> Tensor:
        """The standard deviation of a new label about its prediction, calibrated on held-out residuals."""
        target = self._fitted.target
        return target.calibration.std(target.variance(self._view(X)))

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Tensor, Tensor]:
        """(lower, upper), which hold a new label with probability `coverage`. They widen away from the labels."""
        return self._fitted.target.interval(coverage=check_coverage(coverage), view=self._view(X))

    def report(self, groups: Any = None, *, feature: str | int | None = None, name: str = "target") -> Report:
        """The target's risk with and without the sources, a verdict on whether they helped, and their weights.

        Args:
            groups: For rows that come in time order or in clusters: a value for each target row, or the name of a
                feature. Whole groups are then held out.
            feature: The name or position of the feature to draw the curve along. By default, the strongest.
            name: What the report calls the target.
        """
        return transfer_report(self._fitted, groups, feature, name)

    @property
    def source_weights_(self) -> dict[str | int, float]:
        """The share of the fit's variation that follows each source, by name. The rest is the target's own."""
        return self._fitted.source_weights()

    @property
    def outliers_(self) -> Tensor:
        """The positions of the target rows whose labels were down-weighted as gross errors."""
        return self._fitted.outliers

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

    def _view(self, X: Any) -> View:
        """A source of the user's is shown the columns that it saw in the fit."""
        return self._fitted.sources.view(resolve(X, {}, unwanted=self._fitted_state["named"]).X)

    def get_extra_state(self) -> dict[str, Any] | None:
        """With the calibration, so that a loaded model tunes nothing."""
        return self._state and self._state | {"calibration": list(self._fitted.target.calibration)}

    def _recipe(self) -> Recipe:
        if isinstance(self.source_model, MultiTaskRegressor):
            return recipe_of(self.source_model)
        return Recipe(self.device, solver=self.solver, keep_columns=self.keep_columns)

    def _build(self, state: dict[str, Any]) -> FittedTransfer:
        saved = state["sources"]
        ours = "models" in saved
        sources = (
            OurSources.restore(self._recipe(), saved) if ours else ForeignSource(self.source_model, saved, self.device)
        )
        return FittedTransfer(sources, Target.from_state(state["target"], sources.profile, state["calibration"]), state)
