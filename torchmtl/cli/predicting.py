"""`torchmtl predict`."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import torchmtl
from torchmtl.cli import folder, is_first_rank
from torchmtl.cli.devices import usable_device
from torchmtl.cli.inputs import Layout, conventions, read_labels, read_tables
from torchmtl.data import reading
from torchmtl.data.export import to_csv, write_csv
from torchmtl.data.names import listing, simplified, suggestion
from torchmtl.data.tables import Table

ADDED = ("prediction", "lower", "upper")


def predict(options: Namespace) -> None:
    """Write every input row, in order and as it was, followed by its prediction and interval."""
    if not is_first_rank():
        return
    coverage, device = _coverage(options.coverage), usable_device(options.device)
    layout = _read_layout(Path(options.model))
    if options.out:
        _check_destination(Path(options.out), options)
    tables = read_tables(options, list(layout.kinds))
    X, task = _read_features(tables, layout, options), _read_tasks(tables, layout, options.label)
    model = torchmtl.load(Path(options.model) / folder.MODEL).to(device)
    served = np.ones(len(X), dtype=bool) if layout.to is None else (task == layout.to).to_numpy()
    arguments = (X, task) if layout.to is None else (X[served],)
    values = np.full((len(X), len(ADDED)), np.nan)
    with torch.no_grad():
        results = [model.predict(*arguments), *model.predict_interval(*arguments, coverage=coverage)]
    values[served] = torch.stack(results, dim=1).cpu().numpy()
    if not served.all():
        _note(f"{(~served).sum():,} rows are not of task {layout.to!r}, which this model predicts, and are left empty.")
    output = pd.concat([table.cells for table in tables], ignore_index=True)
    output = pd.concat([output, pd.DataFrame(values, columns=_added_names(output))], axis=1)
    if options.out:
        write_csv(output, options.out)
        _note(f"Wrote {len(output):,} rows, with {100 * coverage:g}% intervals, to {options.out}.")
    else:
        to_csv(output, sys.stdout.buffer)


def _note(sentence: str) -> None:
    print(sentence, file=sys.stderr)


def _coverage(text: str | float) -> float:
    coverage = float(pd.to_numeric(text, errors="coerce"))
    if not 0 < coverage < 1:
        raise ValueError(f"--coverage must lie between 0 and 1, such as 0.9, but is {text}.")
    return coverage


def _read_layout(model: Path) -> Layout:
    path = model / folder.COLUMNS
    if not path.is_file():
        raise ValueError(f"{model} is not a folder written by torchmtl fit or transfer. Run one of them first.")
    try:
        return Layout(**json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise ValueError(f"{path} is damaged. Restore it from a copy, or fit again.") from None


def _check_destination(out: Path, options: Namespace) -> None:
    model = Path(options.model)
    needed = [*map(Path, options.tables), *(model / name for name in folder.our_files(model))]
    if out.exists() and any(path.exists() and out.samefile(path) for path in needed):
        raise ValueError(f"Writing to {out} would replace an input or part of the model. Give --out another name.")
    if (out.exists() and not out.is_file()) or out.suffix.lower() in (".xlsx", ".xls", ".parquet", ".tsv"):
        raise ValueError(f"Predictions are written as a CSV file, so --out cannot be {out}. Give a name like out.csv.")


def _read_features(tables: list[Table], layout: Layout, options: Namespace) -> pd.DataFrame:
    stated = {name: getattr(options, name) or value for name, value in layout.stated.items()}
    stated["missing"] = [*layout.stated["missing"], *options.missing]
    X = reading.to_frame(tables, layout.kinds, conventions(Namespace(**stated)))
    for name, levels in layout.levels.items():
        spellings = reading.respell(X[name].dropna().unique(), levels)
        X[name] = X[name].map(spellings)
        if unseen := sorted(set(spellings.values()) - set(levels)):
            _note(f"Column {name!r} has values not seen in fitting, which match no category: {listing(unseen, 5)}.")
    return X


def _read_tasks(tables: list[Table], layout: Layout, label: str | None) -> pd.Series:
    """Each row's task. A transfer model needs none, but where the table gives one it must not be overlooked."""
    known = layout.tasks
    unstated = layout.task is not None and any(simplified(layout.task) not in map(simplified, t.cells) for t in tables)
    if label is None and unstated and (layout.to or len(known) == 1):
        label = layout.to or known[0]
    if label is not None:
        task = pd.Series(label, index=range(sum(len(table.cells) for table in tables)))
    elif unstated:
        raise ValueError(f"The table has no task column {layout.task!r}. Add it, or give every row one with --label.")
    else:
        task = read_labels(tables, layout.task)
    task = task.map(reading.respell(task.unique(), known))
    if layout.to is not None and layout.task is None and label is None:
        task = task.where(task.isin(known), layout.to)  # A file that is not one of the sources.
    unknown = ~task.isin(known)
    if unknown.any():
        name = task[unknown].iloc[0]
        where = "--label" if label else reading.place(task, unknown) if layout.task else "The file name"
        remedy = " To predict every row as one known task, add --label." * (not label)
        raise ValueError(f"{where}: {name!r} is not a task of this model. {suggestion(name, known)}{remedy}")
    if layout.to is not None and not (task == layout.to).any():
        raise ValueError(f"This model predicts task {layout.to!r}, and no row is of that task. To insist, use --label.")
    return task


def _added_names(cells: pd.DataFrame) -> list[str]:
    """The names of the new columns, numbered if the input has one of them already."""
    suffixes = (f"_{number}" if number > 1 else "" for number in count(1))
    suffix = next(suffix for suffix in suffixes if not any(name + suffix in cells for name in ADDED))
    return [name + suffix for name in ADDED]
