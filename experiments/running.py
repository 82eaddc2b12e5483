"""A study under a Lightning Trainer: one batch a repeat, each saved as it ends."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import TensorBoardLogger
from tqdm import tqdm

from experiments.claims import Claim
from experiments.figures import draw
from experiments.study import Study
from torchmtl.data.tables.export import write_csv
from torchmtl.files import replacing
from torchmtl.training.guest import GuestTrainer, contained
from torchmtl.training.tensorboard import as_tag

COLUMNS = ["repeat", "panel", "x_is", "measure", "x", "method", "value", "theory"]


class StudyModule(LightningModule):
    """Runs the repeats that `folder` does not hold yet."""

    def __init__(self, study: Study, folder: Path, bar: tqdm) -> None:
        super().__init__()
        self.study, self.folder, self.bar = study, folder, bar
        self.progress = folder / "progress.json"
        self.done: list[list[Any]] = json.loads(self.progress.read_bytes()) if self.progress.exists() else []

    def test_step(self, batch: Any, repeat: int) -> None:
        if repeat == len(self.done):
            self.done.append([[repeat, *result.panel, *result[1:]] for result in self.study.repeat(batch)])
            _write(self.folder / "config.yaml", yaml.safe_dump(asdict(self.study), sort_keys=False, allow_unicode=True))
            _write(self.progress, json.dumps(self.done))
        self.bar.update()

    def results(self) -> pd.DataFrame:
        return pd.DataFrame([row for rows in self.done for row in rows], columns=COLUMNS)


def check_folder(folder: Path, study: Study) -> None:
    """Raise unless the folder is empty or holds a run with the same settings."""
    config = folder / "config.yaml"
    if not folder.exists() or not any(folder.glob("[!.]*")):
        return
    earlier = yaml.safe_load(config.read_bytes()) if config.exists() else None
    if earlier != asdict(study):
        what = "a run with other settings" if earlier else "other files"
        raise FileExistsError(f"{folder} holds {what}. Delete it, or write elsewhere with --out.")


def run(study: Study, folder: Path) -> list[Claim]:
    """Run or resume the study, and write its results. A run that had ended is computed afresh."""
    with contained(), tqdm(desc=folder.name, total=study.repeats, unit="repeat", disable=None) as bar:
        module = StudyModule(study, folder, bar)
        # Not in inference mode, since the estimators tune under Trainers of their own.
        trainer = GuestTrainer(accelerator="cpu", inference_mode=False, logger=False)
        trainer.test(module, datamodule=study.datamodule(), verbose=False)
    claims = _publish(study, module.results(), folder)
    module.progress.unlink()
    return claims


def _publish(study: Study, results: pd.DataFrame, folder: Path) -> list[Claim]:
    cells = results.groupby(["panel", "x_is", "measure", "x", "method"], sort=False)
    summary = cells["value"].agg(mean="mean", standard_error="sem", median="median")
    summary = summary.assign(theory=cells["theory"].mean()).reset_index()
    claims, figure = list(study.claims(results)), draw(summary, study)
    for name, table in {"results": results, "summary": summary, "claims": pd.DataFrame(claims)}.items():
        write_csv(table.assign(data=study.origin), folder / f"{name}.csv")
    with replacing(folder / "figure.png") as file:
        figure.savefig(file, format="png")

    for earlier in folder.glob("tensorboard/events.out.tfevents.*"):
        earlier.unlink()
    logger = TensorBoardLogger(folder, name="", version="tensorboard", default_hp_metric=False)
    for (panel, method, repeat), value in results.groupby(["panel", "method", "repeat"])["value"].mean().items():
        logger.log_metrics({f"{as_tag(panel)}, by repeat/{as_tag(method)}": value}, repeat)
    for row in summary.itertuples():
        if not isinstance(row.x, str):
            logger.log_metrics({f"{as_tag(row.panel)}, by {row.x_is}/{as_tag(row.method)}": row.mean}, row.x)
    logger.experiment.add_figure("figure", figure, close=False)
    logger.finalize("success")
    return claims


def _write(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
