"""Numbers as people write them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchmtl.data.tables.cells import SAMPLE, Cells, matches

BOOLEANS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_DIGITS = r"(\d+|[1-9]\d{0,2}([ 'G]\d{3})+|[1-9]\d?(G\d\d)+G\d{3})"
_SIZE = rf"(({_DIGITS}(D\d*)?|D\d+)(e[+-]?\d+)?|inf|infinity)"
_SIGNED = rf"[+-]?{_SIZE}|\({_SIZE}\)|{_SIZE}-"
_WITH_MARK = {mark: _SIGNED.replace("D", f"[{mark}]").replace("G", re.escape(other)) for mark, other in (".,", ",.")}
NUMBER = "|".join(_WITH_MARK.values())
_EITHER_MARK = r"[-+(]?[1-9]\d{0,2}[.,]\d{3}[-)]?"
_CODE = r"-9{3,}(\.9+)?|9{4,}(\.9+)?|9{5,}0|999\.9+"


def shown_mark(text: pa.Array) -> str | None:
    """The decimal mark of most of the numbers that can be read in only one way, if there are any."""
    for part in (text[:SAMPLE], text[SAMPLE:]):
        marked = part.filter(pc.or_(pc.match_substring(part, "."), pc.match_substring(part, ",")))
        votes = {mark: len(marked) and matches(marked, pattern).true_count for mark, pattern in _WITH_MARK.items()}
        if votes["."] != votes[","]:
            return max(votes, key=votes.__getitem__)
    return None


def read_plain(cells: Cells) -> tuple[np.ndarray, str | None] | None:
    """Most columns, quickly: the values and the mark of whole numbers, or of bare ones whose sample shows its mark."""
    some = cells.sample.text
    mark = shown_mark(some)
    if matches(some, rf"-?\d+([{mark}]\d+)?(e[-+]\d+)?" if mark else r"-?\d+").false_count:
        return None
    text = cells.written if some.null_count > cells.sample.raw.null_count else cells.raw
    text = pa.chunked_array(map(_swap_marks, text.chunks), text.type) if mark == "," else text
    with suppress(pa.ArrowInvalid):
        return text.cast(pa.float64() if mark else pa.int64()).to_numpy(), mark
    return None


def _swap_marks(text: pa.Array) -> pa.Array:
    nulls, offsets, data = text.buffers()
    swapped = pa.py_buffer(data.to_pybytes().translate(bytes.maketrans(b".,", b",.")))
    return pa.Array.from_buffers(text.type, len(text), [nulls, offsets, swapped], offset=text.offset)


def settle_mark(cells: Cells, recorded: str | None, span: Sequence[float] | None, usual: str | None) -> str | None:
    """The decimal mark of a column that does not show its own; None if it makes no difference.

    The two readings of 1,234 differ a thousandfold, so the fit's `span` often rules one out.
    """
    ambiguous = matches(cells.text, _EITHER_MARK)
    if not ambiguous.true_count:
        return None
    likely = None
    if span is not None and any(span):
        low, high = 0 if span[0] * span[1] <= 0 else min(map(abs, span)), max(map(abs, span))
        sizes = [np.abs(_convert(cells.text.filter(ambiguous), mark)) for mark in ".,"]
        point, comma = (np.abs(np.log(size / size.clip(low, high))).mean() for size in sizes)
        likely = None if abs(point - comma) < np.log(1000) / 2 else "." if point < comma else ","
    mark = likely or recorded or usual
    if mark is None or recorded not in (None, mark):
        raise cells.error(ambiguous, "may have a decimal mark or a thousands separator", "decimal")
    return mark


def read_numbers(cells: Cells, mark: str, *, booleans: bool) -> np.ndarray:
    """The text cells as numbers; with `booleans`, true and false are 1 and 0."""
    text = cells.text
    if booleans:
        spelling = pc.index_in(text, pa.array(BOOLEANS.keys(), text.type))
        text = pc.coalesce(pa.array(BOOLEANS.values(), text.type).take(spelling), text)
    if (wrong := pc.invert(matches(text, _WITH_MARK[mark]))).true_count:
        raise cells.error(wrong, "is not a number" + " with a decimal comma" * (mark == ","))
    return _convert(text, mark)


def _convert(text: pa.Array, mark: str) -> np.ndarray:
    negative = pc.or_(pc.ends_with(text, ")"), pc.ends_with(text, "-")).fill_null(False)
    text = pc.ascii_ltrim(pc.ascii_rtrim(text, ")-"), "(+")
    for old, new in ((" ", ""), ("'", ""), ("," if mark == "." else ".", ""), (",", ".")):
        if pc.match_substring(text, old).true_count:
            text = pc.replace_substring(text, old, new)
    return np.where(negative, -1, 1) * np.asarray(text.cast(pa.float64()))


def missing_code(values: np.ndarray, span: Sequence[float], fitted: Sequence[float] | None) -> tuple[float, str] | None:
    """A number like -9999, and its spelling, that lies far from the `fitted` span or else the rest of its column."""
    for extreme in span:
        digits = None if extreme.is_integer() else 7  # a float32 holds 999.9 as 999.900024
        code = np.format_float_positional(extreme, digits, fractional=False, trim="-")
        if re.fullmatch(_CODE, code):
            others = values[values != extreme] if fitted is None else np.clip([extreme], fitted[0], fitted[1])
            if np.fmin.reduce(np.abs(others - extreme), initial=np.nan) > 0.8 * abs(extreme):
                return extreme, code
    return None
