"""The one `fit` that the papers' methods and their baselines share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from torchmtl.data.arguments import resolve
from torchmtl.data.labels import Labels
from torchmtl.data.rows import as_vector, count_rows, observed
from torchmtl.data.schema import Schema
from torchmtl.estimator import Estimator
from torchmtl.kernels.inputs import Inputs, as_inputs, stack
from torchmtl.progress import stage
from torchmtl.rows import Rows
from torchmtl.training.loggers import as_logger
from torchmtl.transfer.domains import SOLE_SOURCE, Domains, blaming, has_labels, source_arguments, target_rows

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger

State: TypeAlias = dict[str, Any]
Function: TypeAlias = Callable[[Inputs], Tensor]


class Fitted(NamedTuple):
    schema: Schema
    function: Function


class Transfer(Estimator[Fitted]):
    """A method is `_learn`, from rows to plain state, and `_function`, from that state to a predictor."""

    needs_labels: ClassVar[bool] = True

    def _learn(self, data: Domains, logger: Logger | None) -> State:
        raise NotImplementedError

    def _function(self, state: State) -> Function:
        raise NotImplementedError

    @stage("fitting")
    def fit(
        self,
        X_source: Any,
        y_source: Any,
        X_target: Any = None,
        y_target: Any = None,
        source: Any = None,
        X_unlabelled: Any = None,
        *,
        sample_weight: Any = None,
        source_sample_weight: Any = None,
        logger: Any = None,
    ) -> Self:
        """Learn the target's function. Rows of weight 0 and source rows without a label are left out.

        Args:
            X_source: Shape (m, d): a tensor, array, sparse matrix or frame.
            y_source: Shape (m,).
            X_target: Shape (n, d).
            y_target: Shape (n,). Rows where it is NaN count as unlabelled.
            source: A name for each source row. Methods for one source pool them.
            X_unlabelled: Further target inputs, which kernel mean matching and `OptDA` use.
            sample_weight: Of the target rows. Weight 2 is the same as repeating the row.
            source_sample_weight: Of the source rows.
            logger: A folder for TensorBoard, or a Lightning logger.
        """
        logger = as_logger(logger, for_trainer=True)
        schema, data = self._read(
            X_source, y_source, X_target, y_target, source, X_unlabelled, sample_weight, source_sample_weight
        )
        with torch.inference_mode(False), torch.no_grad():
            self._keep(schema, self._learn(data, logger))
        if logger is not None:
            risk = data.target.mean((data.target.y - self._fitted.function(data.target.x)).square())
            logger.log_metrics({"transfer/empirical_risk": risk.item()}, step=0)
            logger.finalize("success")
        return self

    def forward(self, X: Any) -> Tensor:
        return self._fitted.function(self._encode(self._fitted.schema, X))

    def predict(self, X: Any) -> Tensor:
        """The target's function at `X`, shape (n,), in the target labels' units."""
        return self(X)

    @property
    def _learned(self) -> State:
        return self._fitted_state["learned"]

    def _keep(self, schema: Schema, learned: State) -> Self:
        return self._store({"schema": schema.state(), "learned": learned})

    def _build(self, state: State) -> Fitted:
        return Fitted(Schema.from_state(state["schema"]), self._function(state["learned"]))

    def _encode(self, schema: Schema, X: Any) -> Inputs:
        dense, sparse = schema.encode_complete(X, "TransferRegressor")
        return as_inputs(dense.to(self.device), sparse)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _read(
        self,
        X_source: Any,
        y_source: Any,
        X_target: Any,
        y_target: Any,
        source: Any = None,
        X_unlabelled: Any = None,
        sample_weight: Any = None,
        source_sample_weight: Any = None,
    ) -> tuple[Schema, Domains]:
        X_source, y_source, source, source_sample_weight = source_arguments(
            X_source, y_source, source, source_sample_weight, keep_all=True, unwanted=[y_target, sample_weight]
        )
        with blaming("target"):
            X_target, values, *_ = resolve(X_target, {"y": y_target, "sample_weight": sample_weight})
            y_target, sample_weight = values.values()
        with blaming("source"):
            schema = Schema.infer(X_source, keep_all=True)
            x = self._encode(schema, X_source)
            rows = observed(y_source, source_sample_weight, len(x))
            index = rows.index.to(self.device)
            given = Rows.of_one_task(x[index], rows.y.to(self.device), rows.weight.to(self.device))
            source = SOLE_SOURCE if source is None else source
            labels = Labels.infer(source)
            ids = labels.encode(source, len(x)).to(self.device)[index]
        sources = {labels.names[at]: given[(ids == at).nonzero()[:, 0]].distinct()[0] for at in ids.unique().tolist()}
        target, unlabelled = self._read_target(schema, given[:0], X_target, y_target, sample_weight)
        if X_unlabelled is not None:
            with blaming("unlabelled"):
                unlabelled = stack(unlabelled, self._encode(schema, X_unlabelled))
        return schema, Domains(sources, target, unlabelled, given)

    def _read_target(self, schema: Schema, empty: Rows, X: Any, y: Any, weight: Any) -> tuple[Rows, Inputs]:
        rows = target_rows(X, y, weight, type(self).__name__) if self.needs_labels or has_labels(X, y) else None
        with blaming("target"):
            x = self._encode(schema, X) if X is not None and count_rows(X) else empty.x
        if rows is None:
            return empty, x
        target = Rows.of_one_task(x[rows.index.to(self.device)], rows.y.to(self.device), rows.weight.to(self.device))
        return target.distinct()[0], x[as_vector(y, len(x), "y").isnan().nonzero()[:, 0].to(self.device)]


def check_positive(value: Any, name: str) -> Any:
    """None, or `value` as a float above 0."""
    if value is not None and not 0 < float(value) < float("inf"):
        raise ValueError(f"{name} must be a finite number above 0, got {value!r}.")
    return None if value is None else float(value)


def check_choice(value: str, name: str, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value
