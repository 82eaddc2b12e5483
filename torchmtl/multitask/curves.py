"""A fitted regressor's predictions along one feature and ahead in time, beside its labels, for plotting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchmtl.data.names import find_columns
from torchmtl.gp.warp import Warp
from torchmtl.kernels.inputs import Inputs, SparseRows, dense_part, stack
from torchmtl.multitask.encoding import Encoding
from torchmtl.multitask.fitted import Fitted
from torchmtl.report.records import Curve, Curves, Forecast, Forecasts, spread_sample
from torchmtl.rows import Rows
from torchmtl.validation.distribution import Distribution, interval
from torchmtl.validation.outcome import COVERAGE

MOST_TASKS = 9
SMALLEST = 3  # of those are the tasks with fewest rows, which show what is borrowed
MOST_DOTS = 400  # per task
MOST_TRIED = 60  # features, in looking for the strongest
STEPS = 150  # along a curve
AHEAD = 0.2  # the length of a forecast, as a share of the past that is drawn
_TRIAL_STEPS = 9
_DRIFTING = 0.8  # a feature that correlates so well with its previous value is held at its last
_SEASONAL = 0.25  # of a feature's variance, for it to follow the seasons
_YEAR = 350  # days that show them all


@dataclass(frozen=True)
class Tracer:
    """Traces a model of either regressor for the tasks with most and with fewest rows.

    Attributes:
        rows: The labelled rows, as the schema encodes them.
        known: The dense part of all rows that the model has seen. No curve leaves their range.
        time: The time's position among the dense columns.
        predict: Of such rows and their tasks.
    """

    encoding: Encoding
    rows: Rows
    known: Tensor
    names: Sequence[str | int]
    time: int | None
    warp: Warp
    predict: Callable[[Inputs, Tensor], Distribution]

    @classmethod
    def of(cls, fitted: Fitted) -> Tracer:
        """Without the gross errors, which would flatten the rest of a plot."""
        rows = Rows(fitted.columns, fitted.rows.y, fitted.rows.weight, fitted.rows.task).trusted(fitted.state["trust"])
        return cls(
            fitted.encoding,
            rows,
            dense_part(rows.x),
            fitted.labels.names,
            fitted.encoding.time,
            fitted.solution.tuned.warp,
            lambda x, task: fitted.predictive(x, task, fitted.solution),
        )

    def curves(self, feature: str | int | None) -> Curves | None:
        """Each task's curve over its own range, with other features as in its most typical row.

        Args:
            feature: A numeric feature's name or position in X. By default, the one that moves the predictions most.
        """
        if not (candidates := self._columns(feature)):
            return None
        column = self._strongest(candidates[:: len(candidates) // MOST_TRIED + 1])
        if not (shown := {task: _sample(rows) for task, rows in self._having(column).items()}):
            return None
        x = {task: self._dense[rows, column] for task, rows in shown.items()}
        y = {task: self.rows.y[rows] for task, rows in shown.items()}
        reach = {task: _reach(own, self.known[:, column]) for task, own in x.items()}
        grid, curves = _common_grid(list(reach.values())), []
        within = {task: (grid >= low) & (grid <= high) for task, (low, high) in reach.items()}
        bands = self._ask([self._along(task, column, grid[within[task]]) for task in shown], bands=True)
        if self._has_others:
            fits = self._ask([(task, self.rows.x[rows]) for task, rows in shown.items()])
            held = self._ask([self._along(task, column, x[task]) for task in shown])
            y = {task: self._shifted(y[task], a, b, task) for task, a, b in zip(shown, fits, held, strict=True)}
        for task, band in zip(shown, bands, strict=True):
            mean, lower, upper = grid.new_full((3, len(grid)), torch.nan).masked_scatter(within[task], band)
            curves.append(Curve(self.names[task], mean, lower, upper, x[task], y[task]))
        remark = "other features are held at typical values, and the labels (dots) are adjusted to those"
        return Curves(self.encoding.schema.names[column], grid, curves, self._remark(len(curves), remark))

    def forecasts(self) -> Forecasts | None:
        """Each task's last labels, and a fifth of the longest such past ahead. None without a time."""
        if (time := self.time) is None or not (members := self._having(time)):
            return None
        recent, known = {}, self.known[:, time]
        for task, rows in members.items():
            times, order = self._dense[rows, time].sort(stable=True)
            recent[task] = rows[order][times >= times.unique()[-MOST_DOTS:][0]]
        horizon = AHEAD * max(float(self._dense[rows[[0, -1]], time].diff()) for rows in recent.values())
        past = {task: _sample(rows) for task, rows in recent.items()}
        ahead = {task: _ahead(self._dense[rows, time].unique(), known, horizon) for task, rows in recent.items()}
        fits = self._ask([(task, self.rows.x[rows]) for task, rows in past.items()])
        bands = self._ask([(task, self._continued(recent[task], time, ahead[task])) for task in past], bands=True)
        forecasts = [
            Forecast(self.names[task], self._dense[rows, time], self.rows.y[rows], fit, ahead[task], *band)
            for (task, rows), fit, band in zip(past.items(), fits, bands, strict=True)
        ]
        name, record = self.encoding.schema.names[time], self.encoding.schema.record
        remark = self._remark(
            len(forecasts), "the forecast assumes that other features keep their recent or seasonal values"
        )
        return Forecasts(name, name in record and record[name].kind == "date", forecasts, remark)

    @property
    def _dense(self) -> Tensor:
        return dense_part(self.rows.x)

    @cached_property
    def _members(self) -> dict[int, Tensor]:
        """The rows of each task that is drawn."""
        present, counts = self.rows.task.unique(return_counts=True)
        tasks = present[counts.argsort(descending=True, stable=True)].tolist()
        del tasks[MOST_TASKS - SMALLEST : -SMALLEST]
        return {task: (self.rows.task == task).nonzero()[:, 0] for task in sorted(tasks)}

    def _having(self, column: int) -> dict[int, Tensor]:
        """Those of them with a value in this column."""
        members = {task: rows[~self._dense[rows, column].isnan()] for task, rows in self._members.items()}
        return {task: rows for task, rows in members.items() if len(rows)}

    @cached_property
    def _typical(self) -> dict[int, Inputs]:
        return {task: self._central(rows) for task, rows in self._members.items()}

    def _central(self, rows: Tensor) -> Inputs:
        """The one of these rows that is nearest to their medians, and has fewest gaps."""
        x = self._dense[rows := _sample(rows)]
        distance = (x - x.nanmedian(0).values).abs()
        distance = (distance / distance.nanmean(0)).nan_to_num(0.0).square() + 10 * x.isnan()
        return self.rows.x[rows[distance.sum(1).argmin()][None]]

    def _continued(self, rows: Tensor, time: int, ahead: Tensor) -> Inputs:
        """What follows these rows, which are in order of time: a typical one of the last, at each time ahead.

        But a number that follows the date's seasons goes on doing so, and one that drifts stays at its last value.
        """
        future = self._varied(self._central(rows[int((1 - AHEAD) * len(rows)) :]), time, ahead)
        schema, x, new = self.encoding.schema, self._dense[rows[-MOST_DOTS:]], dense_part(future)
        waves = [at for at, origin in enumerate(schema.groups) if origin == schema.groups[time] and at != time]
        numbers = torch.tensor(schema.numeric, device=x.device) & (torch.arange(x.shape[1], device=x.device) != time)
        centred = (x - x.nanmean(0)).nan_to_num(0.0)
        spread = centred.square().mean(0)
        drifts = numbers & ~x[-1].isnan() & (x.diff(dim=0).square().nanmean(0) < 2 * (1 - _DRIFTING) * spread)
        new[:, drifts] = x[-1, drifts]
        if waves and len(x) > 4 * len(waves) and x[-1, time] - x[0, time] > _YEAR:
            slopes = torch.linalg.pinv(centred[:, waves], rtol=0.05) @ centred
            seasonal = numbers & ((centred[:, waves] @ slopes).square().mean(0) > _SEASONAL * spread)
            level = (x - x[:, waves] @ slopes)[x[:, time] > x[-1, time] - _YEAR].nanmean(0)
            new[:, seasonal] = (level + new[:, waves] @ slopes)[:, seasonal]
        return future

    def _varied(self, row: Inputs, column: int, values: Tensor) -> Inputs:
        """A row once for each value of the column. A date's seasons move with it."""
        schema, x = self.encoding.schema, row[values.new_zeros(len(values), dtype=torch.long)]
        block = values[:, None]
        if not schema.numeric[column]:
            import pandas as pd

            from torchmtl.data.features.frames import encoder

            field = next(field for field in schema.fields if field["position"] == schema.groups[column])
            block = values.new_tensor(encoder(field)(pd.Series(values.tolist())))
        dense_part(x)[:, column : column + block.shape[1]] = block
        return x

    def _along(self, task: int, column: int, values: Tensor) -> tuple[int, Inputs]:
        return task, self._varied(self._typical[task], column, values)

    def _ask(self, asked: list[tuple[int, Inputs]], *, bands: bool = False) -> tuple[Tensor, ...]:
        """The means of each task's rows; with `bands`, stacked on their intervals. One query serves all."""
        task = torch.cat([self.rows.task.new_full((len(x),), task) for task, x in asked])
        answer = self.predict(_stacked([x for _, x in asked]), task)
        values = torch.stack([answer.mean(), *interval(answer, COVERAGE)]) if bands else answer.mean()
        return values.split([len(x) for _, x in asked], -1)

    def _shifted(self, y: Tensor, start: Tensor, end: Tensor, task: int) -> Tensor:
        """Labels moved as far as their predictions move from `start` to `end`, on the scale that is modelled."""
        warp, ids = self.warp, self.rows.task.new_full((len(y),), task)
        return warp.inverse(warp(y, ids) + warp(end, ids) - warp(start, ids), ids)

    def _columns(self, feature: str | int | None) -> list[int]:
        """The dense columns that hold a numeric feature which varies, or the one that is asked for."""
        schema, varying = self.encoding.schema, set(self.encoding.scaler.source.tolist())
        columns = [column for column, numeric in enumerate(schema.numeric) if numeric and column in varying]
        if feature is None:
            return columns
        named = {schema.names[column]: column for column in columns}
        if not isinstance(feature, str):
            feature = next((name for name, column in named.items() if schema.groups[column] == feature), str(feature))
        return [named[find_columns([feature], list(named), "The set of numeric features that vary")[0]]]

    def _strongest(self, columns: list[int]) -> int:
        """The one over whose values the largest tasks' predictions spread most. A flag is the last choice."""
        values = {
            (column, task): self._dense[_sample(rows), column]
            for column in columns
            for task, rows in sorted(self._having(column).items(), key=lambda item: -len(item[1]))[:3]
        }
        if len(columns) == 1 or not values:
            return columns[0]
        levels, spread = (torch.arange(_TRIAL_STEPS).to(self.known) + 0.5) / _TRIAL_STEPS, dict.fromkeys(columns, 0.0)
        means = self._ask([self._along(task, column, own.quantile(levels)) for (column, task), own in values.items()])
        for (column, _), mean in zip(values, means, strict=True):
            spread[column] += mean.var().item()
        graded = {column for (column, _), own in values.items() if len(own.unique()) > 2}
        return max(columns, key=lambda column: (column in graded, spread[column]))

    @property
    def _has_others(self) -> bool:
        return len(set(self.encoding.schema.groups)) > 1 or isinstance(self.rows.x, SparseRows)

    def _remark(self, drawn: int, on_others: str) -> str:
        tasks = len(self.rows.task.unique())
        remarks = {f"{drawn} of {tasks:,} tasks, with most and fewest rows": drawn < tasks, on_others: self._has_others}
        return "; ".join(text for text, applies in remarks.items() if applies)


