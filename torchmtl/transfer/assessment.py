"""The report of a `TransferRegressor`."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchmtl.kernels.inputs import dense_part
from torchmtl.multitask.assessment import data_notes, refit_note, trained_note, unlabelled_note
from torchmtl.questions.evaluation import measured_report
from torchmtl.report import Report, Residuals, UseRisk, Variation
from torchmtl.risk.verdict import FEWEST_TO_COMPARE, NEGLIGIBLE
from torchmtl.transfer.adapted import Adapted
from torchmtl.transfer.curves import target_tracer
from torchmtl.transfer.explaining import target_explainer
from torchmtl.transfer.fitted import FittedTransfer
from torchmtl.transfer.labelled import Labelled
from torchmtl.transfer.target import FOLDS
from torchmtl.transfer.warped import Warped
from torchmtl.validation.distribution import Distribution
from torchmtl.validation.groups import given_groups, named_groups
from torchmtl.validation.holdout import Split
from torchmtl.validation.outcome import Outcome

DECISIVE_ODDS = 10.0  # a Bayes factor that, with any held-out gain, means "helped"
FEWEST_DATED = 12  # labels, for the last of them to be predicted from the first


@torch.inference_mode(False)
@torch.no_grad()
def transfer_report(fitted: FittedTransfer, groups: Any, feature: str | int | None, name: str) -> Report:
    """See `TransferRegressor.report`."""
    adapted, state, splits = fitted.adapted, fitted.state, _splits(fitted, groups)
    rows, split, sound = adapted.warped.rows, splits[0], state["trust"] > 0
    alone = (
        _refit(adapted, torch.ones_like(rows.y, dtype=torch.bool), alone=True) if _is_closed(adapted, split) else None
    )
    alone_warped = (
        alone.warped if alone else Warped.best(fitted.setting._replace(alone=True), adapted.warped.view, rows)
    )
    judged = len(rows) > 1 and not state["trained"]
    outcomes = [_outcome(adapted, split, alone=False) if judged else Outcome.untried(rows) for split in splits]
    residual = (_outcome(alone or adapted, split, alone=True) if judged else outcomes[0]).residual
    place = (sound.cumsum(0) - 1)[state["place"][sound[state["place"]]]]  # of each sound row given to `fit`
    trained = rows.y - adapted.distribution(adapted.warped.view).mean()
    residuals = Residuals(rows.y, trained, outcomes[0].residual, residual, rows.weight / place.bincount(), split.ids)
    notes = (
        data_notes(fitted.sources.schema, fitted.time_name, adapted.warped.warp)
        + trained_note(state)
        + refit_note(state)
    )
    notes += [f"Target rows left out for having no label: {state['missing']:,}."] * bool(state["missing"])
    if gross := len(fitted.outliers):
        notes.append(f"Target labels set aside as gross errors, in the fit and in the errors above: {gross:,}.")
    tracer = target_tracer(fitted, name)
    report = Report.of_target(
        residuals[place],
        name=name,
        method=f"Estimated RMSE is from holding out {_description(adapted, split)}, with the target's model tuned "
        "again each time.",
        uses=[UseRisk.of(split.use, *outcome, rows.weight) for split, outcome in zip(splits, outcomes, strict=True)],
        source_weights=fitted.source_weights(),
        curves=tracer and tracer.curves(feature),
        forecasts=tracer and tracer.forecasts(),
        importances=target_explainer(fitted).importances(),
        variation=Variation(*adapted.variation().tolist()),
        notes=notes,
    )
    return _judged(report, adapted.log_evidence - alone_warped.log_evidence, few=alone is not None)


def transfer_evaluation(fitted: FittedTransfer, given: Labelled, name: str) -> Report:
    """See `TransferRegressor.evaluate`."""
    adapted, known = fitted.adapted, fitted.adapted.warped.rows
    view, rows, groups = given.read(fitted.sources, known.y.device)
    alone = _refit(adapted, torch.ones_like(known.y, dtype=torch.bool), alone=True).distribution(view).mean()
    trained = known.labelled(known.y - adapted.distribution(adapted.warped.view).mean())
    notes = unlabelled_note(given.seen.missing) + refit_note(fitted.state)
    parts = {"source_weights": fitted.source_weights(), "notes": notes}
    return measured_report(rows, adapted.distribution(view), alone, trained, [name], groups, **parts)


def _judged(report: Report, log_odds: float, *, few: bool) -> Report:
    """The verdict "helped" needs the Bayes factor too: a blend of more models can gain with useless sources.

    With `few` labels that is enough: their held-out errors can hardly tell even a gain of a quarter.
    """
    line = report.overall
    if line.verdict == "helped" or (few and line.gain > NEGLIGIBLE and line.rows >= FEWEST_TO_COMPARE):
        line = line._replace(verdict="helped" if log_odds >= math.log(DECISIVE_ODDS) else "no clear difference")
    odds = "over 1,000" if log_odds > math.log(1000) else f"{math.exp(log_odds):,.1f}"
    note = f"The target's labels are {odds} times as probable with the sources as without; the verdict weighs this too."
    return replace(report, tasks=[line], overall=line, notes=[note, *report.notes])


def _splits(fitted: FittedTransfer, groups: Any) -> list[Split]:
    """Those that apply to the distinct sound rows, the headline first."""
    state, rows, time = fitted.state, fitted.adapted.warped.rows, fitted.setting.time
    ids = given_groups(groups, state["grouping"], state["rows"])
    if ids is not None:
        ids = ids.to(rows.task)[state["index"]]
        ids = ids.new_zeros(len(state["trust"])).scatter_reduce(0, state["place"], ids, "amax")[state["trust"] > 0]
    elif groups is not None:
        ids = named_groups(groups, fitted.sources.schema, dense_part(rows.x))
    grouped = None if ids is None else Split.by_group(rows, ids, folds=FOLDS)
    future = None if time is None or len(rows) < FEWEST_DATED else Split.by_time(rows, dense_part(rows.x)[:, time])
    first = (future, grouped) if groups is None else (grouped, future)
    return [split for split in (*first, Split.by_row(rows, FOLDS)) if split is not None]


def _is_closed(adapted: Adapted, split: Split) -> bool:
    """Whether the rows can be left out one at a time, with no refit."""
    return split.use == "rows" and not adapted.target.tuned and adapted.target.groups is None and len(split.ids) > 1


def _description(adapted: Adapted, split: Split) -> str:
    return replace(split, whole=not _is_closed(adapted, split) and len(split.ids) > 1).description()


def _outcome(adapted: Adapted, split: Split, *, alone: bool) -> Outcome:
    rows = adapted.warped.rows
    if _is_closed(adapted, split):
        return Outcome.of(rows, replace(split, fold=0 * split.fold), lambda *_: adapted.left_out())
    return Outcome.of(rows, split, partial(_predicted, adapted, alone=alone), intervals=not alone)


def _predicted(adapted: Adapted, train: Tensor, test: Tensor, *, alone: bool) -> Distribution:
    return _refit(adapted, train, alone=alone).distribution(adapted.warped.view[test.nonzero()[:, 0]])


def _refit(adapted: Adapted, train: Tensor, *, alone: bool) -> Adapted:
    warped, index, groups = adapted.warped, train.nonzero()[:, 0], adapted.target.groups
    best = Warped.best(warped.setting._replace(alone=alone), warped.view[index], warped.rows[index])
    return Adapted.fit(best, None if groups is None else groups[index])
