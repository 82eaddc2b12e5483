"""What a column holds, judged from a sample of its cells."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import cache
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
# These describe forms of cells, in which a whole number is 9, any other is 9.9, and a currency's sign is $.
_AMOUNT = r"[-+(]?(9\.9|[a-z]{0,3}\$[ .(-]*[9.]+[kmb)]?|[9.]+ ?([a-z]{0,3}\$\.?|%))\)?"
_MEASURE = (
    r"[(<>≤≥=~≈$ .+-]*9(( ?(±|\+/-) ?9)?\D{0,16}((?<=m)9)?|([a-z'\" ]{1,8}9){1,2}\D{1,8}| 9/9)"  # 9 kg, 9h 9min
    r"|(?![a-qs-z]9)\D{0,10}9\.9.{0,16}"  # pH 7.1 and rand, but not the diagnosis E11.9
)
_NON_DETECT = r"[<≤].*|n[./]?d\.?|[bn]dl|lo[dq]|trace|(not |non-?|un)detect.*|below .*"
_CURRENCIES = "kr rs rp rm fr zł kč lei tl ksh руб грн лв ca approx"  # beside the ISO codes; and two words for "about"


def infer_kind(cells: Cells) -> str:
    """The kind of most cells. A column of measurements is "number" however they are written, so never read as words."""
    name = str(cells.column.name)
    if cells.column.dtype.kind in "iuf" and not re.search(_DATE_NAME, name.lower()):
        return "number"
    if "complex" in (some := cells.sample).parts:
        raise ValueError(f"Column {name!r} holds complex numbers. Split it into real columns.")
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
    varied = len(texts) > min(_FEW, rows / 2)
    forms = Counter(_form(text[:60], varied) for text in texts)
    measure = _MEASURE if varied else "9" if any(re.fullmatch(_NON_DETECT, form) for form in forms) else _AMOUNT
    usual = [form for form, _ in forms.most_common(_FEW // 2) if re.fullmatch(measure, form)]  # Streets are many.
    return 2 * sum(count for form, count in forms.items() if form in usual or re.fullmatch(_AMOUNT, form)) > len(texts)


def _form(text: str, varied: bool) -> str:
    def number(found: re.Match[str]) -> str:
        return "9" if found[0].isdecimal() else "9.9" if re.fullmatch(NUMBER, found[0]) else "version"

    form = re.sub(r"\d+([.,']\d+| \d{3}\b)*(e[-+]\d+)?", number, text)
    form = "".join("$" if unicodedata.category(sign) == "Sc" else sign for sign in form)
    if "9.9" in form or (varied and "9" in form):  # A few like "RM 101" may be rooms.
        form = re.sub(r"[^\W\d]+", lambda word: "$" if word[0] in _currencies() else word[0], form)
    return form


@cache
def _currencies() -> set[str]:
    from babel.numbers import list_currencies

    return {code.lower() for code in list_currencies()} | set(_CURRENCIES.split())
