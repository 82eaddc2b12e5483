"""From the tables and columns that the options name to the arguments of an estimator."""

from __future__ import annotations

import re
import unicodedata
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from torchmtl.data.features.identifiers import is_named_identifier
from torchmtl.data.labels import meanings
from torchmtl.data.names import find_columns, listing, simplified
from torchmtl.data.tables import parse
from torchmtl.data.tables.cells import Cells, Table
from torchmtl.data.tables.columns import read_labels
from torchmtl.data.tables.header import read_table
from torchmtl.data.tables.parse import Parsed, error_at
from torchmtl.data.tables.record import Conventions, Reading
from torchmtl.gp.warp import POWERS, WarpChoice

FILE = ""  # stands for the task column, where each file is a task
_READ_AS = {"target": "number", "weight": "number", "time": "groups"}  # the roles of `parse.infer`


@dataclass
class Training:
    """The rows to fit.

    Attributes:
        X: The features and, if there are several, the task columns.
        tasks: The task columns, or the column `FILE`.
        counts: Which rows have a label and some weight.
        roles: For the target, and any weight and groups, the column and how it was read.
        time, warp: As the estimators take them.
    """

    X: Parsed
    y: pd.Series
    tasks: pd.DataFrame
    counts: np.ndarray
    roles: dict[str, tuple[str, Any]]
    weight: pd.Series | None
    groups: Parsed | None
    ignored: dict[str, str]
    time: str | Literal[False] | None
    warp: WarpChoice

    @property
    def task(self) -> pd.Series:
        """The first task column."""
        return self.tasks.iloc[:, 0]

    @property
    def features(self) -> list[str]:
        return [name for name in self.X.record if name not in self.tasks]


def read_tables(options: Namespace, expect: Sequence[str]) -> list[Table]:
    """The tables that the options name."""
    return [read_table(path, expect=expect, sheet=options.sheet, encoding=options.encoding) for path in options.tables]


def conventions(options: Namespace) -> Conventions:
    """How the options settle ambiguous spellings."""
    day_first = None if options.dates is None else options.dates == "day-first"
    if options.first_year is not None and not re.fullmatch(r"\d{4}", options.first_year):
        raise ValueError(f"--first-year must be a year of four digits, such as 2000, but is {options.first_year}.")
    decimal = {"point": ".", "comma": ","}.get(options.decimal)
    return Conventions(decimal, day_first, options.missing, options.first_year and int(options.first_year))


def file_labels(tables: Sequence[Table]) -> pd.Series:
    """Each row's file name, less its extensions."""
    paths = [Path(table.origin) for table in tables]
    stems = [(path.with_suffix("") if path.suffix.lower() == ".gz" else path).stem for path in paths]
    names = np.array([unicodedata.normalize("NFC", stem) for stem in stems], dtype=object)
    return pd.Series(names.repeat([len(table.cells) for table in tables]), dtype=object)


def require_filled(tables: Sequence[Table], column: pd.Series) -> pd.Series:
    if column.isna().any():
        raise error_at(tables, str(column.name), column.isna(), "is empty. Fill it in, or delete the row")
    return column


def usable(tables: Sequence[Table], y: pd.Series, weight: pd.Series | None) -> np.ndarray:
    """Which rows have a label and some weight."""
    if weight is not None and (bad := (weight < 0) | (weight.isna() & y.notna())).any():
        problem = "is not allowed: a weight must be zero or positive, and not missing"
        raise error_at(tables, str(weight.name), bad, problem)
    return (y.notna() & (weight is None or weight > 0)).to_numpy()


def read_training(options: Namespace) -> Training:
    """Read and check everything that `fit` and `transfer` need."""
    stated, warp = conventions(options), _warp(options.warp)
    named = {role: name for role in _READ_AS if (name := getattr(options, role))}
    task = [options.task] if isinstance(options.task, str) else options.task or []
    tables = read_tables(options, [*named.values(), *task, *options.features])
    named = {role: str(tables[0].column(name).name) for role, name in named.items()}
    task = [str(tables[0].column(name).name) for name in task]
    if len({*named.values(), *task}) < len(named) + len(task):
        raise ValueError(
            f"{' and '.join(f'--{role}' for role in ['task'] * bool(task) + [*named])} must name different columns."
        )
    exact = {str(tables[0].column(name).name) for name in options.categorical}
    features, absent = _choose_features(tables, options, named, task)
    roles = dict.fromkeys(features, "feature") | {name: _READ_AS[role] for role, name in named.items()}
    roles |= dict.fromkeys(task, "labels")
    tables = [_declared(table, exact) for table in tables]
    parsed = parse.infer(tables, roles, stated, keep_all=bool(options.features))
    for name, reading in parsed.record.items():
        if isinstance(reading, Reading) and reading.levels and name not in exact:
            _refuse_respelt_labels(tables, parsed.frame[name])
    tasks = pd.DataFrame(
        {name: require_filled(tables, parsed.frame[name]) for name in task} or {FILE: file_labels(tables)}
    )
    if not task and tasks[FILE].nunique() < len(tables):
        raise ValueError("Two files have the same name, so they would be one task. Rename them, or use --task.")
    ignored = absent | {name: why for name, why in parsed.record.items() if isinstance(why, str)}
    if not (features := [name for name in features if name not in ignored]):
        reasons = "".join(f" {name!r} is {why}." for name, why in ignored.items())
        raise ValueError(f"No column is left to predict from.{reasons} Name some with --features.")
    y, weight = parsed.frame[named["target"]], parsed.frame.get(named.get("weight"))
    if y.isna().all():
        raise ValueError(f"Column {y.name!r} is empty, so there is nothing to learn from.")
    counts = usable(tables, y, weight)
    if isinstance(warp, float) and (y < 0).any():
        problem = f"is negative, which --warp {options.warp} does not allow. Leave --warp out, or give --warp none"
        raise error_at(tables, named["target"], y < 0, problem)
    groups = read_groups(tables, options.groups, stated) if options.groups else None
    time: str | Literal[False] | None = False if options.no_time else named.get("time")
    read = {role: (name, parsed.record[name]) for role, name in named.items() if role != "time"}
    read |= {} if groups is None else {"groups": next(iter(groups.record.items()))}
    X = parsed.only([*features, *task] if len(task) > 1 else features)
    return Training(X, y, tasks, counts, read, weight, groups, ignored, time, warp)


