"""The record of how a column was read, which `fit` makes, the model keeps and `predict` applies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Style = dict[str, Any]  # signs of how a table was saved, each None if it does not show
NUMERIC = ("number", "boolean", "duration")  # the kinds whose one feature is their value


class Conventions(NamedTuple):
    """What settles spellings that could be read in two ways, as the user states it or as a table shows it.

    Attributes:
        decimal: The decimal mark, "." or ",", where every value reads both ways, like 1,234.
        day_first: Whether 01/02/2024 is in February, where every date reads both ways.
        missing: More spellings of a missing value, such as "-9999". "" says that such numbers are real.
        first_year: The earliest year that two digits can stand for.
    """

    decimal: str | None = None
    day_first: bool | None = None
    missing: Sequence[str] = ()
    first_year: int | None = None


@dataclass(frozen=True)
class Reading:
    """One column's record, in plain values. None is what the fit did not show.

    Attributes:
        kind: One of `NUMERIC`, "date", "time", "category" or "text".
        decimal, day_first, missing, first_year: As in `Conventions`.
        style: That of the fit's table. `decimal` and `day_first` hold only for tables saved alike.
        span: The least and the greatest value in the fit.
        instants: Whether dates had a time zone or offset. They are then read on the `clock` of one zone.
        zone: Where local times are from, if the fit's instants named a zone.
        levels: Of a category.
        untyped: Whether booleans and durations may stand for numbers, as in models saved without a record.
    """

    kind: str
    decimal: str | None = None
    day_first: bool | None = None
    missing: Sequence[str] = ()
    first_year: int | None = None
    style: Style | None = None
    span: Sequence[float] | None = None
    instants: bool | None = None
    zone: str | None = None
    clock: str = "UTC"
    levels: Sequence[str] | None = None
    untyped: bool = False

    def saved_alike(self, style: Style) -> bool:
        """Whether no sign that both tables show differs."""
        return all(sign is None or (self.style or {}).get(key) in (None, sign) for key, sign in style.items())
