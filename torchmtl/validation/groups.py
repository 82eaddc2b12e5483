"""Groups of rows that are held out together, because they are not independent."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmtl.data.arguments import Arguments, require_aligned, row_order
from torchmtl.data.names import find_columns
from torchmtl.data.schema import Schema
from torchmtl.data.tables.record import NUMERIC

STRETCHES = 10  # into which times are cut


def group_ids(groups: Any, rows: int) -> Tensor:
    """An id per row. Labels are groups as they are; times and other running numbers are cut into ten stretches.

    Args:
        groups: A value per row.
        rows: The number of rows that were given to `fit`.
    """
    from torchmtl.data.features.frames import as_frame, parse_frame
    from torchmtl.data.tables.parse import Parsed

    if isinstance(groups, str) or not (hasattr(groups, "__len__") or isinstance(groups, Parsed)):
        raise ValueError(f"groups must hold a value per row, such as frame['month'], not {groups!r:.60}.")
    table = groups.frame if isinstance(groups, Parsed) else as_frame(groups)
    if table.shape != (rows, 1):
        raise ValueError(f"groups has shape {table.shape}, but there are {rows} rows. Give one value per row.")
    column = table.iloc[:, 0].rename("groups")
    if column.isna().any():
        raise ValueError(f"groups is missing at row {np.argmax(column.isna())}. Give every row a group.")
    ids = torch.tensor(column.factorize()[0])
    try:
        parsed = parse_frame(groups if isinstance(groups, Parsed) else column, keep_all=True)
    except ValueError:  # labels such as "1", "2", "3a"
        return ids
    ((name, reading),) = parsed.record.items()
    if isinstance(reading, str) or reading.kind in ("category", "text") or parsed.frame[name].isna().any():
        return ids
    return _ordered(torch.tensor(parsed.frame[name].to_numpy()), reading.kind)


def grouping(arguments: Arguments, rows: int) -> dict[str, Any]:
    """What a fit keeps for its report: the ids of any `groups`, the column that held them, and X's `row_order`."""
    groups = arguments.values["groups"]
    ids = None if groups is None else group_ids(groups, rows)
    return {"ids": ids, "column": arguments.columns.get("groups"), "order": arguments.order}


def with_new_groups(before: Tensor | None, ids: Tensor | None, rows: int) -> Tensor | None:
    """A fit's ids, then those of an update's rows. Its groups are new ones, and without any each row is one."""
    if before is None and ids is not None:
        raise ValueError("This model was fitted without groups. Leave them out, or fit again with them.")
    if before is None:
        return None
    return torch.cat([before, (torch.arange(rows, device="cpu") if ids is None else ids).to(before) + before.max() + 1])


def given_groups(groups: Any, kept: dict[str, Any], rows: int) -> Tensor | None:
    """The ids for a report's `groups`, by default those of the fit. None without any, or if it names a feature."""
    if groups is None or (isinstance(groups, str) and groups == kept["column"]):
        return None if kept["ids"] is None else kept["ids"].cpu()
    if isinstance(groups, str):
        return None
    require_aligned({"the fitted X": kept["order"], "groups": row_order(groups)})
    return group_ids(groups, rows)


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
    kind = schema.record[field["name"]].kind
    return block.argmax(1) if kind == "category" else _ordered(block[:, 0], kind)


def _ordered(values: Tensor, kind: str) -> Tensor:
    """Numbers are labels unless most rows have their own, or there are many and they are not whole."""
    distinct, position, counts = values.unique(return_inverse=True, return_counts=True)
    running = len(distinct) > len(values) / 2 or (len(distinct) > 10 * STRETCHES and (distinct % 1).any())
    if len(distinct) <= STRETCHES or (kind in NUMERIC and not running):
        return position
    return ((counts.cumsum(0) - counts) * STRETCHES // len(values))[position]
