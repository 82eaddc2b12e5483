"""From the tables and columns that the options name to the arguments of an estimator."""

from __future__ import annotations

import json
import unicodedata
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from torchmtl.data import reading
from torchmtl.data.cells import Conventions
from torchmtl.data.frames import is_free_text, why_ignored
from torchmtl.data.names import find_columns, listing, simplified
from torchmtl.data.tables import Table, read_table


@dataclass
class Layout:
    """What `predict` must know to read a table as the fit did.

    Attributes:
        kinds: How to read each feature column.
        levels: The labels of each feature column of categories.
        task: The task column, or None if each file is a task.
        tasks: The task labels.
        to: The target task of a transfer.
        stated: The options `missing`, `decimal` and `dates` of the fit.
    """

    kinds: dict[str, str]
    levels: dict[str, list[str]]
    task: str | None
    tasks: list[str]
    to: str | None
    stated: dict[str, Any]

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1, ensure_ascii=False)


@dataclass
class Training:
    """The rows to fit, each indexed by its file and row."""

    X: pd.DataFrame
    y: pd.Series
    task: pd.Series
    weight: pd.Series | None
    groups: pd.Series | None
    ignored: dict[str, str]
    layout: Layout


def read_tables(options: Namespace, expect: Sequence[str]) -> list[Table]:
    """The tables that the options name."""
    return [read_table(path, expect=expect, sheet=options.sheet, encoding=options.encoding) for path in options.tables]


def conventions(options: Namespace) -> Conventions:
    """How the options settle ambiguous spellings."""
    day_first = None if options.dates is None else options.dates == "day-first"
    return Conventions({"point": ".", "comma": ","}.get(options.decimal), day_first, options.missing)


def read_labels(tables: Sequence[Table], name: str | None) -> pd.Series:
    """The labels in a column or, without one, each row's file name less its extensions. None may be empty."""
    if name is None:
        by_file = {table.origin: pd.Series(_stem(table), index=table.cells.index, dtype=object) for table in tables}
        return pd.concat(by_file)
    labels = reading.to_frame(tables, {name: "labels"}, Conventions())[name]
    if labels.isna().any():
        raise ValueError(f"{reading.place(labels, labels.isna())} is empty. Fill it in, or delete the row.")
    return labels


def _stem(table: Table) -> str:
    path = Path(table.origin)
    return unicodedata.normalize("NFC", (path.with_suffix("") if path.suffix.lower() == ".gz" else path).stem)


def read_training(options: Namespace) -> Training:
    """Read and check everything that `fit` and `transfer` need."""
    roles = {role: name for role in ("target", "task", "weight") if (name := getattr(options, role))}
    tables = read_tables(options, [*roles.values(), *options.features])
    roles = {role: str(tables[0].column(name).name) for role, name in roles.items()}
    if len(set(roles.values())) < len(roles):
        raise ValueError(f"{' and '.join(f'--{role}' for role in roles)} must name different columns.")
    exact = {str(tables[0].column(name).name) for name in options.categorical}
    task = _read_tasks(tables, roles.get("task"), exact)
    features, ignored = _choose_features(tables, options, roles)
    kinds = reading.infer_kinds(tables, [name for name in features if name not in exact], options.missing)
    kinds = {name: kinds.get(name, "labels") for name in features}
    numbers = {name: "number" for role, name in roles.items() if role != "task"}
    frame = reading.to_frame(tables, numbers | kinds, conventions(options))
    X = frame[features].astype({name: "category" for name in features if name in exact})
    ignored |= {name: why for name in features if (why := why_ignored(X[name], keep_all=bool(options.features)))}
    kinds = {name: kind for name, kind in kinds.items() if name not in ignored}
    if not kinds:
        reasons = "".join(f" {name!r} is {why}." for name, why in ignored.items())
        raise ValueError(f"No column is left to predict from.{reasons} Name some with --features.")
    y, weight = frame[roles["target"]], frame.get(roles.get("weight"))
    _check_labels(y, weight)
    for name, kind in (numbers | kinds).items():
        if kind == "number" and not options.missing:
            reading.refuse_sentinels(frame[name])
    levels = _category_levels(frame[[name for name, kind in kinds.items() if kind == "words"]])
    stated = {name: getattr(options, name) for name in ("missing", "decimal", "dates")}
    layout = Layout(kinds, levels, roles.get("task"), sorted(task.unique()), None, stated)
    groups = _read_groups(tables, options, exact) if options.groups else None
    return Training(X[list(kinds)], y, task, weight, groups, ignored, layout)


def _read_tasks(tables: Sequence[Table], name: str | None, exact: set[str]) -> pd.Series:
    task = read_labels(tables, name)
    if name is None and task.nunique() < len(tables):
        raise ValueError("Two files have the same name, so they would be one task. Rename them, or use --task.")
    if name is not None and name not in exact:
        reading.refuse_respelt_labels(task)
    return task


def _category_levels(words: pd.DataFrame) -> dict[str, list[str]]:
    levels = {}
    for name, column in words.items():
        if not is_free_text(distinct := sorted(column.dropna().unique()), column.count()):
            reading.refuse_respelt_labels(column)
            levels[name] = distinct
    return levels


def _read_groups(tables: Sequence[Table], options: Namespace, exact: set[str]) -> pd.Series:
    """Numbers and times keep their kind, so that a report can hold out stretches of them."""
    name = str(tables[0].column(options.groups).name)
    groups = read_labels(tables, name)
    if groups.nunique() < 2:
        raise ValueError(f"Column {name!r} has the same value on every row, but --groups needs two groups or more.")
    kinds = {name: "words"} if name in exact else reading.infer_kinds(tables, [name], options.missing)
    if kinds[name] == "words":
        return groups.astype("category")
    groups = reading.to_frame(tables, kinds, conventions(options))[name]
    if groups.isna().any():
        raise ValueError(f"{reading.place(groups, groups.isna())} is missing. Give every row a group.")
    return groups


def _choose_features(
    tables: Sequence[Table], options: Namespace, roles: dict[str, str]
) -> tuple[list[str], dict[str, str]]:
    """The columns to read as features, and why others are left out."""
    columns = list(tables[0].cells.columns)
    everywhere = {simplified(name): name for table in reversed(tables) for name in table.cells.columns}
    columns += [name for name in everywhere.values() if name not in set(columns)]
    unwanted = find_columns(options.ignore, columns, tables[0].origin)
    if options.features:
        named = list(dict.fromkeys(find_columns(options.features, columns, tables[0].origin)))
        if clash := [name for name in named if name in (roles["target"], roles.get("task"))]:
            raise ValueError(f"--features names {listing(clash)}, which is the target or the task. Leave it out.")
        return [name for name in named if name not in unwanted], {}
    others = [name for name in columns if name not in (*roles.values(), *unwanted)]
    present = [(Path(table.origin).name, set(map(simplified, table.cells.columns))) for table in tables]
    ignored = {name: f"not in {file}" for name in others for file, has in present if simplified(name) not in has}
    return [name for name in others if name not in ignored], ignored


def _check_labels(y: pd.Series, weight: pd.Series | None) -> None:
    if y.isna().all():
        raise ValueError(f"Column {y.name!r} is empty, so there is nothing to learn from.")
    if weight is not None and (bad := (weight < 0) | (weight.isna() & y.notna())).any():
        raise ValueError(f"{reading.place(weight, bad)}: a weight must be zero or positive, and not missing.")