def _warp(text: str) -> WarpChoice:
    if text.lower() == "auto":
        return "auto"
    if text.lower() in ("none", "off", "no", "false"):
        return False
    power, (low, high) = float(pd.to_numeric(text, errors="coerce")), POWERS
    if not low <= power <= high:
        raise ValueError(
            f"--warp must be auto, none, or a power from {low:g} to {high:g} such as 0 for the logarithm; got {text}."
        )
    return power


def _declared(table: Table, names: set[str]) -> Table:
    """The table with those columns as categories, which are taken as written."""
    wanted = set(map(simplified, names))
    cells = table.cells.astype({name: "category" for name in table.cells if simplified(name) in wanted})
    return Table(table.origin, cells, table.separator)


def _refuse_respelt_labels(tables: Sequence[Table], column: pd.Series) -> None:
    """Raise if two labels may or may not be the same: Paris and paris, or 01 in one file and 1 in another."""
    name, commonest = str(column.name), dict[str, str]()

    @cache
    def labels_by_file() -> list[pd.Index]:
        return [read_labels(Cells(table.column(name)), None, as_written=True).categories for table in tables]

    for label in column.value_counts().index:
        for other in {commonest.setdefault(meaning, label) for meaning in meanings(label)} - {label}:
            alike = len({re.sub(r"\.0*$", "", simplified(text)) for text in (label, other)}) == 1
            if alike or not any(label in labels and other in labels for labels in labels_by_file()):
                remedy = "Spell them alike or, if they do differ, name the column with --categorical"
                raise error_at(tables, name, column == label, f"is spelt {other!r} elsewhere. {remedy}")


def read_groups(tables: Sequence[Table], name: str, stated: Conventions, fitted: Reading | None = None) -> Parsed:
    """Numbers and times keep their kind, so that a report can hold out stretches of them."""
    name = str(tables[0].column(name).name)
    if fitted is None:
        groups = parse.infer(tables, {name: "groups"}, stated, keep_all=True)
    else:
        groups = parse.read(tables, {name: fitted}, stated)
    require_filled(tables, groups.frame[name])
    return groups


def _choose_features(
    tables: Sequence[Table], options: Namespace, roles: dict[str, str], task: list[str]
) -> tuple[list[str], dict[str, str]]:
    """The columns to read as features, and why others are left out. The time is always a feature."""
    columns = list(tables[0].cells.columns)
    everywhere = {simplified(name): name for table in reversed(tables) for name in table.cells.columns}
    columns += [name for name in everywhere.values() if name not in set(columns)]
    unwanted = find_columns(options.ignore, columns, tables[0].origin)
    time = [roles["time"]] if "time" in roles else []
    if time and time[0] in unwanted:
        raise ValueError(f"--time and --ignore both name {time[0]!r}, but the time must be a feature. Leave one out.")
    if options.features:
        named = list(dict.fromkeys([*find_columns(options.features, columns, tables[0].origin), *time]))
        if clash := [name for name in named if name in (roles["target"], *task)]:
            raise ValueError(f"--features names {listing(clash)}, which is the target or the task. Leave it out.")
        return [name for name in named if name not in unwanted], {}
    others = [name for name in columns if name in time or name not in (*roles.values(), *task, *unwanted)]
    present = [(Path(table.origin).name, set(map(simplified, table.cells.columns))) for table in tables]
    ignored = {name: f"not in {file}" for name in others for file, has in present if simplified(name) not in has}
    for name in find_columns([options.groups] if options.groups else [], columns, tables[0].origin):
        if name in others and name not in time and is_named_identifier(name):  # New rows will have other values.
            ignored[name] = "the labels of the groups"
    return [name for name in others if name not in ignored], ignored
