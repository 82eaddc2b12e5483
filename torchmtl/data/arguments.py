"""The arguments that go with X, a value per row. With a frame, they may name its columns."""

from __future__ import annotations

from collections.abc import Collection
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from torchmtl.data.arrays import as_array, comes_from, is_frame
from torchmtl.data.names import find_columns, simplified
from torchmtl.data.tables.record import Conventions

if TYPE_CHECKING:
    import pandas as pd

_NUMBERS = ("y", "sample_weight")


class Arguments(NamedTuple):
    """X without the columns that were named; each argument's values, and any column it named; X's `row_order`."""

    X: Any
    values: dict[str, Any]
    columns: dict[str, str]
    order: list[int] | None


def resolve(
    X: Any,
    given: dict[str, Any],
    *,
    keep_all: bool | None = None,
    unwanted: Collection[Any] = (),
    kept: Collection[Any] = (),
) -> Arguments:
    """Look up the arguments that name columns, and check that pandas objects are in the same order.

    Args:
        given: By name. "y" and "sample_weight" are read as numbers. Where "task" names no column, it is one label.
        keep_all: If given, a frame's features are read too, as `Schema.infer` would, with the rest of each row in view.
        unwanted: Other arguments, whose columns X may have.
        kept: Other arguments, whose columns are features whatever else they are.
    """
    require_aligned(orders := {name: row_order(value) for name, value in {"X": X if given else None, **given}.items()})
    if not is_frame(X) or comes_from(X, "torchmtl") or not (given or unwanted):
        return Arguments(X, given, {}, orders["X"])
    import narwhals as nw

    from torchmtl.data.features.frames import as_frame
    from torchmtl.data.tables.cells import Table
    from torchmtl.data.tables.parse import infer

    frame, y = as_frame(X), given.get("y")
    named = {role: name for role, name in given.items() if isinstance(name, str)}
    if "y" not in named and not has_column(X, named.get("task")):
        named.pop("task", None)
    named = {role: find_columns([name], list(frame), "X")[0] for role, name in named.items()}
    numbers = [name for role, name in named.items() if role in _NUMBERS]
    wide = find_columns(y, list(frame), "X") if isinstance(y, list) and y and isinstance(y[0], str) else []
    if len(set(taken := [*wide, *(name for role, name in named.items() if role != "groups")])) < len(taken):
        raise ValueError(f"{' and '.join(named)} must name different columns.")
    dropped = {*named.values(), *wide, *(find_columns([n], list(frame), "X")[0] for n in unwanted if has_column(X, n))}
    needed = {find_columns([name], list(frame), "X")[0] for name in kept if has_column(X, name)}
    dropped -= needed & {named.get("groups")}
    features = [name for name in frame if name not in dropped]
    roles = dict.fromkeys(features if keep_all is not None else (), "feature") | dict.fromkeys(numbers + wide, "number")
    roles |= dict.fromkeys(needed.intersection(roles, features), "groups")  # read even if it looks like a row number
    parsed = (
        infer([Table("X", _beside(frame, given))], roles, Conventions(), keep_all=bool(keep_all)) if roles else None
    )
    values = given | {role: frame[name] for role, name in named.items()}
    if parsed is not None:
        read = parsed.frame.set_axis(frame.index)
        values |= {role: read[name] for role, name in named.items() if role in _NUMBERS}
        values |= {"y": read[wide]} if wide else {}
    if parsed is not None and keep_all is not None:
        X = parsed.only(features)
    elif dropped:
        X = nw.from_native(X)[:, [at for at, name in enumerate(frame) if name not in dropped]].to_native()
    return Arguments(X, values, named, orders["X"])


def column_name(X: Any, column: Any) -> Any:
    """A position in a frame as that column's name, which still holds when others are taken out. The rest as it is."""
    names = _names(X)
    is_position = isinstance(column, Integral) and not isinstance(column, bool) and 0 <= int(column) < len(names)
    return str(names[column]) if is_position else column


def _beside(frame: pd.DataFrame, given: dict[str, Any]) -> pd.DataFrame:
    """The frame with the tasks and labels that were given apart from it, since totals are told by those too."""
    for role in ("task", "y"):
        if role in given and role not in frame and not isinstance(given[role], Tensor):
            values = (
                given[role] if str(getattr(given[role], "dtype", "")) == "category" else as_array(given[role], role)
            )
            frame = frame.assign(**{role: getattr(values, "array", values)}) if values.shape == (len(frame),) else frame
    return frame


def task_labels(X: Any, task: Any, column: str | None = None, known: Collection[Any] = ()) -> Any:
    """The tasks of rows to predict: `task`, or the column that it names, or without it the fit's task `column`."""
    task = column if task is None and has_column(X, column) else task
    if isinstance(task, str) and task not in known and (task == column or has_column(X, task)):
        return column_values(X, task)
    require_aligned({"X": row_order(X), "task": row_order(task)} if hasattr(task, "iloc") else {})
    return task


def has_column(X: Any, name: Any) -> bool:
    """Whether `name` names a column of a frame, up to letter case and spacing."""
    return isinstance(name, str) and simplified(name) in map(simplified, _names(X))


def _names(X: Any) -> list[Any]:
    return list(getattr(X, "column_names" if comes_from(X, "pyarrow") else "columns", ()))


def plain_frame(X: Any) -> Any:
    """The frame of rows that have been read already. Any other X as it is."""
    return X.frame if comes_from(X, "torchmtl") else X


def are_columns(X: Any, value: Any) -> bool:
    """Whether `value` is a list of the names of a frame's columns, and not one of a label for each row."""
    if not (is_frame(X) and isinstance(value, list | tuple) and value and all(isinstance(v, str) for v in value)):
        return False
    if len(value) != X.shape[0]:
        return has_column(plain_frame(X), value[0]) or has_column(plain_frame(X), value[-1])
    return len(set(value)) == len(value) > 1 and all(has_column(plain_frame(X), name) for name in value)


def column_values(X: Any, value: Any, default: str | None = None) -> Any:
    """The column or columns that `value` names; without it the `default` one, if X has that; or else `value`."""
    value = default if value is None and has_column(plain_frame(X), default) else value
    if not (are_columns(X, value) or (isinstance(value, str) and is_frame(X))):
        return value
    from torchmtl.data.features.frames import as_frame

    frame = as_frame(plain_frame(X))
    found = find_columns([value] if isinstance(value, str) else value, list(frame), "X")
    return frame[found[0] if isinstance(value, str) else found]


def row_order(values: Any) -> list[int] | None:
    """For a pandas frame or series, a digest of the labels in its index, and one of their order."""
    if not (comes_from(values, "pandas") and hasattr(values, "iloc")):
        return None
    from pandas.util import hash_pandas_object

    hashes = hash_pandas_object(values.index).to_numpy() >> np.uint64(1)
    return [int(hashes.sum()) >> 1, int((hashes * np.arange(len(hashes), dtype=np.uint64)).sum()) >> 1]


def require_aligned(orders: dict[str, list[int] | None]) -> None:
    """Raise if two of these `row_order`s have the same labels in different orders."""
    first: dict[int, tuple[str, int]] = {}
    for name, order in orders.items():
        if order is not None and (other := first.setdefault(order[0], (name, order[1])))[1] != order[1]:
            raise ValueError(
                f"The index of {name} has the labels of {other[0]}'s in another order, and rows are paired by "
                f"position. Align them with .loc or, if the positions are right, pass {name}.to_numpy()."
            )