def _stacked(parts: list[Inputs]) -> Inputs:
    half = len(parts) // 2
    return stack(_stacked(parts[:half]), _stacked(parts[half:])) if half else parts[0]


def _sample(rows: Tensor) -> Tensor:
    return rows[spread_sample(len(rows), MOST_DOTS)]


def _reach(own: Tensor, known: Tensor) -> Tensor:
    """The range of a task's values, widened by about the gap between two of them, but not beyond the known ones."""
    (low, high), (least, most) = own.aminmax(), known[~known.isnan()].aminmax()
    margin = (high - low) / max(len(own), 4) if high > low else (most - least) / 10
    return torch.stack([low - margin, high + margin]).clamp(least, most)


def _common_grid(ranges: list[Tensor]) -> Tensor:
    """Points that resolve each range, however narrow, and hold its ends."""
    ends = torch.stack(ranges)
    each = ends[:, :1].lerp(ends[:, 1:], torch.linspace(0, 1, STEPS).to(ends))
    return torch.cat([each.flatten().sort().values[:: len(ends)], ends.flatten()]).unique()


def _ahead(times: Tensor, known: Tensor, horizon: float) -> Tensor:
    """Times that go on from these distinct ones at their usual step, or at that of the known ones."""
    steps = (times if len(times) > 1 else known[~known.isnan()].unique()).diff()
    step = steps[(steps / steps.median() - 1).abs() < 0.25].mean()  # months differ in length
    count = int((horizon / step).nan_to_num(0.0).round().clamp(2, STEPS))
    ahead = times[-1] + step.nan_to_num(1.0) * torch.arange(1, count + 1).to(times)
    return ahead.round() if step >= 1 and (times == times.round()).all() else ahead
