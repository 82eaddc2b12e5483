"""Two benchmarks with published results: School and Jura. `MultiTaskRegressor` runs with its defaults."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import torchmtl as tm
from experiments.claims import Claim
from experiments.data import Files
from experiments.study import Panel, Result, Study, squared_error
from torchmtl.data.datasets import TaskRows, load_jura, load_school
from torchmtl.data.datasets.modules import HoldOutDataModule

EXPLAINED = Panel("Test pupils", "", "explained variance, %")
TOTAL, WITHIN = "of the total", "within schools"
CADMIUM = Panel("Validation sites", "", "cadmium MAE, mg/kg")


@dataclass(kw_only=True)
class School(Study):
    """Explained variance is 1 - MSE / variance, where the test scores vary about their mean or their schools' means."""

    title = "School: exam scores in London schools"

    train_share: float
    data: Files = field(default_factory=Files)

    @property
    def origin(self) -> str:
        return "Inner London Education Authority (Goldstein 1991), as encoded by MALSAR"

    def datamodule(self) -> HoldOutDataModule:
        load = partial(load_school, self.data.folder, verify=self.data.verify)
        return HoldOutDataModule(load, train_share=self.train_share, repeats=self.repeats, seed=self.seed)

    def repeat(self, split: tuple[TaskRows, TaskRows]) -> Iterator[Result]:
        train, test = split
        error = squared_error(tm.MultiTaskRegressor().fit(*train[:3]).predict(test.X, test.task), test.y)
        for name, centre in ((TOTAL, test.y.mean()), (WITHIN, pd.Series(test.y).groupby(test.task).transform("mean"))):
            yield Result(EXPLAINED, name, "MultiTaskRegressor", 100 * (1 - error / squared_error(centre, test.y)))

    def claims(self, results: pd.DataFrame) -> Iterator[Claim]:
        total, within = (results["value"][results["x"] == name] for name in (TOTAL, WITHIN))
        evidence = (
            f"{total.mean():.2f}% ± {total.sem():.2f} {TOTAL}, {within.mean():.2f}% ± {within.sem():.2f} {WITHIN}"
        )
        yield Claim.of("At least 38% of the total variance is explained", total.mean() >= 38, evidence)


@dataclass(kw_only=True)
class Jura(Study):
    """Cadmium at the validation sites, from the coordinates. `known` metals are measured at every site."""

    title = "Jura: cadmium in topsoil"

    known: list[str]
    data: Files = field(default_factory=Files)

    def __post_init__(self) -> None:
        if not self.known or not set(self.known) <= {"Co", "Cr", "Cu", "Ni", "Pb", "Zn"}:
            raise ValueError(f"known must be some of Co, Cr, Cu, Ni, Pb and Zn; got {self.known}.")

    @property
    def origin(self) -> str:
        return "Swiss Jura (Atteia et al. 1994), from the R package gstat"

    def repeat(self, _: Any) -> Iterator[Result]:
        train, test = load_jura(self.data.folder, verify=self.data.verify)
        sites, place = pd.concat([train, test.assign(Cd=np.nan)]), ["Xloc", "Yloc"]
        X, Y = sites[place], sites[["Cd", *self.known]]
        predictions = {
            "cadmium alone": tm.MultiTaskRegressor().fit(train[place], train["Cd"]).predict(test[place]),
            "joint": tm.MultiTaskRegressor().fit(X, Y).predict(test[place], "Cd"),
            "joint, log labels": tm.MultiTaskRegressor().fit(X, np.log(Y)).predict(test[place], "Cd").exp(),
        }
        for name, predicted in predictions.items():
            yield Result(CADMIUM, name, "MultiTaskRegressor", float(np.abs(predicted.numpy() - test["Cd"]).mean()))

    def claims(self, results: pd.DataFrame) -> Iterator[Claim]:
        error = results["value"][results["x"] == "joint"].mean()
        for limit in (0.46, 0.447):
            yield Claim.of(f"With defaults, the MAE is at most {limit}", error <= limit, f"{error:.4f}")
