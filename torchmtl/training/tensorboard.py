"""A report in TensorBoard: its risks as scalars, its table, its plots, and the settings beside the final risks."""

from __future__ import annotations

import math
import os
import re
import struct
from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

from tabulate import tabulate
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar.layout_pb2 import Category, Chart, Layout, MultilineChartContent
from torch.utils.tensorboard.summary import custom_scalars

from torchmtl.report import Report, TaskRisk
from torchmtl.report.text import one_line
from torchmtl.training.events import EventLog
from torchmtl.training.loggers import as_logger

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger

MOST_TASKS = 200  # with scalars of their own
MOST_FEATURES = 24  # likewise
PER_PAGE = 12  # charts in a group of the custom layout
RISKS = ("empirical_rmse", "estimated_rmse", "alone_rmse")


def log_report(
    report: Report,
    logger: Logger | str | os.PathLike[str],
    *,
    settings: Mapping[str, Any] | None = None,
    step: int | None = None,
) -> None:
    """Log a report. A logger other than TensorBoard's gets the scalars and the settings.

    The tags are `risk/<measure>` over all rows and `task_<measure>/<task>` for each task, or for the 200 with most
    rows. The measures are `empirical_rmse`, `estimated_rmse`, their `gap`, `alone_rmse`, `gain` and `bound_rmse`.
    One that cannot be told is left out. Shares go under `source_weight/`, `share_of_importance/` and
    `share_of_variation/`, which sort after the plots and risks that TensorBoard opens with.

    Args:
        report: What a fitted model's `report()` returns.
        logger: A Lightning logger, or a folder for TensorBoard's event files.
        settings: The hyperparameters by which runs are compared, such as `model.settings()`.
        step: The step to log at. Without one, scalars are logged at 0 and 1, since TensorBoard can hide a lone point.
    """
    if not isinstance(report, Report):
        raise TypeError(f"log_report takes a report first, got {type(report).__name__}. Pass model.report().")
    target: Any = as_logger(logger)
    if target is None:
        raise TypeError("log_report needs a folder or a Lightning logger to write to, got None.")
    overall, by_task = scalars(report)
    if step is None:
        target.log_metrics(overall | by_task, 0)
        step = 1
    target.log_metrics(by_task, step)
    values = _plain({"tasks": len(report.tasks), "rows": report.overall.rows, **(settings or {})})
    if _is_tensorboard(target):
        target.log_hyperparams(values, overall, step)  # logs the scalars too
        target.experiment.file_writer.add_summary(_layout(report))
        target.experiment.add_text("report", _markdown(report), step)
        for name, picture in report.pictures().items():
            target.experiment.file_writer.add_summary(_image(f"plots/{name}", picture), step)
        target.experiment.flush()
    else:
        target.log_metrics(overall, step)
        target.log_hyperparams(values)
    if target is not logger:
        target.finalize("success")


def _is_tensorboard(logger: Any) -> bool:
    if isinstance(logger, EventLog):
        return True
    from lightning.pytorch.loggers import TensorBoardLogger

    return isinstance(logger, TensorBoardLogger)


def _image(tag: str, png: bytes) -> Summary:
    width, height = struct.unpack(">II", png[16:24])
    image = Summary.Image(height=height, width=width, colorspace=4, encoded_image_string=png)
    return Summary(value=[Summary.Value(tag=tag, image=image)])


def _shown(report: Report) -> list[TaskRisk]:
    """The tasks with scalars of their own, in the report's order. A lone task has those of all rows."""
    largest = {line.task for line in sorted(report.tasks, key=lambda line: -line.rows)[:MOST_TASKS]}
    return [line for line in report.tasks if line.task in largest] if len(report.tasks) > 1 else []


def as_tag(name: str | int) -> str:
    """A name as one level of a tag. Escaping as in URLs keeps distinct names distinct."""
    return re.sub(r"[/%\x00-\x1f\x7f]", lambda match: f"%{ord(match[0]):02X}", str(name))


def _measures(line: TaskRisk) -> dict[str, float]:
    values = {name: getattr(line, name) for name in (*RISKS, "gain", "bound_rmse")}
    values["gap"] = line.estimated_rmse - line.empirical_rmse
    return {name: value for name, value in values.items() if math.isfinite(value)}


def scalars(report: Report) -> tuple[dict[str, float], dict[str, float]]:
    """By tag: those over all rows, and the others."""
    overall = {f"risk/{name}": value for name, value in _measures(report.overall).items()}
    by_task = {f"task_{name}/{as_tag(t.task)}": value for t in _shown(report) for name, value in _measures(t).items()}
    kinds: dict[str, Mapping[Any, float]] = {
        "source_weight": report.source_weights,
        "share_of_importance": dict(Counter(report.importances).most_common(MOST_FEATURES)),
        "share_of_variation": report.variation._asdict() if report.variation else {},
    }
    shares = {f"{kind}/{as_tag(name)}": float(share) for kind, each in kinds.items() for name, share in each.items()}
    uses = {
        f"use_{name}/{u.use}": getattr(u, name)
        for u in report.uses
        if u.rows
        for name in ("estimated_rmse", "coverage")
    }
    return overall, by_task | shares | uses


def _layout(report: Report) -> Summary:
    """The Custom Scalars page. Several pages of tasks start closed, since a browser cannot draw them all at once."""

    def chart(title: str, tags: Iterable[str]) -> Chart:
        return Chart(title=title, multiline=MultilineChartContent(tag=[f"^{re.escape(tag)}$" for tag in tags]))

    told = (*RISKS, "gap") if report.assessed else RISKS[:1]
    risks = f"empirical, {report.basis} and alone" if report.assessed else "empirical"
    overall = [
        chart(f"RMSE: {risks}", (f"risk/{name}" for name in RISKS if name in told)),
        *[chart(f"Gap: {report.basis} minus empirical RMSE", ["risk/gap"])] * report.assessed,
        chart("Theoretical bound on RMSE (no error bar)", ["risk/bound_rmse"]),
    ]
    layout, tags = (
        Layout(category=[Category(title="All rows", chart=overall)]),
        [as_tag(t.task) for t in _shown(report)],
    )
    for start in range(0, len(tags), PER_PAGE):
        page = tags[start : start + PER_PAGE]
        charts = [chart(tag, (f"task_{name}/{tag}" for name in told)) for tag in page]
        charts.append(chart("Theoretical bounds on RMSE", (f"task_bound_rmse/{tag}" for tag in page)))
        layout.category.add(title=f"RMSE and gap, tasks {page[0]} to {page[-1]}", chart=charts, closed=page != tags)
    summary = custom_scalars({})  # the writer's own method cannot close a group
    summary.value[0].tensor.string_val[0] = layout.SerializeToString()
    return summary


def _markdown(report: Report) -> str:
    def literal(text: str) -> str:
        return re.sub(r"[^\w ]|_", lambda match: f"&#{ord(match[0])};", text)

    def table(cells: list[list[str]], last: str) -> str:
        header, *rows = cells
        sides = ["left", *["right"] * (len(header) - 2), last]
        return tabulate([map(literal, row) for row in rows], header, "pipe", colalign=sides, disable_numparse=True)

    uses = [table(cells, "right")] if (cells := report.use_cells()) else []
    return "\n\n".join(
        [
            *map(literal, report.remarks()),
            *uses,
            table(report.cells(MOST_TASKS), "left" if report.compared else "right"),
        ]
    )


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as the numbers and short strings that TensorBoard can sort by."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return _plain(value)
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        return float(value) if is_number else one_line(" ".join(str(value).split()))[:200]

    return {str(name): plain(value) for name, value in settings.items()}
