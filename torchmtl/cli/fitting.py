"""`torchmtl fit` and `torchmtl transfer`."""

from __future__ import annotations

import json
import shlex
import textwrap
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torchmtl
from torchmtl.cli import folder, is_first_rank
from torchmtl.cli.devices import join_ranks, usable_device
from torchmtl.cli.inputs import Training, read_training
from torchmtl.cli.options import as_yaml
from torchmtl.data.labels import Labels
from torchmtl.data.names import listing, suggestion
from torchmtl.data.tables.export import write_csv
from torchmtl.training.loggers import as_logger

if TYPE_CHECKING:
    import pandas as pd

    from torchmtl.report import Report


def fit(options: Namespace) -> None:
    """Fit a `MultiTaskRegressor` and write its folder."""
    folder.check_usable(Path(options.out))
    rows = read_training(options)
    _require_groups(rows, rows.y.notna(), "labelled row")
    model = torchmtl.MultiTaskRegressor(**_settings(rows, options)).to(usable_device(options.device))
    train = partial(model.fit, rows.X, rows.y, rows.task, time=rows.time, groups=rows.groups)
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
    _require_groups(rows, rows.y.notna() & (rows.task == to), f"labelled row of task {to!r}")
    model = torchmtl.TransferRegressor(**_settings(rows, options)).to(usable_device(options.device))
    target, source = (rows.task == to).to_numpy(), (rows.task != to).to_numpy()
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


def _require_groups(rows: Training, used: pd.Series, what: str) -> None:
    """Raise if the rows to be learned from all lie in one group."""
    if rows.groups is not None:
        (name,), used = rows.groups.record, used if rows.weight is None else used & (rows.weight > 0)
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
    from torchmtl.training.tensorboard import log_report

    out = Path(options.out)
    columns = _describe_columns(rows)
    print(columns, flush=True)
    with _explaining_write_errors(out), folder.replacing_folder(out) as draft:
        logger = as_logger(draft / folder.EVENTS)
        assert logger is not None
        try:
            train(logger=logger)
            report = assess()
            log_report(
                report, logger, settings={**model.settings(), "target": rows.y.name, "features": list(rows.X.record)}
            )
        finally:
            logger.finalize("finished")
        torchmtl.save(model, draft / folder.MODEL)
        report.save_plots(draft / folder.PLOTS)
        write_csv(report.to_frame(), draft / "report.csv")
        record = {field["name"]: field["reading"] for field in model.schema_.fields}
        layout = {"task": rows.task.name, "tasks": sorted(rows.task.unique()), "to": to, "columns": record}
        texts = {
            "report.txt": f"{columns}\n{report}\n",
            "report.json": report.to_json(),
            folder.COLUMNS: json.dumps(layout, indent=1, ensure_ascii=False),
            folder.CONFIG: as_yaml(options),
        }
        for name, text in texts.items():
            (draft / name).write_text(text, "utf-8")
    print(f"{report}\n\n{_describe_folder(out)}")


@contextmanager
def _explaining_write_errors(out: Path) -> Iterator[None]:
    """TensorBoard's thread prints a traceback on a full disk, though it also raises the error in this one."""
    before = threading.excepthook
    threading.excepthook = lambda failure: None if issubclass(failure.exc_type, OSError) else before(failure)
    try:
        yield
    except (OSError, ValueError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__  # Lightning's logger blames the logged value.
        if not isinstance(cause, OSError):
            raise
        raise OSError(f"Could not write {out}: {cause.strerror or cause}. Any earlier run in it is whole.") from error
    finally:
        threading.excepthook = before


def _describe_columns(rows: Training) -> str:
    by_kind: dict[str, list[str]] = {}
    for name, reading in rows.X.record.items():
        assert not isinstance(reading, str)
        by_kind.setdefault({"category": "categories", "text": "text"}.get(reading.kind, f"{reading.kind}s"), []).append(
            name
        )
    tasks = rows.task.nunique()
    lines = [f"Predicting {rows.y.name!r} from {len(rows.y):,} rows in {tasks:,} task{'s' * (tasks > 1)}."]
    lines += [f"Features ({kind}): {listing(names, 40)}" for kind, names in by_kind.items()]
    if rows.ignored:
        lines.append("Ignored: " + ", ".join(f"{name!r} ({why})" for name, why in rows.ignored.items()))
    return "".join(f"{textwrap.fill(line, 110, subsequent_indent='  ')}\n" for line in lines)


def _describe_folder(out: Path) -> str:
    return (
        f"Report:       {out / 'report.txt'} (also .csv and .json)\n"
        f"Plots:        {out / folder.PLOTS}\n"
        f"TensorBoard:  tensorboard --logdir {shlex.quote(str(out / folder.EVENTS))}\n"
        f"To predict:   torchmtl predict {shlex.quote(str(out))} TABLE --out predictions.csv"
    )
