"""What the commands write: notes, rows as CSV, and reports."""

from __future__ import annotations

import shlex
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from torchmtl.cli import folder
from torchmtl.data.tables.export import to_csv, write_csv

if TYPE_CHECKING:
    from torchmtl.report import Report


def note(sentence: str) -> None:
    """Tell the user, apart from the results."""
    print(sentence, file=sys.stderr)


def counted(number: Any, noun: str) -> str:
    return f"{number:,} {noun}{'s' * int(number != 1)}"


def check_file(options: Namespace, option: str = "out", kind: str = "csv") -> None:
    """Raise unless that option, if it is given, names a file of that kind that may be written."""
    if not getattr(options, option):
        return
    out, model = Path(getattr(options, option)), Path(options.model)
    needed = [*map(Path, options.tables), *(model / name for name in folder.run_files(model))]
    if out.exists() and any(path.exists() and out.samefile(path) for path in needed):
        raise ValueError(f"Writing to {out} would replace an input or part of the model. Give --{option} another name.")
    suffix = out.suffix.lower()
    misnamed = suffix in (".xlsx", ".xls", ".parquet", ".tsv", ".png") if kind == "csv" else suffix != f".{kind}"
    if misnamed or (out.exists() and not out.is_file()):
        raise ValueError(f"--{option} is a {kind.upper()} file, so it cannot be {out}. Give a name like out.{kind}.")


def beside(cells: pd.DataFrame, results: pd.DataFrame) -> pd.DataFrame:
    """The user's columns, then ours, whose names are numbered if the user's have one of them. Rows pair by index."""
    suffixes = (f"_{number}" if number > 1 else "" for number in count(1))
    suffix = next(suffix for suffix in suffixes if not any(name + suffix in cells for name in results))
    return cells.join(results.add_suffix(suffix))


def write_rows(frame: pd.DataFrame, out: str | None, what: str) -> None:
    """As CSV, to that file or else to standard output."""
    if out:
        write_csv(frame, out)
        note(f"Wrote {what} to {out}.")
    else:
        to_csv(frame, sys.stdout.buffer)


@contextmanager
def writing_folder(out: Path, *, updating: bool = False) -> Iterator[Path]:
    """`replacing_folder`, with one message for a full disk: TensorBoard's thread would print a traceback as well."""
    before = threading.excepthook
    threading.excepthook = lambda failure: None if issubclass(failure.exc_type, OSError) else before(failure)
    try:
        with folder.replacing_folder(out, updating=updating) as draft:
            yield draft
    except (OSError, ValueError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__  # Lightning's logger blames the logged value.
        if not isinstance(cause, OSError):
            raise
        raise OSError(f"Could not write {out}: {cause.strerror or cause}. Any earlier run in it is whole.") from error
    finally:
        threading.excepthook = before


@contextmanager
def events(draft: Path) -> Iterator[Any]:
    """The logger of a folder's TensorBoard events."""
    from torchmtl.training.loggers import as_logger

    logger: Any = as_logger(draft / folder.EVENTS)
    try:
        yield logger
    finally:
        logger.finalize("finished")


def write_report(report: Report, draft: Path, logger: Any, heading: str, settings: dict[str, Any]) -> None:
    """Its text, tables, plots and events."""
    from torchmtl.training.tensorboard import log_report

    log_report(report, logger, settings=settings)
    report.save_plots(draft / folder.PLOTS)
    write_csv(report.to_frame(), draft / "report.csv")
    (draft / "report.txt").write_text(f"{heading}\n{report}\n", "utf-8")
    (draft / "report.json").write_text(report.to_json(), "utf-8")


def describe_report(out: Path) -> str:
    return (
        f"Report:       {out / 'report.txt'} (also .csv and .json)\n"
        f"Plots:        {out / folder.PLOTS}\n"
        f"TensorBoard:  tensorboard --logdir {shlex.quote(str(out / folder.EVENTS))}"
    )
