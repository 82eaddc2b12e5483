"""A study under a Lightning Trainer: one batch a repeat, each saved and logged as it ends."""

from __future__ import annotations

import json
import math
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import TensorBoardLogger
from matplotlib.figure import Figure
from tqdm import tqdm

from experiments.claims import Claim
from experiments.figures import draw
from experiments.study import Study
from torchmtl.data.tables.export import write_csv
from torchmtl.files import replacing
from torchmtl.training.guest import GuestTrainer, contained
from torchmtl.training.tensorboard import as_tag

COLUMNS = ["repeat", "panel", "x_is", "measure", "x", "method", "value", "theory"]
EVENTS = "tensorboard"
REDRAW_SECONDS = 10  # a figure can cost more than a repeat does


class StudyModule(LightningModule):
    """Runs the repeats that `folder` does not hold yet, and logs every repeat to the Trainer's TensorBoard logger."""

    logger: TensorBoardLogger

    def __init__(self, study: Study, folder: Path, bar: tqdm) -> None:
        super().__init__()
        self.study, self.folder, self.bar = study, folder, bar
        self.progress = folder / "progress.json"
        self.done: list[list[Any]] = json.loads(self.progress.read_bytes()) if self.progress.exists() else []
        self.claims: list[Claim] = []
        self.drawn_at = -math.inf

    def test_step(self, batch: Any, repeat: int) -> None:
        if repeat == len(self.done):
            self.done.append([[repeat, *result.panel, *result[1:]] for result in self.study.repeat(batch)])
            _write(self.folder / "config.yaml", yaml.safe_dump(asdict(self.study), sort_keys=False, allow_unicode=True))
            _write(self.progress, json.dumps(self.done))
        self.logger.log_metrics(_scores(_table([self.done[repeat]])), repeat)
        if len(self.done) < self.study.repeats and time.monotonic() - self.drawn_at > REDRAW_SECONDS:
            self._draw(_summary(_table(self.done)))
        self.logger.experiment.flush()
        self.bar.update()

    def on_test_end(self) -> None:
        results = _table(self.done)
        summary, self.claims = _summary(results), list(self.study.claims(results))
        for name, table in {"results": results, "summary": summary, "claims": pd.DataFrame(self.claims)}.items():
            write_csv(table.assign(data=self.study.origin), self.folder / f"{name}.csv")
        with replacing(self.folder / "figure.png") as file:
            self._draw(summary).savefig(file, format="png")
        for row in summary.itertuples():
            if not isinstance(row.x, str):
                self.logger.log_metrics({_tag(row.panel, row.x_is, row.method): row.mean}, row.x)
        self.progress.unlink()

    def _draw(self, summary: pd.DataFrame) -> Figure:
        figure = draw(summary, self.study, len(self.done))
        self.logger.experiment.add_figure("figure", figure, len(self.done) - 1, close=False)
        self.drawn_at = time.monotonic()
        return figure


def check_folder(folder: Path, study: Study) -> None:
    """Raise unless the folder holds a run with the same settings, or at most the log of one that ended no repeat."""
    config = folder / "config.yaml"
    if all(path.name == EVENTS for path in folder.glob("[!.]*")):
        return
    earlier = yaml.safe_load(config.read_bytes()) if config.exists() else None
    if earlier != asdict(study):
        what = "a run with other settings" if earlier else "other files"
        raise FileExistsError(f"{folder} holds {what}. Delete it, or write elsewhere with --out.")


def run(study: Study, folder: Path) -> list[Claim]:
    """Run or resume the study, and write its results. A run that had ended is computed afresh."""
    data = study.datamodule()
    data.setup("test")  # before the Trainer opens its log, so that missing data leaves no folder behind
    # Saved repeats are logged again, so TensorBoard is told to drop all that an earlier run wrote.
    logger = TensorBoardLogger(folder, name="", version=EVENTS, default_hp_metric=False, purge_step=0)
    with contained(), tqdm(desc=folder.name, total=study.repeats, unit="repeat", disable=None) as bar:
        module = StudyModule(study, folder, bar)
        # Not in inference mode, since the estimators tune under Trainers of their own.
        trainer = GuestTrainer(accelerator="cpu", inference_mode=False, logger=logger)
        trainer.test(module, data.test_dataloader(), verbose=False)
    return module.claims


def _table(repeats: list[list[Any]]) -> pd.DataFrame:
    return pd.DataFrame([row for rows in repeats for row in rows], columns=COLUMNS)


def _summary(results: pd.DataFrame) -> pd.DataFrame:
    cells = results.groupby(["panel", "x_is", "measure", "x", "method"], sort=False)
    summary = cells["value"].agg(mean="mean", standard_error="sem", median="median")
    return summary.assign(theory=cells["theory"].mean()).reset_index()


def _scores(results: pd.DataFrame) -> dict[str, float]:
    """One repeat's values by tag: a curve is averaged along its x axis, and each category stands alone."""
    tags = [
        _tag(row.panel, "repeat", f"{row.method}, {row.x}" if isinstance(row.x, str) else row.method)
        for row in results.itertuples()
    ]
    return results.assign(tag=tags).groupby("tag")["value"].mean().to_dict()


def _tag(panel: str, step: str, series: str) -> str:
    return f"{as_tag(panel)}, by {step}/{as_tag(series)}"


def _write(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
