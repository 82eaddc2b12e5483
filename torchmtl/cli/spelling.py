"""Tell a label that may be mistyped from one that is plainly new."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torchmtl.data.names import words


def near_spellings(new: Sequence[str], known: Sequence[str]) -> dict[str, str]:
    """For each new label that has one, a known or an earlier new label that is one slip of the hand away.

    Labels that differ in a number or in a code of one or two letters, as "site 12" and "site 13" do, are not near.
    """
    first: dict[tuple[str, str], str] = {}
    found = {}
    for position, label in enumerate([*known, *new] if new else []):
        near = {first.setdefault(slip, label) for slip in _slips(label)} - {label}
        if near and position >= len(known):
            found[label] = min(near)
    return found


def _slips(label: str) -> set[tuple[str, str]]:
    """Two labels share one of these if a letter is changed, added or dropped, or two are swapped."""
    parts = re.findall(r"\d+|[^\d ]+", words(label))
    codes = " ".join(part.lstrip("0") for part in parts if part.isdigit() or len(part) <= 2)
    text = "".join(part for part in parts if not part.isdigit())
    slips = {f"{text[:at]}?{text[at + gone :]}" for at in range(len(text) + 1) for gone in (0, 1)}
    slips |= {f"{text[:at]}{sorted(text[at : at + 2])}{text[at + 2 :]}" for at in range(len(text) - 1)}
    return {(codes, slip) for slip in slips}
