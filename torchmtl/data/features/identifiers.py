"""Tell row numbers and identifiers from features.

Values alone cannot do it: a day index or a dose may count 1, 2, 3 just as a row number does. So a column of numbers
is set aside only when its name says so too. Nor can a name alone: a "clinic_id" that many rows share is a category.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd

from torchmtl.data.names import words

_NUMBER = r"(no|nr|num|number|index|idx|key|#)"
_THING = (
    r"(rows?|line|rec|record|obs|observation|entry|case|sample|serial|seq|item|order|invoice|ticket|s|sl|sr|lfd"
    r"|patient|subject|participant|respondent|customer)"
)
_ROW_NUMBER = re.compile(
    rf"({_THING} ?)?{_NUMBER}|{_THING}|row ?(id|names?)|n°|nº|pk|sn|序号|编号|(unnamed|(index )?level) \d+|"
)
_IDENTIFIER = re.compile(r"(.* )?(id|uuid|guid|identifier)|id .*")


def is_named_identifier(name: str) -> bool:
    """Whether a name is like "id", "patient_id" or "sampleID"."""
    return bool(_IDENTIFIER.fullmatch(words(name)))


def holds_labels(name: str, kind: str, values: Any) -> bool:
    """Whether a column of whole numbers or phrases is a category: it is named like "clinic_id", and values repeat."""
    if kind not in ("number", "text") or not is_named_identifier(name) or _ROW_NUMBER.fullmatch(words(name)):
        return False
    values = values[~pd.isna(values)]
    return (kind == "text" or _are_whole(values)) and not _seldom_repeat(values, 0)


def why_not_a_feature(name: str, kind: str, values: Any, *, keep: bool) -> str | None:
    """The reason to ignore a column that has been read, if there is one. With `keep`, only being empty is one."""
    if (empty := pd.isna(values[0]) and pd.isna(values).all()) or keep:
        return "empty" if empty else None
    named, named_row_number = is_named_identifier(name), _ROW_NUMBER.fullmatch(words(name))
    if kind == "category" or (kind == "text" and named):
        own = _seldom_repeat(values[~pd.isna(values)], 0 if named else 10)
        return "an identifier: nearly every row has its own value" if own else None
    if kind != "number" or not (named_row_number or named) or not _are_whole(values := values[~np.isnan(values)]):
        return None
    if not named_row_number:
        return "an identifier: nearly every row has its own value"
    # "No" may be a row number, restarting in each file and then shuffled, or nitric oxide, whose values bunch up.
    commonest = np.unique(values, return_counts=True)[1].max()
    counts_up = np.count_nonzero(np.diff(values) == 1) >= 0.6 * len(values)
    return "a row number" if counts_up or commonest <= max(1, 0.005 * len(values)) else None


def _are_whole(values: np.ndarray) -> bool:
    return bool((values == values.round()).all())


def _seldom_repeat(values: Any, least: int) -> bool:
    """Whether nearly every row has its own value, and there are `least` values or more."""
    return len(pd.unique(values)) >= max(least, 0.9 * len(values))
