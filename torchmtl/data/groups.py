"""Groups of rows that are held out together, because they are not independent."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmtl.data.arrays import as_array, is_frame
from torchmtl.data.names import find_columns
from torchmtl.data.schema import Schema

STRETCHES = 10  # into which times are cut


def group_ids(groups: Any, rows: int) -> Tensor:
    """An id per row. Labels are groups as they are; times and other running numbers are cut into ten stretches.

    Args:
        groups: A value per row.
        rows: The number of rows that were given to `fit`.
    """
    from torchmtl.data.frames import as_frame, encode_field, infer_field

    if isinstance(groups, str) or not hasattr(groups, "__len__"):
        raise ValueError(f"groups must hold a value per row, such as frame['month'], not {groups!r:.60}.")
    table = as_frame(groups if is_frame(groups) else as_array(groups, "groups"))
    if table.shape != (rows, 1):
        raise ValueError(f"groups has shape {table.shape}, but there are {rows} rows. Give one value per row.")
    column = table.iloc[:, 0].rename("groups")
    if column.isna().any():
        raise ValueError(f"groups is missing at row {np.argmax(column.isna())}. Give every row a group.")
    ids = torch.tensor(column.factorize()[0])
    try:
        field = infer_field(column, keep_all=True)
    except ValueError:  # labels such as "1", "2", "3a"
        return ids
    if isinstance(field, str) or field["kind"] not in ("number", "date", "time"):
        return ids
    values = torch.tensor(encode_field(column, field)[:, 0])
    return ids if values.isnan().any() else _ordered(values, field["kind"])


def named_groups(name: str, schema: Schema, dense: Tensor) -> Tensor:
    """`group_ids` of a feature, from rows as `schema` encoded them."""
    remedy = f"Pass the column's values instead, as in groups=frame[{name!r}]."
    fields = {field["name"]: field for field in schema.fields if field["outputs"]}
    try:
        field = fields[find_columns([name], list(fields), "X")[0]]
    except ValueError:
        raise ValueError(f"The model keeps no column {name!r} to group by. {remedy}") from None
    block = dense[:, [column for column, at in enumerate(schema.groups) if at == field["position"]]]
    if block.isnan().any():
        raise ValueError(f"Column {name!r} has missing values. Give every row a group. {remedy}")
    return block.argmax(1) if field["kind"] == "category" else _ordered(block[:, 0], field["kind"])


def _ordered(values: Tensor, kind: str) -> Tensor:
    """Numbers are labels unless most rows have their own, or there are many and they are not whole."""
    distinct, position, counts = values.unique(return_inverse=True, return_counts=True)
    running = len(distinct) > len(values) / 2 or (len(distinct) > 10 * STRETCHES and (distinct % 1).any())
    if len(distinct) <= STRETCHES or (kind == "number" and not running):
        return position
    return ((counts.cumsum(0) - counts) * STRETCHES // len(values))[position]
