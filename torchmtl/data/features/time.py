"""Find the feature that is the rows' time.

A date is one if it varies within tasks. A number needs a name that says so, and values that bear the name out, since
"age" may be that of different pupils and "hours" those worked. Where it is not plain there is none. The order of the
rows plays no part.
"""

from __future__ import annotations

from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from torchmtl.data.names import find_columns, tidy, words
from torchmtl.data.schema import Schema
from torchmtl.data.tables.record import NUMERIC

_ONCE = 0.9  # this share of the rows have a time that is new in their task, if tasks rarely repeat one
_ALIKE = 0.25  # steps this near the median step, relative to it, are about the same

# A name of several of these words, such as "age in months" or "day of year", is of the first sort that it has.
_SORTS = {
    "amount": "time t age elapsed years yrs months weeks wks days hours hrs minutes seconds zeit alter jahre monate "
    "wochen tage temps âge jours tiempo edad años meses días dias tempo idade età tijd leeftijd "
    "время возраст 时间 年龄",
    "hour": "hour hr stunde heure hora uur час",
    "day": "day doy tag jour día dia giorno dag день 日",
    "week": "week wk woche kw semaine semana settimana неделя 周",
    "month": "month mnth monat mois mes mês mese maand месяц 月 月份",
    "quarter": "quarter qtr quartal trimestre квартал 季度",
    "occasion": "period visit wave occasion session timepoint timestep periode période periodo período welle visite "
    "visita",
    "calendar": "year yr fyear date datetime timestamp jahr datum année annee año ano anno fecha jaar år rok год дата "
    "年 年份 年度 日期",
}
# The only other words that such a name may have. Any further one makes it the time of something, or a quantity.
_QUALIFIERS = (
    "no nr num number index idx # point stamp step of in at the since from after start baseline follow up followup "
    "calendar fiscal financial academic study survey interview report obs observation sample sampling measurement "
    "sale sold unix utc ms s sec min h d"
)
_CYCLES = {"hour": [24], "day": [7, 31, 366], "week": [53], "month": [12], "quarter": [4]}
_BIRTH = {"birth", "birthdate", "birthday", "dateofbirth", "born", "dob", "geburtsdatum", "naissance", "nacimiento"}
_NOT_TIMES = {"category": "a category", "text": "text", "time": "a time of day, which starts again each day"}
_REMEDY = "Give a date or numeric feature as time, or time=False for none."


class _Pattern(NamedTuple):
    """How a column's values lie within the tasks.

    Attributes:
        fresh: The distinct values of each task, summed, per row that has a value.
        shared: Values recur, and tasks mostly step from one value of the table to the next.
        regular: Most steps within tasks are about the same, or most tasks start at the same value.
    """

    fresh: float
    shared: bool
    regular: bool


def find_time(schema: Schema, dense: Tensor, task: Tensor, given: str | int | bool | None) -> int | None:
    """The position in `schema.names` of the rows' time, or None if they have none.

    Args:
        schema: That of X.
        dense: `schema.encode(X).dense` at the training rows.
        task: An integer id for each of those rows.
        given: The time's name or position in X, False for no time, or None to find it where it is plain.
    """
    if given is not None:
        return None if given is False else _given_time(schema, dense, given)
    if all(field["name"] == f"x{field['position']}" for field in schema.fields):  # an array
        return None
    dates, numbers = [], {}
    for field in schema.fields:
        name, kind = words(tidy(field["name"])).split(), field["reading"]["kind"]
        sort = _sort(name) if kind in NUMERIC and field["name"] != "T" else None  # T is a temperature
        if sort:
            numbers[schema.groups.index(field["position"])] = sort
        elif kind == "date" and _BIRTH.isdisjoint(name):
            dates.append(schema.groups.index(field["position"]))
    task = task.to(dense.device, torch.int64)
    fresh = {at: pattern.fresh for at in dates if (pattern := _pattern(dense[:, at], task))}
    if not fresh:
        dated = any(sort == "calendar" and _varies(dense[:, at]) for at, sort in numbers.items())
        for at in sorted(numbers, key=lambda at: -list(_SORTS).index(numbers[at])):  # a year wins a tie with an age
            if (pattern := _pattern(dense[:, at], task)) and _is_time(numbers[at], dense[:, at], pattern, dated):
                fresh[at] = pattern.fresh
    return max(fresh, key=fresh.__getitem__, default=None)


