"""Tables read for a saved model: by the fit's record, with each row's task and, where needed, its label."""

from __future__ import annotations

import shlex
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from torchmtl.cli import inputs
from torchmtl.cli.inputs import FILE
from torchmtl.cli.outputs import counted, note
from torchmtl.cli.repeats import fingerprints
from torchmtl.cli.saved import ROLES, Saved
from torchmtl.cli.spelling import near_spellings
from torchmtl.data.labels import Labels
from torchmtl.data.names import listing, simplified, suggestion, tidy
from torchmtl.data.tables import parse
from torchmtl.data.tables.cells import Table
from torchmtl.data.tables.parse import Parsed
from torchmtl.data.tables.record import Reading

_MOST_NAMED = 10  # new tasks, in a note


@dataclass
class Query:
    """Every row of the tables.

    Attributes:
        rows: The features and any task columns, target and weights.
        tasks: Each row's labels, spelt as in the fit, with the columns of `Saved.tasks`.
        used: Which rows the model is given: for a transfer, its task's; and of labelled ones, those that count.
        named: The column that has each role, of "target", "weight" and "groups".
    """

    saved: Saved
    tables: list[Table]
    rows: Parsed
    tasks: pd.DataFrame
    used: np.ndarray
    named: dict[str, str]
    groups: Parsed | None

    def ask(self, method: str, **options: Any) -> Any:
        """Call the model on the used rows, with their tasks and whatever was read of labels, weights and groups."""
        several = list(self.tasks) if self.tasks.shape[1] > 1 else []
        if not (several or self.saved.to):
            options["task"] = self.tasks.iloc[self.used, 0]
        for role, argument in {"target": "y", "weight": "sample_weight"}.items():
            options |= {argument: self.rows.frame[self.named[role]][self.used]} if role in self.named else {}
        options |= {} if self.groups is None else {"groups": self.groups[self.used]}
        return getattr(self.saved.model, method)(self.rows.only([*self.saved.record, *several])[self.used], **options)

    def cells(self) -> pd.DataFrame:
        """As they were written."""
        return pd.concat([table.cells for table in self.tables], ignore_index=True)

    def fingerprints(self) -> np.ndarray:
        """Of the used rows."""
        return fingerprints(self.rows.frame, self.saved.record, self.tasks, self.named["target"])[self.used]

    def new_labels(self) -> dict[str, list[str]]:
        """By task column, the labels of used rows that the model has not seen."""
        return {name: _unseen(self.tasks[name][self.used], known) for name, known in self.saved.tasks.items()}

    def refuse(self, column: str, label: str, problem: str) -> ValueError:
        """An error about a task label, at its first row if it is written in one."""
        if column in self.rows.record and (marked := self.rows.frame[column] == label).any():
            return parse.error_at(self.tables, column, marked, problem)
        return ValueError(f"{label!r} {problem}.")


def read_query(saved: Saved, options: Namespace, *, labelled: bool = False, grouped: bool = False) -> Query:
    """Read and check the tables that the options name.

    Args:
        labelled: Read the target, and the weights and groups if the fit had them.
        grouped: Read the groups, if the fit and the tables have them.
    """
    named = _named(saved, options) if labelled else {}
    stated, tables = inputs.conventions(options), inputs.read_tables(options, [*saved.record, *named.values()])
    if grouped and (name := saved.column("groups")) and have(tables, name):
        named["groups"] = name
    present = any if options.label is None else all  # A table that lacks what another has is then an error.
    columns = [name for name in saved.tasks if name != FILE and present(have([table], name) for table in tables)]
    record = saved.record | {name: Reading("category", levels=saved.tasks[name]) for name in columns}
    record |= {name: one for role, name in named.items() if role != "groups" and (one := saved.reading(role))}
    rows = parse.read(tables, record, stated, labels=columns, learning=labelled)
    tasks = _tasks(saved, tables, rows, options.label, labelled)
    groups = inputs.read_groups(tables, named["groups"], stated, saved.reading("groups")) if "groups" in named else None
    query = Query(saved, tables, rows, tasks, _served(saved, tasks), named, groups)
    if labelled:
        weight = rows.frame.get(named.get("weight"))
        counts = inputs.usable(tables, rows.frame[named["target"]], weight)
        if not (query.used & counts).any():
            raise ValueError(f"No row{f' of task {saved.to!r}' * bool(saved.to)} has a value of {named['target']!r}.")
        if idle := (query.used & ~counts).sum():
            note(
                f"Passed over {counted(idle, 'row')} with no {named['target']!r}{' or weight 0' * ('weight' in named)}."
            )
        query.used = query.used & counts
    for name, reading in saved.record.items():
        if reading.levels is not None and (unseen := _unseen(rows.frame[name][query.used], reading.levels)):
            note(f"Column {name!r} has values not seen in fitting, which match no category: {listing(unseen, 5)}.")
    for name, labels in query.new_labels().items():
        if labels and options.new_tasks == "refuse":
            problem = f"is not a task of this model. {suggestion(labels[0], saved.tasks[name])}"
            raise query.refuse(name, labels[0], f"{problem} Correct it, or leave out --new-tasks refuse")
    return query


