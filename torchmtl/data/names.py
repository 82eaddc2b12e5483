"""Find names as people write them, and say what they may have meant."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence


def simplified(name: object) -> str:
    """A name without regard to letter case, spaces and underscores."""
    return re.sub(r"[\s_\u200b\ufeff]+", "", unicodedata.normalize("NFKC", str(name)).casefold())


def words(name: str) -> str:
    """The words of a name, in lower case with single spaces between: "visitNo." is "visit no"."""
    return " ".join(re.findall(r"[^\W_]+°?|#", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower()))


def tidy(text: str) -> str:
    """Text with single spaces between its words, and accents joined to their letters."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def listing(names: Sequence[object], limit: int = 12) -> str:
    """The first names, quoted, and how many more there are."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(repr(name) for name in names[:limit]) + more


def suggestion(name: object, known: Iterable[object]) -> str:
    """A sentence with the known names nearest to `name`, or else the first of them."""
    known = list(known)
    spelt = {simplified(other): other for other in known}
    near = difflib.get_close_matches(simplified(name), spelt)
    return f"Did you mean {listing([spelt[key] for key in near])}?" if near else f"There are: {listing(known)}."


def find_columns(wanted: Iterable[str], columns: Sequence[str], where: str) -> list[str]:
    """For each wanted name, the column that has it exactly or else up to letter case and spacing."""
    wanted = list(wanted)
    present, taken = set(columns), set(wanted)
    loose: dict[str, list[str]] = {}
    for column in columns:
        if column not in taken:
            loose.setdefault(simplified(column), []).append(column)
    found = []
    for name in wanted:
        matches = [name] if name in present else loose.get(simplified(name), [])
        if not matches:
            raise ValueError(f"{where} has no column {name!r}. {suggestion(name, columns)}")
        if len(matches) > 1:
            raise ValueError(f"In {where}, {name!r} could be any of {listing(matches)}. Spell it exactly.")
        found.append(matches[0])
    return found
