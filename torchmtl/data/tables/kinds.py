"""What a column holds, judged from a sample of its cells."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow.compute as pc

from torchmtl.data.features.identifiers import is_named_identifier
from torchmtl.data.tables.cells import Cells, matches
from torchmtl.data.tables.dates import CLOCK, COMPACT, DAYS, DURATION, SERIAL, is_date
from torchmtl.data.tables.numbers import BOOLEANS, NUMBER
from torchmtl.data.text import count_words

MAX_DENSE_LEVELS = 50
_FEW = 12  # So many doses or sizes, such as 10 mg, may well be meant as labels.
_DATE_NAME = r"(?<![a-z])(date|datum|datetime|timestamp)(?![a-z])"
_AMOUNT = r"[-+(]?(9\.9|[a-z]{0,3}\$ ?-?[9.]+[kmb]?|[9.]+ ?([a-z]{0,3}\$|%))\)?"
_SIGN = r"[(<>≤≥=~≈]*|ca|approx|kr|rs|rp|rm|fr|ft|zł|kč|lei|tl|ksh|руб|грн"  # and the ISO codes of currencies
_UNIT = r"( ?(±|\+/-) ?[9.]+)?\D{0,16}((?<=m)9)?|([a-z'\" ]{1,8}9){1,2}\D{1,8}"  # kg, ± 0.2, µg/m3, h 30min


def infer_kind(cells: Cells) -> str:
    """The kind of most cells. A column of measurements is "number" however they are written, so never read as words."""
    name = str(cells.column.name)
    if cells.column.dtype.kind in "iuf" and not re.search(_DATE_NAME, name.lower()):
        return "number"
    some = cells.sample
    spellings = Counter(some.text.drop_null().to_pylist())
    counts = Counter({kind: part.count() for kind, part in some.parts.items() if kind != "text"})
    counts["number"] += (is_number := matches(some.text, NUMBER)).true_count
    for text, count in Counter(some.text.filter(pc.invert(is_number)).to_pylist()).items():
        counts[_kind_of(text)] += count
    total = counts.total()

    def every(pattern: str) -> bool:
        return not matches(some.text, pattern).false_count and not matches(cells.text, pattern).false_count

    if counts["number"] == total:
        dated = total and re.search(_DATE_NAME, name.lower())
        typed = map(str, cells.parts["number"].dropna().unique()) if dated and "number" in cells.parts else ()
        pattern = rf"{COMPACT}(\.0)?|{SERIAL}"
        return "date" if dated and every(pattern) and all(re.fullmatch(pattern, n) for n in typed) else "number"
    if counts["boolean"] == total and every("|".join(BOOLEANS)):
        return "boolean"
    if spellings.total() == total and every(DAYS):
        return "duration"
    if not is_named_identifier(name):
        if 2 * counts["number"] >= total:
            return "number"
        if 2 * (counts["time"] + counts["duration"]) > total:
            return "duration" if counts["duration"] else "time"
    if 2 * counts["date"] > total:
        return "date"
    typed = map(str, some.parts["number"].dropna().unique()) if "number" in some.parts else ()
    if not is_named_identifier(name) and _are_measurements([*typed, *spellings], total):
        return "number"
    words = [1 if text.isascii() and " " not in text else count_words(text[:200]) for text in spellings]
    return "text" if len(words) > min(MAX_DENSE_LEVELS, total / 2) and np.mean(words) >= 2.5 else "category"


def _kind_of(text: str) -> str:
    tests: dict[str, Callable[[str], Any]] = {
        "boolean": BOOLEANS.__contains__,
        "time": re.compile(rf"(?!(2[4-9]|[3-9]\d):\d\d:){CLOCK}").fullmatch,
        "duration": re.compile(DURATION).fullmatch,
        "date": is_date,
    }
    return next((kind for kind, fits in tests.items() if len(text) < 60 and fits(text)), "words")


def _are_measurements(texts: list[str], rows: int) -> bool:
    """Whether these distinct cells are mostly numbers, be they bare among non-detects or marked with a unit."""
    plain = ("".join("$" if unicodedata.category(sign) == "Sc" else sign for sign in text[:60]) for text in texts)
    # Every number becomes 9, or 9.9 if it is more than digits.
    forms = Counter(
        re.sub(r"\d+(([.,']\d+| \d{3}\b)+(e[-+]?\d+)?)?", lambda n: "9.9" if n[1] else "9", t) for t in plain
    )
    usual = (
        dict(forms.most_common(_FEW // 2)) if len(texts) > min(_FEW, rows / 2) else {}
    )  # Streets are many; units few.
    marked = (n for form, n in forms.items() if re.fullmatch(_AMOUNT, form) or (form in usual and _is_measure(form)))
    return 2 * sum(marked) > len(texts)


def _is_measure(form: str) -> bool:
    """A number before a unit, or after a sign or currency; or one with decimals after any word. Not "site 12"."""
    from babel.numbers import list_currencies

    if not (found := re.fullmatch(rf"(?P<word>\D{{0,8}}?)[-+ .]*9(?P<decimals>\.9)?({_UNIT})", form)):
        return False
    word = found["word"]
    is_code = len(word) == 1 and word != "r"  # such as the diagnosis E11.9, but not rand
    return bool(re.fullmatch(_SIGN, word) or word.upper() in list_currencies() or (found["decimals"] and not is_code))
