"""A table, split in the three ways that a model is used.

rows      Half of every task's rows are known; predict the others.
newcomer  A quarter of the tasks have just arrived, with two labels each: their first, if there is a time.
future    The first three quarters of the rows in time are known; predict the rest.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from experiments.benchmarks.arena.tables import Table

USES = ("rows", "newcomer", "future")
FEWEST_ROWS = 4  # of a task that takes part
FIRST_LABELS = 2  # all that a newcomer has, and the last rows of any task to be cut by a table's limit
MOST_TEST_ROWS = 20_000


class Case(NamedTuple):
    """Training rows, test rows, and the name of the feature that is the time."""

    X: pd.DataFrame
    y: np.ndarray
    task: np.ndarray
    X_test: pd.DataFrame
    y_test: np.ndarray
    task_test: np.ndarray
    time: str | None


def uses(table: Table) -> list[str]:
    return [use for use in USES if table.time or use != "future"]


def split(frame: pd.DataFrame, table: Table, use: str, seed: int) -> Case:
    """One case of a loaded table. Every task that is tested has training rows."""
    sizes = frame[table.task].value_counts().sort_index()
    names = np.random.default_rng(seed).permutation(sizes.index[sizes >= FEWEST_ROWS])[: table.most_tasks]
    frame = _shuffled(frame[frame[table.task].isin(names)], seed)
    if use == "newcomer" and table.time:
        frame = frame.sort_values(table.time, kind="stable")
    tasks = frame.groupby(table.task)[table.task]
    first = tasks.cumcount() < FIRST_LABELS
    if use == "rows":
        known = tasks.cumcount() < tasks.transform("size") / 2
    elif use == "future":
        known = frame[table.time] < frame[table.time].quantile(0.75, interpolation="higher")
    else:
        known = first | ~frame[table.task].isin(names[: max(1, len(names) // 4)])
    by_priority = _shuffled(first[known], seed).sort_values(ascending=False, kind="stable")
    train = frame.loc[by_priority.index[: table.most_rows]].sort_index()
    test = _shuffled(frame[~known & frame[table.task].isin(train[table.task])], seed)
    return Case(*_columns(train, table), *_columns(test[: min(table.most_rows, MOST_TEST_ROWS)], table), table.time)


def _shuffled(rows: pd.DataFrame | pd.Series, seed: int) -> pd.DataFrame | pd.Series:
    return rows.sample(frac=1, random_state=seed)


def _columns(rows: pd.DataFrame, table: Table) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    return rows[table.features.split()], rows[table.target].to_numpy(float), rows[table.task].to_numpy(str)