def can_be_time(values: Tensor) -> bool:
    """Whether `find_time` would take these values as a given time."""
    return _most(~values.isnan()) and _varies(values)


def _given_time(schema: Schema, dense: Tensor, given: object) -> int:
    if isinstance(given, bool) or not isinstance(given, str | Integral):
        raise ValueError(
            f"time={given!r} names no column. Give its name or position, None to have it found, or False for none."
        )
    if not (schema.fields or schema.names):
        raise ValueError("Sparse X has no column that can be the time. Pass a dense X or a frame, or time=False.")
    used = {field["position"]: field["name"] for field in schema.fields} or dict(enumerate(schema.names))
    ignored = iter(schema.ignored)
    columns = [used[at] if at in used else next(ignored) for at in range(len(used) + len(schema.ignored))]
    if isinstance(given, str):
        try:
            position = columns.index(find_columns([given], columns, "X")[0])
        except ValueError as error:
            raise ValueError(f"{error} {_REMEDY}") from None
    elif not 0 <= (position := int(given)) < len(columns):
        raise ValueError(f"time={position} is no position in X, whose columns are 0 to {len(columns) - 1}. {_REMEDY}")
    name = columns[position]
    refusal = f"Column {name!r} cannot be the time:"
    if name in schema.ignored:
        reason = schema.ignored[name]
        remedy = _REMEDY if reason == "empty" else "Rename it, or pass keep_columns=True."
        raise ValueError(f"{refusal} it is ignored, being {reason}. {remedy}")
    if name in schema.record and (what := _NOT_TIMES.get(schema.record[name].kind)):
        raise ValueError(f"{refusal} it is {what}. Convert it to dates or numbers, or give another column.")
    values = dense[:, (at := schema.groups.index(position))]
    if not _most(present := ~values.isnan()):
        count = f"only {int(present.sum())} of {len(values)} rows have a value"
        raise ValueError(f"{refusal} {count}. Fill it in, give another column, or time=False for none.")
    if not _varies(values):
        raise ValueError(f"{refusal} it is the same in every row. Give one that varies, or time=False for none.")
    return at


def _sort(name: list[str]) -> str | None:
    """The sort of time that a name's words say, if they say nothing else."""
    sorts = {sort: set(spellings.split()) for sort, spellings in _SORTS.items()}
    if set(name).difference(_QUALIFIERS.split(), *sorts.values()):
        return None
    return next((sort for sort, spellings in sorts.items() if spellings.intersection(name)), None)


def _is_time(sort: str, values: Tensor, pattern: _Pattern, dated: bool) -> bool:
    """Whether the values bear out a name of this sort. `dated` says that the table has a year or the like."""
    if sort == "calendar":  # a task that spends many rows on each of a few scattered years is several things
        return pattern.shared or pattern.fresh > 0.5
    once = pattern.fresh >= _ONCE
    values = values[~values.isnan()]
    low, high = values.min().item(), values.max().item()
    if cycle := next((length for length in _CYCLES.get(sort, ()) if low >= 0 and high <= length), None):
        goes_round = not once and high - low > cycle / 2
        if dated or goes_round:
            return False
    return (once and (pattern.shared or pattern.regular)) or (sort != "amount" and pattern.shared)


def _pattern(values: Tensor, task: Tensor) -> _Pattern | None:
    """None unless most rows have a value, and most of those are in a task where it varies."""
    if not _most(present := ~values.isnan()):
        return None
    grid, ranks = values[present].unique(return_inverse=True)
    pairs, rows = (task[present] * len(grid) + ranks).unique(return_counts=True)  # by task, then by value
    rank, sizes = pairs % len(grid), (pairs // len(grid)).unique_consecutive(return_counts=True)[1]
    if 2 * rows[(sizes > 1).repeat_interleave(sizes)].sum() <= len(ranks):
        return None
    within = (pairs // len(grid)).diff() == 0
    steps, starts = grid[rank].diff()[within], rank[sizes.cumsum(0) - sizes]
    shared = 2 * len(grid) <= len(ranks) and _most(rank.diff()[within] == 1)
    regular = _most((steps / steps.median() - 1).abs() <= _ALIKE) or (len(starts) > 1 and _most(starts == 0))
    return _Pattern(len(pairs) / len(ranks), shared, regular)


def _most(holds: Tensor) -> bool:
    return bool(2 * holds.sum() > len(holds))


def _varies(values: Tensor) -> bool:
    values = values[~values.isnan()]
    return bool((values != values[:1]).any())
