"""Explanations of a target's predictions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchmtl.kernels.inputs import Inputs, as_inputs, dense_part
from torchmtl.questions.explanation import Explainer, Owners, as_frame, distinct_name
from torchmtl.transfer.domains import SOLE_SOURCE, points
from torchmtl.transfer.fitted import FittedTransfer
from torchmtl.transfer.view import View

if TYPE_CHECKING:
    import pandas as pd


def explained(fitted: FittedTransfer, view: View, X: Any) -> pd.DataFrame:
    """See `TransferRegressor.explain`."""
    explainer, rows = target_explainer(fitted), points(_varied(fitted, view))
    typical = _viewed(fitted, explainer.typical_rows(rows.x, rows.task)[0][0])
    baseline, prediction = (fitted.adapted.distribution(each).mean() for each in (typical, view))
    effects = explainer.effects(rows.x, rows.task, prediction - baseline)
    return as_frame({"baseline": baseline.expand_as(prediction)}, explainer.owners.names, effects, X)


def target_explainer(fitted: FittedTransfer) -> Explainer:
    view = fitted.adapted.warped.view
    known, owners = _varied(fitted, view), Owners.of(fitted.sources.schema, view.x)
    if extra := dense_part(known).shape[1] - len(owners.dense):
        name = distinct_name(SOLE_SOURCE, owners.names)
        owners = Owners([*owners.names, name], owners.dense + [len(owners.names)] * extra, owners.sparse)
    return Explainer.of(owners, points(known), lambda x, _: fitted.adapted.distribution(_viewed(fitted, x)).mean())


def _beside(view: View) -> list[Tensor]:
    return [view.predictions, view.doubt, *view.scaled]


def _varied(fitted: FittedTransfer, view: View) -> Inputs:
    """The features and, if the sources cannot be asked about mixed rows, all that they said."""
    if fitted.sources.takes_encoded:
        return view.x
    return as_inputs(torch.cat([dense_part(view.x), *_beside(view)], 1), getattr(view.x, "sparse", None))


def _viewed(fitted: FittedTransfer, x: Inputs) -> View:
    """The inverse of `_varied`."""
    if fitted.sources.takes_encoded:
        return fitted.sources.view_encoded(x)
    like = fitted.adapted.warped.view
    widths = [part.shape[1] for part in (dense_part(like.x), *_beside(like))]
    dense, predictions, doubt, *scaled = dense_part(x).split(widths, 1)
    return View(as_inputs(dense, getattr(x, "sparse", None)), predictions, scaled, doubt)
