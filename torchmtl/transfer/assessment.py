"""The report of a `TransferRegressor`."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchmtl.kernels.inputs import SparseRows, dense_part
from torchmtl.multitask.curves import curve_columns
from torchmtl.multitask.fitted import Fitted
from torchmtl.report import Report, Residuals
from torchmtl.report.records import Curve, Curves, spread_sample
from torchmtl.risk.verdict import FEWEST_TO_COMPARE, NEGLIGIBLE
from torchmtl.transfer.average import Average
from torchmtl.transfer.evidence import Evidence
from torchmtl.transfer.fitted import FittedTransfer
from torchmtl.transfer.sources import OurSources
from torchmtl.transfer.target import Target
from torchmtl.transfer.view import View
from torchmtl.validation.groups import given_groups, named_groups
from torchmtl.validation.holdout import Plan

GROUP_FOLDS = 5
DECISIVE_ODDS = 10.0  # a Bayes factor that, with any held-out gain, means "helped"
CURVE_STEPS = 150


@torch.inference_mode(False)
@torch.no_grad()
def transfer_report(fitted: FittedTransfer, groups: Any, feature: str | int | None, name: str) -> Report:
    """See `TransferRegressor.report`."""
    (sources, target, state), place = fitted, fitted.state["place"]
    rows, ids = target.rows, _groups(fitted, groups)
    held_out, alone, log_odds = _held_out(target, ids)
    weight = rows.weight / place.bincount()
    residuals = Residuals(rows.y, rows.y - target.mean(target.view), held_out, alone, weight, ids)
    residuals = replace(residuals[place], groups=place if ids is None else ids[place])
    notes = [f"Column {column!r} was ignored: it is {reason}." for column, reason in sources.schema.ignored.items()]
    notes += [f"Target rows left out for having no label: {state['missing']:,}."] * bool(state["missing"])
    if gross := len(fitted.outliers):
        notes.append(f"Target labels down-weighted as gross errors, in the fit and in the errors above: {gross:,}.")
    unit = "one target row at a time" if ids is None else f"whole groups (there are {len(ids.unique()):,})"
    report = Report.of_target(
        residuals,
        name=name,
        method=f"Estimated RMSE is from holding out {unit}, with the model tuned again without them.",
        source_weights=fitted.source_weights(),
        curves=_curves(sources, target, feature, name) if isinstance(sources, OurSources) else None,
        notes=notes,
    )
    return report if log_odds is None else _judged(report, log_odds)


def _judged(report: Report, log_odds: float) -> Report:
    """Let the Bayes factor settle "helped": a few held-out errors alone can hardly tell even a gain of a quarter."""
    line = report.overall
    if line.gain > NEGLIGIBLE and line.rows >= FEWEST_TO_COMPARE:
        line = line._replace(verdict="helped" if log_odds >= math.log(DECISIVE_ODDS) else "no clear difference")
    odds = "over 1,000" if log_odds > math.log(1000) else f"{math.exp(log_odds):,.1f}"
    note = f"The target's labels are {odds} times as probable with the sources as without; the verdict weighs this too."
    return replace(report, tasks=[line], overall=line, notes=[note, *report.notes])


def _groups(fitted: FittedTransfer, groups: Any) -> Tensor | None:
    """An id for each distinct row."""
    (sources, target, state), device = fitted, fitted.target.rows.y.device
    if (given := given_groups(groups, state["grouping"], state["rows"])) is not None:
        given = given.to(device)[state["index"]]
        ids = given.new_zeros(len(target.rows)).scatter_reduce(0, state["place"], given, "amax")
    elif groups is not None:
        ids = named_groups(groups, sources.schema, dense_part(target.view.x)).to(device)
    else:
        return None
    names, ids = ids.unique(return_inverse=True)
    if len(names) < 2:
        raise ValueError("groups has the same value on every labelled target row. At least two groups are needed.")
    return ids


def _held_out(target: Target, ids: Tensor | None) -> tuple[Tensor, Tensor, float | None]:
    """Residuals with and without the sources, from models that were not tuned on the row or its group.

    For few independent rows, also the log of the Bayes factor between the two.
    """
    evidence, unknown = target.evidence, torch.full_like(target.rows.y, math.nan)
    if len(unknown) == 1:
        return unknown, unknown, None
    if target.tuned:
        parts = [_retuned(model, ids) for model in target.tuned]
        if target.shares[0] > 0:
            parts.insert(0, target.held_out_members.residual if ids is None else _by_group(evidence, ids))
        return target.shares[-len(parts) :] @ torch.stack(parts), parts[-1], None
    if ids is not None:
        return _by_group(evidence, ids), _by_group(replace(evidence, alone=True), ids), None
    shared, alone = target.held_out_members, replace(evidence, alone=True).held_out()
    return shared.residual, alone.residual, shared.log_evidence - alone.log_evidence


def _by_group(evidence: Evidence, ids: Tensor) -> Tensor:
    folds, residual = ids % GROUP_FOLDS, evidence.rows.y.clone()
    for fold in folds.unique():
        inside, rest = (mask.nonzero()[:, 0] for mask in (folds == fold, folds != fold))
        part = evidence[rest]
        residual[inside] -= Average.fit(part).mean(part, evidence.view[inside]).total
    return residual


def _retuned(model: Fitted, ids: Tensor | None) -> Tensor:
    return model.held_out(Plan.of(model.solution.posterior, ids, model.recipe.solver))[0]


def _curves(sources: OurSources, target: Target, feature: str | int | None, name: str) -> Curves | None:
    """The fit along the numeric feature that moves it most, with the others as in the most central labelled row."""
    x, schema = target.view.x, sources.schema
    raw = torch.cat([dense_part(x), dense_part(sources.reference)])
    low, high = raw.nan_to_num(torch.inf).amin(0), raw.nan_to_num(-torch.inf).amax(0)
    if not sources.share_schema or not (columns := curve_columns(sources.models[0], feature)):
        return None
    central = (dense_part(target.evidence.scaling(x)).square().sum(1) + dense_part(x).isnan().sum(1)).argmin()

    def sweep(column: int, steps: int) -> View:
        rows = x[central.repeat(steps)]
        dense_part(rows)[:, column] = torch.lerp(low[column], high[column], torch.linspace(0, 1, steps).to(raw))
        return sources.view_encoded(rows)

    column = max(columns[:: len(columns) // 30 + 1], key=lambda column: target.mean(sweep(column, 9)).std().item())
    view = sweep(column, CURVE_STEPS)
    lone, shown = raw.shape[1] == 1 and not isinstance(x, SparseRows), spread_sample(len(x), 500)
    dots = (dense_part(x)[shown, 0], target.rows.y[shown]) if lone else ()
    curve = Curve(name, target.mean(view), *target.interval(view, 0.9), *dots)
    remark = "" if lone else "other features held at typical values"
    return Curves(schema.names[column], dense_part(view.x)[:, column], [curve], remark)
