"""`torchmtl fit` and `torchmtl transfer`."""

from __future__ import annotations

import shlex
import textwrap
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import torchmtl
from torchmtl.cli import folder, is_first_rank, outputs
from torchmtl.cli.devices import join_ranks, usable_device
from torchmtl.cli.inputs import Training, read_training
from torchmtl.cli.options import as_yaml
from torchmtl.cli.outputs import counted
from torchmtl.cli.repeats import fingerprints
from torchmtl.cli.saved import first_layout, save
from torchmtl.data.labels import Labels
from torchmtl.data.names import listing, suggestion

if TYPE_CHECKING:
    from torchmtl.report import Report


def fit(options: Namespace) -> None:
    """Fit a `MultiTaskRegressor` and write its folder."""
    folder.check_usable(Path(options.out))
    rows = read_training(options)
    _require_groups(rows, rows.counts, "labelled row")
    model = torchmtl.MultiTaskRegressor(**_settings(rows, options)).to(usable_device(options.device))
    task = list(rows.tasks) if rows.tasks.shape[1] > 1 else rows.task
    train = partial(model.fit, rows.X, rows.y, task, time=rows.time, groups=rows.groups)
    train = partial(train, sample_weight=rows.weight, fabric=join_ranks(model.device))
    if is_first_rank():
        _run(model, train, model.report, rows, options)
    else:
        train()


def transfer(options: Namespace) -> None:
    """Fit a `TransferRegressor` for one task, with each other task as a source, and write its folder."""
    folder.check_usable(Path(options.out))
    rows = read_training(options)
    to = _target_task(rows, options.to)
    target, source = (rows.task == to).to_numpy(), (rows.task != to).to_numpy()
    _require_groups(rows, rows.counts & target, f"labelled row of task {to!r}")
    model = torchmtl.TransferRegressor(**_settings(rows, options)).to(usable_device(options.device))
    train = partial(model.fit, rows.X[source], rows.y[source], rows.X[target], rows.y[target], rows.task[source])
    groups = None if rows.groups is None else rows.groups[target]
    train = partial(train, time=rows.time, groups=groups, fabric=join_ranks(model.device))
    if rows.weight is not None:
        train = partial(train, sample_weight=rows.weight[target], source_sample_weight=rows.weight[source])
    if is_first_rank():
        _run(model, train, partial(model.report, name=to), rows, options, to)
    else:
        train()


def _settings(rows: Training, options: Namespace) -> dict[str, Any]:
    # Identifiers have been set aside already, and any that are left were asked for.
    keep = {"keep_columns": True, "keep_outliers": bool(options.keep_outliers)}
    return {"solver": options.solver, "warp": rows.warp, **keep}


def _require_groups(rows: Training, used: np.ndarray, what: str) -> None:
    """Raise if the rows to be learned from all lie in one group."""
    if rows.groups is not None:
        (name,) = rows.groups.record
        if rows.groups.frame[name][used].nunique() == 1:
            raise ValueError(f"Column {name!r} has the same value on every {what}, but --groups needs two or more.")


def _target_task(rows: Training, label: str) -> str:
    tasks = sorted(rows.task.unique())
    if (position := Labels(tasks).find(label)) is None:
        raise ValueError(f"--to {label!r} is not a task. {suggestion(label, tasks)}")
    to = tasks[position]
    labelled = set(rows.task[rows.y.notna()].unique())
    if to not in labelled:
        raise ValueError(f"Task {to!r} has no value of {rows.y.name!r}. Transfer needs at least one.")
    if labelled == {to}:
        raise ValueError(f"No task but {to!r} has values of {rows.y.name!r}, so there is no source. Add its rows.")
    return to


def _run(
    model: Any,
    train: Callable[..., Any],
    assess: Callable[[], Report],
    rows: Training,
    options: Namespace,
    to: str | None = None,
) -> None:
    out, columns = Path(options.out), _describe_columns(rows)
    print(columns, flush=True)
    with outputs.writing_folder(out) as draft, outputs.events(draft) as logger:
        train(logger=logger)
        report, settings = assess(), {**model.settings(), "target": rows.y.name, "features": rows.features}
        outputs.write_report(report, draft, logger, columns, settings)
        save(draft, model, first_layout(rows, model, to))
        own = rows.counts if to is None else rows.counts & (rows.task == to).to_numpy()
        np.save(draft / folder.ROWS, fingerprints(rows.X.frame, rows.features, rows.tasks, str(rows.y.name))[own])
        (draft / folder.CONFIG).write_text(as_yaml(options), "utf-8")
    print(f"{report}\n\n{outputs.describe_report(out)}")
    print(f"To predict:   torchmtl predict {shlex.quote(str(out))} TABLE --out predictions.csv")


def _describe_columns(rows: Training) -> str:
    by_kind: dict[str, list[str]] = {}
    for name in rows.features:
        reading = rows.X.record[name]
        assert not isinstance(reading, str)
        kind = {"category": "categories", "text": "text"}.get(reading.kind, f"{reading.kind}s")
        by_kind.setdefault(kind, []).append(name)
    tasks = counted(len(rows.tasks.drop_duplicates()), "task")
    lines = [f"Predicting {rows.y.name!r} from {len(rows.y):,} rows in {tasks}."]
    lines += [f"Features ({kind}): {listing(names, 40)}" for kind, names in by_kind.items()]
    if rows.ignored:
        lines.append("Ignored: " + ", ".join(f"{name!r} ({why})" for name, why in rows.ignored.items()))
    return "".join(f"{textwrap.fill(line, 110, subsequent_indent='  ')}\n" for line in lines)
