"""Dates, times of day and durations as people write them, in microseconds."""

from __future__ import annotations

import datetime as dt
import re
from contextlib import suppress
from functools import cache, partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torchmtl.data.errors import ReadError
from torchmtl.data.tables.cells import Cells, matches
from torchmtl.data.tables.record import Reading

SECOND, DAY = 10**6, 86400 * 10**6
CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]\.?m\.?)?"
DURATION = r"-?\d+ days?,? \+?[\d:.]{7,}|-?\d+:\d\d:\d\d(\.\d+)?|-?p(\d+d)?t([\d.]+[hms])+"
DAYS = r"-?\d+ days?|p\d+d"
COMPACT, SERIAL = r"(19|20)\d\d(0[1-9]|1[012])[0-3]\d", r"[2-6]\d{4}([.,]\d+)?"
_STAMP = rf"^(?P<day>.*?)(?:(?:,? +|t)(?P<clock>{CLOCK}) ?(?P<zone>[a-z]{{0,5}}(?:[+-][\d:]+)?))?$"
_YEAR_LAST = r"(\d\d?)([-/.]) ?([0-3]?\d)[-/.] ?(\d{4}|\d\d)\.?"
_YEAR_FIRST = r"(\d{4})[-/.年년] ?(\d\d?)[-/.月월] ?(\d\d?)[.日일]?(/\d{4}-\d\d-\d\d)?|(\d{4})(\d\d)(\d\d)"
_PERIOD = r"(?P<year>\d{4})([-/m年]0?(?P<month>[1-9]|1[012])月?|[- ]?q(?P<quarter>[1-4])|[- ]?w(?P<week>\d\d))"
_UNREADABLE = (  # an unknown month, a month with two digits, or a year beside a time with no long word
    r"[0-3]?\d\.?[- ](\D{3,15}\d{0,2},?|\d\d)[- ](19|20)\d\d\.?|(0[1-9]|1[012])/\d\d"
    r"|(?=.*(19|20)\d\d)(?=.*(\d:\d\d|\d\dt\d\d|\d\d \d\d([h.]\d\d)?$))(?![^\[]*[a-z]{5}).*"
)
_LANGUAGES = "en bg ca cs da de el es et fi fr hu id it lt lv ms nb nl pl pt ro ru sk sl sv tr uk"


@cache
def _months() -> dict[str, int]:
    """The months' names and abbreviations, but for any on which the languages differ."""
    from babel.dates import get_month_names

    found = {("mrz", 3)} | {
        (name.lower().replace("\u0307", "").rstrip(".").split()[-1], month)
        for language in _LANGUAGES.split()
        for width, context in (("wide", "format"), ("wide", "stand-alone"), ("abbreviated", "format"))
        for month, name in get_month_names(width, context, language).items()  # type: ignore[arg-type]
    }
    return dict(found - {(name, month) for name, month in found for other in range(month) if (name, other) in found})


def _fields(day: str, day_first: bool | None) -> tuple[str, int, int] | None:
    """The year as written, the month and the day, unchecked; None if the text is nothing like a date."""
    if found := re.fullmatch(_YEAR_FIRST, day):
        return found[1] or found[5], int(found[2] or found[6]), int(found[3] or found[7])
    if found := re.fullmatch(_YEAR_LAST, day):
        return (found[4], int(found[3]), int(found[1])) if day_first else (found[4], int(found[1]), int(found[3]))
    if found := re.fullmatch(_PERIOD, re.sub(r"^(q\d[- /]?|\d\d?[-/])(\d{4})$", r"\2-\1", day).rstrip("- /")):
        if found["week"]:
            monday = dt.date.fromisocalendar(max(int(found["year"]), 2), 1, 1) + dt.timedelta(
                weeks=int(found["week"]) - 1
            )
            return str(monday.year), monday.month, monday.day
        return found["year"], int(found["month"] or 3 * int(found["quarter"]) - 2), 1
    numbers, words = re.findall(r"\d+", day), re.findall(r"[^\W\d_]{3,}", day)
    if not (len(day) < 50 and 0 < len(numbers) < 3 and 0 < len(words) < 4):
        return None
    *rest, year = sorted(numbers, key=lambda number: len(number) == 4)
    months = [_months()[word] for word in words if word in _months() and (rest or len(words) == 1)]
    if not months or len("".join(rest)) > 2 or not (len(year) == 4 or (len(year) == 2 and len(words) == 1)):
        return None
    return year, months[-1], int(rest[0]) if rest else 1  # A weekday before the month may look like one.


def is_date(text: str) -> bool:
    """Also for those that cannot be read, which are to be refused and not taken for words."""
    found = re.match(_STAMP, text)
    return bool((found and _fields(found["day"], None)) or re.fullmatch(_UNREADABLE, text))


def _read_day(day: str, day_first: bool | None, first_year: int | None) -> float:
    if (found := re.fullmatch(_YEAR_LAST, day)) and day_first is None and int(found[1]) != int(found[3]):
        raise ReadError("may have the day or the month first", "order")
    if (fields := _fields(day, day_first)) is None:
        raise ReadError("is not a date in a known form, such as 2024-01-31 14:30")
    year = int(fields[0])
    if len(fields[0]) == 2:
        if first_year is None:
            raise ReadError("has no year of four digits", "century")
        year = first_year + (year - first_year) % 100
    if found and fields[1] > 12 >= fields[2]:
        raise ReadError("has its day and month in another order than other rows")
    try:
        return (dt.date(year, *fields[1:]) - dt.date(1970, 1, 1)).days * DAY
    except ValueError:
        raise ReadError("is not a valid date") from None


