"""`torchmtl predict`."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

import torchmtl
from torchmtl.cli import folder, is_first_rank
from torchmtl.cli.devices import usable_device
from torchmtl.cli.inputs import conventions, file_labels, read_tables, require_filled
from torchmtl.data.labels import Labels
from torchmtl.data.names import listing, simplified, suggestion
from torchmtl.data.tables import parse
from torchmtl.data.tables.cells import Table
from torchmtl.data.tables.export import to_csv, write_csv
from torchmtl.data.tables.record import Reading
from torchmtl.migrate import folder_record

ADDED = ("prediction", "lower", "upper")


class Layout(NamedTuple):
    """What a folder knows beside its model.

    Attributes:
        task: The task column, or None if each file is a task.
        tasks: The task labels.
        to: The target task of a transfer.
        amendments: To the model's record of each column, in a folder of an earlier format.
    """

    task: str | None
    tasks: list[str]
    to: str | None
    amendments: dict[str, dict[str, Any]]


def predict(options: Namespace) -> None:
    """Write every input row, in order and as it was, followed by its prediction, its interval and any quantiles."""
    if not is_first_rank():
        return
    coverage, device = _share("--coverage", options.coverage), usable_device(options.device)
    levels = list(dict.fromkeys(_share("Each of --quantiles", text) for text in options.quantiles))
    names = [*ADDED, *(f"quantile_{level}" for level in levels)]
    layout = _read_layout(Path(options.model))
    if options.out:
        _check_destination(Path(options.out), options)
    model = torchmtl.load(Path(options.model) / folder.MODEL).to(device)
    record = {name: replace(one, **layout.amendments.get(name, {})) for name, one in model.schema_.record.items()}
    X, task, tables = _read_rows(record, layout, options)
    served = np.ones(len(task), dtype=bool) if layout.to is None else (task == layout.to).to_numpy()
    arguments = (X, task) if layout.to is None else (X[served],)
    values = np.full((len(task), len(names)), np.nan)
    with torch.no_grad():
        results = [model.predict(*arguments), *model.predict_interval(*arguments, coverage=coverage)]
        results += [model.predict_quantiles(*arguments, levels=levels)] if levels else []
    values[served] = torch.column_stack(results).cpu().numpy()
    if not served.all():
        _note(f"{(~served).sum():,} rows are not of task {layout.to!r}, which this model predicts, and are left empty.")
    output = pd.concat([table.cells for table in tables], ignore_index=True)
    output = pd.concat([output, pd.DataFrame(values, columns=_added_names(names, output))], axis=1)
    if options.out:
        write_csv(output, options.out)
        _note(f"Wrote {len(output):,} rows, with {100 * coverage:g}% intervals, to {options.out}.")
    else:
        to_csv(output, sys.stdout.buffer)


def _note(sentence: str) -> None:
    print(sentence, file=sys.stderr)


def _share(what: str, text: str | float) -> float:
    share = float(pd.to_numeric(text, errors="coerce"))
    if not 0 < share < 1:
        raise ValueError(f"{what} must lie between 0 and 1, such as 0.9; got {text}.")
    return share


def _read_layout(model: Path) -> Layout:
    path = model / folder.COLUMNS
    if not path.is_file():
        raise ValueError(f"{model} is not a folder written by torchmtl fit or transfer. Run one of them first.")
    try:
        saved = json.loads(path.read_bytes())
        return Layout(saved["task"], saved["tasks"], saved["to"], folder_record(saved))
    except (ValueError, TypeError, KeyError):
        raise ValueError(f"{path} is damaged. Restore it from a copy, or fit again.") from None


def _check_destination(out: Path, options: Namespace) -> None:
    model = Path(options.model)
    needed = [*map(Path, options.tables), *(model / name for name in folder.our_files(model))]
    if out.exists() and any(path.exists() and out.samefile(path) for path in needed):
        raise ValueError(f"Writing to {out} would replace an input or part of the model. Give --out another name.")
    if (out.exists() and not out.is_file()) or out.suffix.lower() in (".xlsx", ".xls", ".parquet", ".tsv"):
        raise ValueError(f"Predictions are written as a CSV file, so --out cannot be {out}. Give a name like out.csv.")


def _read_rows(
    record: dict[str, Reading], layout: Layout, options: Namespace
) -> tuple[parse.Parsed, pd.Series, list[Table]]:
    """The features, each row's task, and the tables. A transfer model needs no task, but must not overlook one."""
    stated, tables, label = conventions(options), read_tables(options, list(record)), options.label
    unstated = layout.task is not None and any(simplified(layout.task) not in map(simplified, t.cells) for t in tables)
    if label is None and unstated:
        if not (layout.to or len(layout.tasks) == 1):
            raise ValueError(
                f"The table has no task column {layout.task!r}. Add it, or give every row one with --label."
            )
        label = layout.to or layout.tasks[0]
    column = None if unstated else layout.task
    rows = parse.read(tables, record | ({column: Reading("category", levels=layout.tasks)} if column else {}), stated)
    for name, reading in record.items():
        if reading.levels is not None and (
            unseen := sorted(set(rows.frame[name].dropna().unique()) - set(reading.levels))
        ):
            _note(f"Column {name!r} has values not seen in fitting, which match no category: {listing(unseen, 5)}.")
    if label is None and column:
        task = require_filled(tables, rows.frame[column])
        if (unknown := ~task.isin(layout.tasks)).any():
            raise parse.error_at(tables, column, unknown, _not_a_task(task[unknown].iloc[0], layout, label))
    else:
        task = file_labels(tables) if label is None else pd.Series(label, rows.frame.index)
        task = task.map({name: _known_task(name, layout, label) for name in task.unique()})
    if layout.to is not None and not (task == layout.to).any():
        raise ValueError(f"This model predicts task {layout.to!r}, and no row is of that task. To insist, use --label.")
    return rows.only(record), task, tables


def _known_task(name: str, layout: Layout, label: str | None) -> str:
    if (position := Labels(layout.tasks).find(name)) is not None:
        return layout.tasks[position]
    if label is None and layout.to is not None:  # A file that is not one of the sources.
        return layout.to
    raise ValueError(f"{'--label' if label else 'The file name'}: {name!r} {_not_a_task(name, layout, label)}.")


def _not_a_task(name: str, layout: Layout, label: str | None) -> str:
    remedy = " To predict every row as one known task, add --label" * (not label)
    return f"is not a task of this model. {suggestion(name, layout.tasks)}{remedy}".removesuffix(".")


def _added_names(names: list[str], cells: pd.DataFrame) -> list[str]:
    """The names of the new columns, numbered if the input has one of them already."""
    suffixes = (f"_{number}" if number > 1 else "" for number in count(1))
    suffix = next(suffix for suffix in suffixes if not any(name + suffix in cells for name in names))
    return [name + suffix for name in names]