def admit_new_tasks(query: Query) -> None:
    """Have the model answer for tasks that it has not seen, and say so. A near spelling is never taken for a task."""
    for name, labels in query.new_labels().items():
        if labels:
            query.saved.model.unknown_task = "shared"
            rows, named = query.tasks[name][query.used].isin(labels).sum(), _with_hints(labels, query.saved.tasks[name])
            note(
                f"New in {name or 'task'!r}: {named}. Predicted {counted(rows, 'row')} from what tasks share. "
                + ("To make that an error, add --new-tasks refuse." if name else "To name a known task, add --label.")
            )


def have(tables: Sequence[Table], name: str) -> bool:
    """Whether every table has that column."""
    return all(simplified(name) in map(simplified, table.cells) for table in tables)


def _named(saved: Saved, options: Namespace) -> dict[str, str]:
    named = {role: name for role in ROLES if (name := getattr(options, role) or saved.column(role))}
    if "target" not in named:
        raise ValueError(
            f"{saved.path} does not say which column its model predicts. Name it with --target, and give --weight "
            "and --groups if the fit had them."
        )
    others = [*saved.record, *saved.tasks, named.get("weight", FILE)]
    if simplified(named["target"]) in map(simplified, others):
        raise ValueError(f"--target names {named['target']!r}, which is a feature, the task or the weight.")
    return named


def _tasks(saved: Saved, tables: Sequence[Table], rows: Parsed, label: str | None, labelled: bool) -> pd.DataFrame:
    """A transfer needs no task column. It takes a file that is named after no source for its own, unless `labelled`."""
    (column, known), *others = saved.tasks.items()
    if others and label is not None:
        raise ValueError(f"--label gives one label, but this model's tasks have the columns {listing([*saved.tasks])}.")
    absent = [name for name in saved.tasks if name not in rows.record]
    if label is None and not absent:
        return pd.DataFrame({name: inputs.require_filled(tables, rows.frame[name]) for name in saved.tasks})
    if label is None and column != FILE:
        if others or not (saved.to or len(known) == 1):
            remedy = "Add it" + ", or give every row one with --label" * (not others)
            raise ValueError(f"The table has no task column {absent[0]!r}. {remedy}.")
        label = saved.to or known[0]
    if label is not None and not tidy(label):
        raise ValueError("--label is empty. Give the name of a task.")
    task = inputs.file_labels(tables) if label is None else pd.Series(label, rows.frame.index, dtype=object)
    labels, default = Labels(known), saved.to if label is None and not labelled else None
    spelt = {
        name: (default or tidy(name)) if (at := labels.find(name)) is None else known[at] for name in task.unique()
    }
    return task.map(spelt).to_frame(column)


def _served(saved: Saved, tasks: pd.DataFrame) -> np.ndarray:
    if saved.to is None:
        return np.ones(len(tasks), dtype=bool)
    served = (task := tasks.iloc[:, 0]).eq(saved.to).to_numpy()
    if not served.all():
        others = _with_hints(_unseen(task, [saved.to]), [saved.to])
        if not served.any():
            problem = f"This model predicts task {saved.to!r}, but the rows are of {others}"
            raise ValueError(f"{problem}. To insist, use --label {shlex.quote(saved.to)}.")
        note(f"This model predicts task {saved.to!r} alone. Passed over {counted((~served).sum(), 'row')} of {others}.")
    return served


def _unseen(labels: pd.Series, known: Sequence[str]) -> list[str]:
    return sorted(set(labels.dropna().unique()) - set(known))


def _with_hints(labels: list[str], known: list[str]) -> str:
    """The labels, led by those that may be a known one mistyped."""
    near = near_spellings(labels, known)
    texts = [f"{label!r} (did you mean {other!r}?)" for label, other in near.items()]
    texts += [repr(label) for label in labels if label not in near]
    return ", ".join(texts[:_MOST_NAMED]) + f" and {len(texts) - _MOST_NAMED:,} more" * (len(texts) > _MOST_NAMED)