def read_clock(text: str) -> float:
    """The time since midnight."""
    if re.fullmatch(CLOCK, text):
        hours, minutes, seconds = [*map(float, re.findall(r"\d+(?:\.\d+)?", text.replace(",", "."))), 0][:3]
        hours = hours % 12 + 12 * ("p" in text) if "m" in text and hours <= 12 else hours
        if minutes < 60 and seconds <= 60 and (time := round((3600 * hours + 60 * minutes + seconds) * SECOND)) <= DAY:
            return time
    raise ReadError("is not a time of day")


def read_duration(text: str) -> float:
    with suppress(ValueError):
        if re.fullmatch(f"{DURATION}|{DAYS}", text):
            return pd.Timedelta(text.upper() if "p" in text else text) / pd.Timedelta(1, "us")
    raise ReadError("is not a duration, such as 2 days 06:30:00")


def _read_offset(zone: str) -> float:
    if not (found := re.fullmatch(r"(z|utc|gmt|)(([+-])(\d\d?):?(\d\d)?)?", zone)):
        raise ReadError("names a time zone that may mean several. Write its offset, such as +01:00", "")
    minutes = (60 * int(found[4]) + int(found[5] or 0)) * int(f"{found[3]}1") if found[2] else 0
    return minutes * 60 * SECOND if zone else np.nan


def shown_order(text: pa.Array) -> tuple[bool | None, str | None]:
    """Whether the day comes first, if some date like 13/02/2024 shows it; and the punctuation of such dates."""
    days = pc.unique(pc.utf8_slice_codeunits(text, 0, 10)).drop_null().to_pylist()
    found = [match for day in days if (match := re.match(_YEAR_LAST, day))]
    lead = sum(int(match[1]) > 12 for match in found) - sum(int(match[3]) > 12 for match in found)
    return (lead > 0 if lead else None), (found[0][2] if found else None)


def read_iso(cells: Cells) -> tuple[np.ndarray, np.ndarray] | None:
    """`read_dates`, quickly, for a column all in ISO 8601."""
    for zone, pattern in ((None, r"[\d-]{10}([ t][\d:.]+)?"), ("UTC", r"[\d-]{10}[ t][\d:.]+(z|[+-][\d:]+)")):
        if not matches(cells.sample.text, pattern).false_count:
            with suppress(pa.ArrowInvalid):
                times = np.asarray(cells.written.cast(pa.timestamp("us", zone)).cast(pa.int64()), dtype=float)
                return times, ~np.isnan(times) & bool(zone)
    return None


def read_dates(cells: Cells, day_first: bool | None, first_year: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The text cells since 1970, in UTC where they have an offset; and which have one."""
    read_day = partial(_read_day, day_first=day_first, first_year=first_year)
    if not pc.match_substring(cells.text, ":").true_count:
        return cells.read_each(cells.text, read_day), np.zeros(len(cells.text), dtype=bool)
    day, clock, zone = pc.extract_regex(cells.text, f"(?s){_STAMP}").flatten()
    offset = cells.read_each(zone, _read_offset)
    times = cells.read_each(day, read_day)
    times += cells.read_each(clock, lambda clock: read_clock(clock) if clock else 0)
    return times - np.nan_to_num(offset), ~np.isnan(offset)


def typed_dates(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """The same for timestamps, dates and periods, which stand for their start."""
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    zoned = np.full(len(column), isinstance(column.dtype, pd.DatetimeTZDtype))
    if column.dtype == object:
        codes, cells = pd.factorize(column)
        stamps = [cell.start_time if isinstance(cell, pd.Period) else pd.Timestamp(cell) for cell in cells]
        times = np.array([*(stamp.as_unit("us").asm8 for stamp in stamps), "NaT"], "datetime64[us]")[codes]
        zoned = np.array([*(stamp.tz is not None for stamp in stamps), False])[codes]
    else:
        times = column.to_numpy("datetime64[us]")
    return np.where(np.isnat(times), np.nan, times.view(np.int64)), zoned


def numbered_dates(cells: Cells, numbers: np.ndarray, reading: Reading) -> np.ndarray:
    """Dates given as 20240131, as a year, or as a spreadsheet's serial number that lies near the fit's dates."""
    days = numbers - 25569.0  # the serial number of 1970
    low, high = reading.span or (-np.inf, np.inf)
    serial = (numbers >= 10_000) & (numbers < 70_000) & (np.abs(days - days.clip(low, high)) < 3653)
    rest = pa.array(np.where(serial, np.nan, numbers), from_pandas=True).cast(pa.string())
    times = cells.read_each(rest, lambda day: _read_day(day + "-01" * (len(day) == 4), None, None))
    return np.where(serial, (days * 86400).round() * SECOND, times)


def on_one_clock(cells: Cells, times: np.ndarray, zoned: np.ndarray, reading: Reading) -> np.ndarray:
    """Local times as they are, or instants in the record's zone. A mix is refused unless that zone settles it."""
    odd = ~np.isnan(times) & (zoned != reading.instants)
    if odd.any() and not (reading.instants and reading.zone):
        has, others = ("no", "one") if reading.instants else ("a", "none")
        problem = f"has {has} time zone or offset, but the {'other' if reading.span is None else 'fitted'} times have"
        raise cells.error(odd, f"{problem} {others}. Give all of them one, or none", "")
    if not odd.any() and reading.clock == "UTC":
        return times
    stamps = pd.Series(times.astype("datetime64[us]"))
    local = stamps[odd].dt.tz_localize(reading.zone, ambiguous="NaT", nonexistent="NaT")
    stamps[odd] = local.dt.tz_convert(None)
    if (unclear := odd & stamps.isna()).any():
        raise cells.error(unclear, f"falls in a change of the clocks in {reading.zone}. Give its offset", "")
    return typed_dates(stamps.dt.tz_localize("UTC").dt.tz_convert(reading.clock).dt.tz_localize(None))[0]
