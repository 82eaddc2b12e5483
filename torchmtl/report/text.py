"""Numbers, names and tables as plain text."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Collection, Sequence


def number(value: float) -> str:
    """Four significant digits; a dash for NaN."""
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:#.4g}"


def percent(value: float) -> str:
    """A signed percentage; a dash for NaN."""
    if math.isnan(value):
        return "-"
    return "<-999%" if value < -9.99 else f"{value:+z.1%}"


def one_line(name: object) -> str:
    """A name with its line breaks and other control characters spelt out."""
    return "".join(c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in str(name))


def aligned(rows: Sequence[Sequence[str]], *, left: Collection[int] = (0,)) -> str:
    """Rows of cells in columns, flush right but for the columns `left`. Wide characters count double."""
    from tabulate import tabulate

    sides = ["right"] * len(rows[0])
    for position in left:
        sides[position] = "left"
    return tabulate(rows, tablefmt="plain", colalign=sides, disable_numparse=True, preserve_whitespace=True)
