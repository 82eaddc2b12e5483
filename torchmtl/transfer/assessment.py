"""The report of a `TransferRegressor`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchmtl.data.groups import group_ids, named_groups
from torchmtl.kernels.inputs import SparseRows, dense_part
from torchmtl.multitask.holdout import Plan, Scaled
from torchmtl.multitask.regressor import MultiTaskRegressor
from torchmtl.multitask.tuning import Tuner
from torchmtl.report import Report, Residuals
from torchmtl.report.records import Curve, Curves, spread_sample
from torchmtl.risk.intervals import interval_multiplier
from torchmtl.transfer.averaging import Average
from torchmtl.transfer.sources import OurSources, View
from torchmtl.transfer.target import Target

if TYPE_CHECKING:
    from torchmtl.transfer.regressor import TransferRegressor

GROUP_FOLDS = 5
CURVE_STEPS = 150


@torch.inference_mode(False)
@torch.no_grad()
def transfer_report(model: TransferRegressor, groups: Any, name: str) -> Report:
    """See `TransferRegressor.report`."""
    (sources, target), place = model._fitted, model._fitted_state["place"]
    rows, ids = target.rows, _groups(model, groups)
    held_out, alone = _held_out(target, ids) if len(rows) > 1 else (rows.y * torch.nan,) * 2
    weight = rows.weight / place.bincount()
    residuals = Residuals(rows.y, rows.y - target.mean(target.view), held_out, alone, weight, ids)
    residuals = replace(residuals[place], groups=place if ids is None else ids[place])
    notes = [f"Column {column!r} was ignored: it is {reason}." for column, reason in model.ignored_columns_.items()]
    notes += [f"Target rows left out for having no label: {model.missing_labels_:,}."] * bool(model.missing_labels_)
    unit = "one target row at a time" if ids is None else f"whole groups (there are {len(ids.unique()):,})"
    return Report.of_target(
        residuals,
        name=name,
        method=f"Estimated RMSE is from holding out {unit}, with the model tuned again without them.",
        source_weights=model.source_weights_,
        curves=_curves(sources, target, name) if isinstance(sources, OurSources) else None,
        notes=notes,
    )


def _groups(model: TransferRegressor, groups: Any) -> Tensor | None:
    """An id for each distinct row."""
    if groups is None:
        return None
    (sources, target), state = model._fitted, model._fitted_state
    if isinstance(groups, str):
        ids = named_groups(groups, sources.schema, dense_part(target.view.x)).to(model.device)
    else:
        given = group_ids(groups, state["rows"]).to(model.device)[state["index"]]
        ids = given.new_zeros(len(target.rows)).scatter_reduce(0, state["place"], given, "amax")
    names, ids = ids.unique(return_inverse=True)
    if len(names) < 2:
        raise ValueError("groups has the same value on every labelled target row. At least two groups are needed.")
    return ids


def _held_out(target: Target, ids: Tensor | None) -> tuple[Tensor, Tensor]:
    """Residuals with and without the sources, from models that were not tuned on the row or its group."""
    members = (torch.zeros_like(target.rows.y),) * 2
    if target.shares[0] > 0:
        members = target.held_out_members if ids is None else _by_group(target, ids % GROUP_FOLDS)
    tuned = [_retuned(model, ids) for model in target.tuned]
    return target.shares @ torch.stack([members[0], *tuned]), tuned[-1] if tuned else members[1]


def _by_group(target: Target, folds: Tensor) -> tuple[Tensor, Tensor]:
    evidence, residuals = target.evidence, target.rows.y.repeat(2, 1)
    for fold in folds.unique():
        inside, rest = (mask.nonzero()[:, 0] for mask in (folds == fold, folds != fold))
        part = replace(evidence, view=evidence.view[rest], rows=evidence.rows[rest])
        batches = part.batches()
        for residual, alone in zip(residuals, (False, True), strict=True):
            residual[inside] -= Average.of(part, batches, alone=alone).mean(part, evidence.view[inside])
    return residuals[0], residuals[1]


def _retuned(model: MultiTaskRegressor, ids: Tensor | None) -> Tensor:
    solution, smooth = model._fitted.solution, model._fitted.scaler.smooth
    sample = replace(solution.sample, weight=solution.sample.weight * solution.trust)

    def learn(rows: Tensor) -> Scaled:
        tuned = Tuner(smooth).tune(sample[rows])
        return Scaled(tuned.problem(sample.points, sample.y, sample.weight), tuned.scale[sample.points.task])

    return Plan.of(solution.posterior, ids, model.solver).retuned(learn)


def _curves(sources: OurSources, target: Target, name: str) -> Curves | None:
    """The fit along the numeric feature that moves it most, with the others as in the most central labelled row."""
    x, schema = target.view.x, sources.schema
    raw = torch.cat([dense_part(x), dense_part(sources.reference)])
    others = {field["position"] for field in schema.fields if field["kind"] != "number"}
    low, high = raw.nan_to_num(torch.inf).amin(0), raw.nan_to_num(-torch.inf).amax(0)
    columns = [column for column, at in enumerate(schema.groups) if at not in others and low[column] < high[column]]
    if not columns or not sources.share_schema:
        return None
    central = (dense_part(target.evidence.scaling(x)).square().sum(1) + dense_part(x).isnan().sum(1)).argmin()

    def sweep(column: int, steps: int) -> View:
        rows = x[central.repeat(steps)]
        dense_part(rows)[:, column] = torch.lerp(low[column], high[column], torch.linspace(0, 1, steps).to(raw))
        return sources.view_encoded(rows)

    column = max(columns[:: len(columns) // 30 + 1], key=lambda column: target.mean(sweep(column, 9)).std().item())
    view = sweep(column, CURVE_STEPS)
    mean, reach = target.mean(view), interval_multiplier(target.scores, 0.9) * target.variance(view).sqrt()
    lone, shown = raw.shape[1] == 1 and not isinstance(x, SparseRows), spread_sample(len(x), 500)
    dots = (dense_part(x)[shown, 0], target.rows.y[shown]) if lone else ()
    curve = Curve(name, mean, mean - reach, mean + reach, *dots)
    remark = "" if lone else "other features held at typical values"
    return Curves(schema.names[column], dense_part(view.x)[:, column], [curve], remark)
