"""Gross errors in the labels, for both regressors: isolated values that the tail of the others cannot explain."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from scipy.special import betainc
from torch import Tensor

from torchmtl.kernels.inputs import dense_part
from torchmtl.rows import Rows

CHANCE = 0.01  # that the tail of the other scores would reach as far
FAR, _FAR_DEVIATIONS = 7.5, 5.0  # times the median score; and the same in standard deviations of a normal one
HARM = 0.2  # extreme labels are left alone unless they hold this share of the squared scores
_TAIL = 30  # the most scores that show how the tail thins out
_NORMAL_TAIL = (4, 0.3)  # a normal tail counts as so many scores, with that mean spacing
_ROUNDS = 4

Model = TypeVar("Model")


def without_gross_errors(
    rows: Rows, fit: Callable[[Tensor], Model], judge: Callable[[Model, Tensor], Verdict] | None
) -> tuple[Model, Tensor]:
    """The model of the sound rows, and which they are.

    In a fit, a gross error inflates the noise and its neighbours' residuals. So suspects are left out on trial, and
    come back unless they are gross under the fit without them.

    Args:
        fit: From a mask of the rows.
        judge: From a model and its mask. None keeps every row.
    """
    kept = every = torch.ones_like(rows.y, dtype=torch.bool)
    if judge is None:
        return fit(every), every
    odd = _odd_labels(rows)
    if not (rows.y - rows.y.median()).abs().median():  # mostly one value: beside its residuals, all else looks gross
        return fit(~odd), ~odd
    model = plain = fit(every)
    tried = ~every
    for left in reversed(range(_ROUNDS)):
        gross, suspect = judge(model, kept)
        trial = (suspect | odd) & ~tried & bool(left and (kept.all() or gross.any()))
        sound, tried = ~(gross | trial), tried | trial
        if sound.all():
            return plain, every
        if (sound == kept).all():
            break
        model, kept = fit(sound), sound
    return model, kept


def gross_among_new(
    rows: Rows, scores: Tensor, fit: Callable[[Rows], Model], judge: Callable[[Rows, Model, Tensor], Verdict] | None
) -> tuple[Model, Tensor]:
    """The same for an update: the model, and which of the last rows are sound. The others stay.

    `scores` are those rows' under the model before it. If none is far, nothing need be judged.
    """
    if judge is None or scores.abs().max() < _FAR_DEVIATIONS:
        return fit(rows), torch.ones_like(scores, dtype=torch.bool)
    model, sound = without_gross_errors(rows, lambda kept: fit(rows.trusted(kept)), partial(judge, rows))
    if not (earlier := sound[: -len(scores)]).all():
        earlier.fill_(True)
        model = fit(rows.trusted(sound))
    return model, sound[-len(scores) :]


class Verdict(NamedTuple):
    """Masks of the rows."""

    gross: Tensor
    suspect: Tensor

    @classmethod
    def of(cls, rows: Rows, scores: Tensor, pooled: Tensor, *, many: bool = False) -> Verdict:
        """From held-out residuals over their standard deviations, and the same with one noise for all rows.

        Among `many` rows some are always far, and too few to bend the fit: only those beyond the tail are suspect.
        """
        return cls(_extreme(rows, scores, _beyond_tail), _extreme(rows, pooled, _beyond_tail if many else _far))


def _odd_labels(rows: Rows) -> Tensor:
    """By their distance from their task's median. A fit can hide many errors in one task as that task's noise."""
    order = rows.y.argsort()
    order, counts = order[rows.task[order].argsort(stable=True)], rows.task.bincount()
    apart = rows.y - rows.y[order[(counts.cumsum(0) - counts + (counts - 1) // 2)[rows.task]]]
    odd, some = apart != 0, apart.nonzero()[:, 0]
    return odd.index_put((some,), _extreme(rows[some], apart[some], _beyond_tail)) if len(some) else odd


def _extreme(rows: Rows, scores: Tensor, rule: Callable[[Tensor], Tensor]) -> Tensor:
    """The rows that the rule finds among the scores' sizes, if they are isolated and harmful. Copies count once."""
    ids, place = rows.label_ids.unique(return_inverse=True)
    scores, task = scores[ids].nan_to_num(-torch.inf).clamp(-1e100, 1e100), rows.task[ids]
    size = _against_task(scores.abs().clamp_min(1e-100), task)
    found = rule(size)
    for side in (found & (scores > 0), found & (scores < 0)):
        if len(rows.y[ids][side].unique()) > max(
            1, int(side.sum()) / 2
        ):  # one value again and again is a code, as -999 is
            found[side] = ~_recurring(torch.column_stack([dense_part(rows.x)[ids].nan_to_num(0.0), task]), side)
    return (found & (size[found].square().sum() >= HARM * size.square().sum()))[place]


def _far(size: Tensor) -> Tensor:
    """Of a fifth of the rows at most."""
    return size > (FAR * size.median()).maximum(size.kthvalue(len(size) - len(size) // 5).values)


def _against_task(size: Tensor, task: Tensor) -> Tensor:
    """A gross error inflates the noise of its task, and so hides. It hardly moves a mean of logarithms."""
    log = (size / size.median()).clamp(1e-2, FAR).log()
    total, count = (size.new_zeros(int(task.max()) + 1).index_add(0, task, v) for v in (log - log.mean(), log * 0 + 1))
    return size / (total / (count + 5)).exp()[task]


def _beyond_tail(size: Tensor) -> Tensor:
    """Those above the lowest gap that is too wide for the sizes below it.

    In a Pareto tail, the gaps in log size, each times its rank, are independent and exponential with one mean.
    """
    ordered = size.sort(descending=True).values
    count, tail = int(_far(size).sum()), min(_TAIL, len(size) // 3)
    if not count:
        return size < 0
    gaps = -ordered[: count + tail + 1].log().diff()
    gaps = gaps * torch.arange(1, len(gaps) + 1, device=gaps.device)
    below = gaps[1:].unfold(0, tail, 1).sum(1) + _NORMAL_TAIL[0] * _NORMAL_TAIL[1]
    wide = (1 + gaps[:count] / below) ** -(tail + _NORMAL_TAIL[0]) < CHANCE / count
    return size >= ordered[:count].where(wide, torch.inf).min()


def _recurring(columns: Tensor, marked: Tensor) -> Tensor:
    """For each marked row, whether it is among several that lie closer along some column than chance would put them."""
    every, (values, order) = columns.T.sort().values.contiguous(), columns[marked].T.sort()
    first, last = (torch.searchsorted(every, values.contiguous(), right=right) for right in (False, True))
    count, found = values.shape[1], torch.zeros_like(order)
    for others in {min(2**power, count - 1) for power in range(count.bit_length())}:
        share = (last[:, others:] - first[:, :-others]).double().cpu() / len(columns)
        chance = torch.from_numpy(betainc(others, count - others, share.numpy())).to(values)
        dense = torch.nn.functional.pad((chance * chance.numel() < CHANCE).long(), (others + 1, others)).cumsum(1)
        found += dense[:, others + 1 :] - dense[:, : -others - 1]
    return torch.zeros_like(found).scatter_(1, order, found).any(0)
