"""`torchmtl predict`."""

from __future__ import annotations

from argparse import Namespace

import numpy as np
import pandas as pd
import torch

from torchmtl.cli.inputs import FILE
from torchmtl.cli.outputs import beside, check_file, counted, note, write_rows
from torchmtl.cli.queries import Query, admit_new_tasks, have, read_query
from torchmtl.cli.saved import Saved
from torchmtl.data.names import simplified
from torchmtl.data.tables.cells import Cells
from torchmtl.data.tables.columns import read_labels


@torch.no_grad()
def predict(options: Namespace) -> None:
    """Write every input row, or else each total, followed by its prediction, its interval and any quantiles."""
    coverage = _share("--coverage", options.coverage)
    levels = list(dict.fromkeys(_share("Each of --quantiles", text) for text in options.quantiles))
    check_file(options)
    totalled = bool(options.total or options.total_by)
    query = read_query(Saved.open(options), options, grouped=totalled)
    by = _keys(query, options.total_by)
    admit_new_tasks(query)
    output = _totals(query, by, coverage, levels) if totalled else _rows(query, coverage, levels)
    what = counted(len(output), "total" if totalled else "row")
    write_rows(output, options.out, f"{what}, with {100 * coverage:g}% intervals,")


def _share(what: str, text: str | float) -> float:
    share = float(pd.to_numeric(text, errors="coerce"))
    if not 0 < share < 1:
        raise ValueError(f"{what} must lie between 0 and 1, such as 0.9; got {text}.")
    return share


def _rows(query: Query, coverage: float, levels: list[float]) -> pd.DataFrame:
    results = [query.ask("predict"), *query.ask("predict_interval", coverage=coverage)]
    results += [query.ask("predict_quantiles", levels=levels)] if levels else []
    names = ["prediction", "lower", "upper", *(f"quantile_{level}" for level in levels)]
    values = torch.column_stack(results).cpu().numpy()
    return beside(query.cells(), pd.DataFrame(values, np.flatnonzero(query.used), names))


def _totals(query: Query, by: pd.DataFrame, coverage: float, levels: list[float]) -> pd.DataFrame:
    if query.groups is None and (groups := query.saved.column("groups")):
        note(f"The fit had groups, but the table has no column {groups!r}. Add it, or the intervals may be too narrow.")
    totals = query.ask("predict_totals", by=by if by.shape[1] else None, coverage=coverage, levels=levels)
    keys = totals.index.to_frame(index=False).iloc[:, : by.shape[1]].set_axis(list(by), axis=1)
    return beside(keys, totals.reset_index(drop=True))


def _keys(query: Query, names: list[str]) -> pd.DataFrame:
    """Those columns of the used rows, as labels. Tasks and categories are spelt as in the fit."""
    tasks = {simplified(name or "task"): name for name in query.tasks if name or not have(query.tables, "task")}
    levels = {simplified(name): reading.levels for name, reading in query.saved.record.items()}
    keys = {}
    for name in names:
        if (column := tasks.get(simplified(name))) is not None:
            keys["task" if column == FILE else column] = query.tasks[column].to_numpy(object)
            continue
        parts = [table.column(name) for table in query.tables]
        labels = [read_labels(Cells(part), levels.get(simplified(name)), as_written=True) for part in parts]
        text = pd.concat([pd.Series(part, dtype=object) for part in labels]).fillna("")
        keys[str(parts[0].name)] = text.str.removesuffix(" 00:00:00").to_numpy()
    return pd.DataFrame(keys, query.tasks.index)[query.used]
