"""What a column of text means: numbers, booleans, dates, times or words, as people spell them.

Each distinct spelling is read once. A spelling that does not fit its column is an error that names its row.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from torchmtl.data.identifiers import is_named_identifier

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "n.a", "nan", "nat", "<na>", "null", "nil", "none", "missing", "\\n", "-", "--", "---"}
    | {"–", "—", "?", ".", "#n/a", "#na", "#value!", "#div/0!", "#ref!", "#num!", "#name?", "#null!"}
)
_SAMPLE = 500  # cells by which a column's kind is judged
_BOOLEANS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}

_DIGITS = r"(\d+|[1-9]\d{0,2}([ 'G]\d{3})+|[1-9]\d?(G\d\d)+G\d{3})"
_NUMBER = rf"[+-]?(({_DIGITS}(D\d*)?|D\d+)(e[+-]?\d+)?|inf|infinity)"
_WITH_MARK = {mark: re.compile(_NUMBER.replace("D", f"[{mark}]").replace("G", other)) for mark, other in (".,", ",.")}
_EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NEGATIVE = re.compile(r"\(([\d., ]+)\)|([\d., ]+)-")
_MEASURE = re.compile(r"[-+]?([$€£¥<>~] ?)?[-+]?\d+([.,]\d{3})*([.,]\d+)? ?(([^\W\d_]|[%°/$€£¥]){1,8}[23]?)?")

_CLOCK = r"\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]m)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_LAST = r"(\d\d?)([-/.])(\d\d?)[-/.](\d{4}|\d\d)\b"
_DAY = (
    rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d{{4}}[-/](0?[1-9]|1[012])|\d\d?/\d{{4}}|{_YEAR_LAST}"
    rf"|([a-z]+,? )?(\d\d?[a-z]{{0,2}}[-/ ]{_MONTH}|{_MONTH} \d\d?[a-z]{{0,2}}),?[-/ ](\d{{4}}|\d\d)"
    rf"|{_MONTH}[- ]\d{{4}}"
)
_DATE = re.compile(rf"({_DAY})(,?[t ]{_CLOCK}(?P<zone> ?(z|utc|gmt|[+-]\d\d(:?\d\d)?))?)?")
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[012])[0-3]\d")
_SERIAL_DATE = re.compile(r"[2-6]\d{4}(\.\d+)?")


@dataclass(frozen=True)
class Conventions:
    """What settles spellings that could be read in two ways.

    Attributes:
        decimal: The decimal mark, "." or ",", for a column in which every value reads both ways, like 1,234.
        day_first: Whether 01/02/2024 is in February, for a column in which every date reads both ways.
        missing: More spellings of a missing value, such as "-9999".
    """

    decimal: str | None = None
    day_first: bool | None = None
    missing: Sequence[str] = ()


def _plain(cell: Any) -> str:
    text = str(cell)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("’", "'")
        text = re.sub(r"(\d{4})年(\d+)月(\d+)日", r"\1-\2-\3", text)
    return text.strip().lower()


def _signed(text: str) -> str:
    """A negative number in the usual form, where it was written (12) or 12-."""
    negative = text[-1] in ")-" and _NEGATIVE.fullmatch(text)
    return f"-{negative[1] or negative[2]}" if negative else text


def _is_number(text: str) -> bool:
    return any(pattern.fullmatch(_signed(text)) for pattern in _WITH_MARK.values())


def infer_kind(column: pd.Series, missing: Sequence[str] = ()) -> str:
    """The kind of most cells: "number", "boolean", "date", "time" or "words". A column with none is "number"."""
    absent, column = MISSING | set(map(_plain, missing)), column.dropna()
    # Rows in a scattered order, so that a sample of them follows no pattern in the table.
    scattered = np.random.default_rng(0).permutation(len(column))
    texts = list(islice((text for text in map(_plain, column.to_numpy()[scattered]) if text not in absent), _SAMPLE))
    name = str(column.name)

    def share(fits: Callable[[str], Any]) -> float:
        return sum(len(text) < 60 and bool(fits(text)) for text in texts) / len(texts)

    def every(fits: Callable[[str], Any]) -> bool:
        return share(fits) == 1 and all(text in absent or fits(text) for text in map(_plain, column.unique()))

    if not texts:
        return "number"
    if re.search(r"(?<![a-z])(date|datum|datetime|timestamp)(?![a-z])", name.lower()) and (
        every(_COMPACT_DATE.fullmatch) or every(_SERIAL_DATE.fullmatch)
    ):
        return "date"
    if is_named_identifier(name):
        return "number" if every(_is_number) else "words"
    if share(_is_number) >= 0.5 or (len(set(texts)) > 12 and share(_MEASURE.fullmatch) > 0.5):
        return "number"
    if share(_DATE.fullmatch) > 0.5:
        return "date"
    if share(re.compile(_CLOCK).fullmatch) > 0.5:
        return "time"
    return "boolean" if every(_BOOLEANS.__contains__) else "words"


class Cells:
    """A column of text, ready to be read as one kind.

    Args:
        column: The text, with row labels for messages as its index.
        origin: Where the column is from, for messages.
        missing: More spellings of a missing value.
        remedy: What to advise when a cell does not fit.
    """

    def __init__(self, column: pd.Series, origin: str, missing: Sequence[str] = (), remedy: str = "") -> None:
        self._column, self._origin, self._remedy = column, origin, remedy
        self._codes, spellings = pd.factorize(column)
        self._spellings = [_plain(cell) for cell in spellings.tolist()]
        absent = MISSING | set(map(_plain, missing))
        self._texts = [text for text in dict.fromkeys(self._spellings) if text not in absent]
        self.has_commas = "," in "".join(self._texts)
        self._sentinels = [float(text) for text in absent if re.fullmatch(r"-?\d+(\.\d+)?", text)]

    def read(self, kind: str, conventions: Conventions) -> pd.Series:
        """Floats for numbers and booleans, timestamps for dates, `datetime.time` for times; NaN or NaT if missing."""
        if kind == "date":
            values = self._dates(conventions.day_first)
        elif kind == "time":
            self._require(re.compile(_CLOCK).fullmatch, "is not a time of day")
            values = self._timestamps([f"2000-01-01 {text}" for text in self._texts], "time of day").dt.time
        elif kind == "boolean":
            truth = _BOOLEANS | {"1": 1.0, "0": 0.0, "1.0": 1.0, "0.0": 0.0}
            self._require(truth.__contains__, "is not true or false")
            values = pd.Series([truth[text] for text in self._texts], dtype=float)
        else:
            values = self._numbers(conventions.decimal)
        positions = np.append(pd.Index(self._texts, dtype=object).get_indexer(self._spellings), -1)[self._codes]
        return values.reindex(positions).set_axis(self._column.index).rename(self._column.name)

    def decimal_mark(self) -> str | None:
        """The decimal mark shown by the first hundred numbers that can be read in only one way, if any."""
        votes = []
        for text in self._texts:
            if ("." in text or "," in text) and not _EITHER_MARK.fullmatch(text):
                votes += [mark for mark, pattern in _WITH_MARK.items() if pattern.fullmatch(_signed(text))]
                if len(votes) >= 100:
                    break
        return max(".,", key=votes.count) if votes else None

    def _numbers(self, decimal: str | None) -> pd.Series:
        mark = self.decimal_mark() or decimal
        if mark is None:
            self._require(
                lambda text: not _EITHER_MARK.fullmatch(_signed(text)),
                "may have a decimal mark or a thousands separator",
                "Say which with --decimal point or --decimal comma, or write the numbers without separators.",
            )
        mark = mark or "."
        problem = "is not a number" if mark == "." else "is not a number with a decimal comma"
        to_point = str.maketrans({" ": None, "'": None, ".": None, ",": None} | {mark: "."})

        def number(text: str) -> float:
            if mark == "." and text.removeprefix("-").replace(".", "", 1).isdecimal():  # Most cells, and quick.
                return float(text)
            if not _WITH_MARK[mark].fullmatch(_signed(text)):
                raise self._error(text, problem)
            return float(_signed(text).translate(to_point))

        values = pd.Series(map(number, self._texts), dtype=float)
        if np.isinf(values).any():
            raise self._error(self._texts[np.isinf(values).argmax()], "is infinite", "Correct it or leave it empty.")
        return values.mask(values.isin(self._sentinels))

    def _dates(self, day_first: bool | None) -> pd.Series:
        if self._texts and all(map(_SERIAL_DATE.fullmatch, self._texts)):
            days = pd.Series([float(text) for text in self._texts])
            return pd.Timestamp("1899-12-30") + pd.to_timedelta((86400 * days).round(), unit="s")
        self._require(lambda text: _DATE.fullmatch(text) or _COMPACT_DATE.fullmatch(text), "is not a date")
        year_last = [found for text in self._texts if (found := re.match(_YEAR_LAST, text))]
        day_first = self._day_first(year_last, day_first)

        def year_first(found: re.Match[str]) -> str:
            day, month = (found[1], found[3]) if day_first else (found[3], found[1])
            year = int(found[4]) + (0 if len(found[4]) == 4 else 2000 if int(found[4]) < 69 else 1900)
            if int(month) > 12:
                raise self._error(found.string, "has its day and month in another order than other rows")
            return f"{year}-{month:0>2}-{day:0>2}"

        dates = self._timestamps([re.sub(f"^{_YEAR_LAST}", year_first, text) for text in self._texts], "date")
        zoned = any((found := _DATE.fullmatch(text)) and found["zone"] for text in self._texts[:100])
        return dates if zoned else dates.dt.tz_localize(None)

    def _day_first(self, dates: list[re.Match[str]], stated: bool | None) -> bool | None:
        lead = sum(int(found[1]) > 12 for found in dates) - sum(int(found[3]) > 12 for found in dates)
        if lead or stated is not None:
            return lead > 0 if lead else stated
        for found in dates:
            if found[2] != "." and int(found[1]) != int(found[3]):
                remedy = "Say which with --dates day-first or --dates month-first, or write dates as 2024-01-31."
                raise self._error(found.string, "may have the day or the month first", remedy)
        return True

    def _timestamps(self, texts: list[str], noun: str) -> pd.Series:
        upper = pd.Series([text.upper() for text in texts], dtype=object)
        values = pd.to_datetime(upper, format="mixed", utc=True, errors="coerce")
        if values.isna().any():
            raise self._error(self._texts[values.isna().argmax()], f"is not a valid {noun}")
        return values

    def _require(self, fits: Callable[[str], Any], problem: str, remedy: str = "") -> None:
        for text in self._texts:
            if not fits(text):
                raise self._error(text, problem, remedy)

    def _error(self, text: str, problem: str, remedy: str = "") -> ValueError:
        at = int(np.argmax(self._codes == self._spellings.index(text)))
        place = f"{self._origin}, row {self._column.index[at]}, column {self._column.name!r}"
        return ValueError(f"{place}: {self._column.iloc[at]!r:.80} {problem}. {remedy or self._remedy}".strip())
