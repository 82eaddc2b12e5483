"""The air-quality studies: IJCAI 2016, figure 4, and UAI 2015, figures 7 to 9."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

import torchmtl as tm
from experiments.claims import Claim, beats, lower, scores
from experiments.data import ORIGINS, Daily
from experiments.joint import JOINT_METHODS, leave_one_out, predictions
from experiments.study import Panel, Result, Study, check_sizes, squared_error
from torchmtl.data.datasets import TaskRows
from torchmtl.data.datasets.modules import WindowDataModule
from torchmtl.transfer.baselines import KMM, WDA, OptDA, TargetOnly

DEFAULTS = ("MultiTaskRegressor", "TransferRegressor")
JOINT, HELD_OUT, EACH, ALL = "Joint learning", "Each task, all days", "One source at a time", "All sources"


@dataclass(kw_only=True)
class _Windows(Study):
    """Each repeat is a window of days. A task with n labels has them on n random days, and is tested on the others."""

    data: Daily
    days: int
    labels: list[int]

    def __post_init__(self) -> None:
        check_sizes("labels", self.labels, 2, self.days - 2)

    @property
    def origin(self) -> str:
        return ORIGINS[self.data.name]

    def _windows(self, tasks: list[str]) -> WindowDataModule:
        if len(tasks) < 2:
            raise ValueError(f"The comparison needs two or more tasks, got {tasks}.")
        return WindowDataModule(self.data.load, tasks, days=self.days, repeats=self.repeats, seed=self.seed)

    def _panel(self, title: str, x: str = "target labels") -> Panel:
        return Panel(title, x, f"test RMSE of the {self.data.label}")

    def _transfer(self, title: str, sources: TaskRows, target: TaskRows, methods: dict[str, Any]) -> Iterator[Result]:
        """The test error of `methods`, for each number of labels."""
        for n in self.labels:
            known, test = target.take(np.arange(n)), target.take(np.arange(n, self.days))
            for name, model in methods.items():
                if isinstance(model, tm.MultiTaskRegressor):
                    predicted = model.fit(*_joined(sources, known)).predict(test.X, test.task)
                elif isinstance(model, tm.TransferRegressor) and model.is_fitted:
                    predicted = model.fit_target(known.X, known.y, test.X).predict(test.X)
                else:
                    predicted = model.fit(sources.X, sources.y, known.X, known.y, sources.task, test.X).predict(test.X)
                yield Result(self._panel(title), n, name, squared_error(predicted, test.y) ** 0.5)


@dataclass(kw_only=True)
class JointCities(_Windows):
    """All `cities` jointly and apart; then transfer from `source` to `target`, which are two of them."""

    title = "IJCAI 2016, figure 4: joint learning and transfer"

    cities: list[str]
    source: str
    target: str

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.source == self.target or not {self.source, self.target} <= set(self.cities):
            raise ValueError(f"source and target must be two of the cities {self.cities}.")

    def datamodule(self) -> WindowDataModule:
        return self._windows(self.cities)

    def repeat(self, window: TaskRows) -> Iterator[Result]:
        window = _anomalies(window)
        for n in self.labels:
            known = np.arange(len(window.y)) % self.days < n
            train, test = window.take(known), window.take(~known)
            for name, predicted in zip(JOINT_METHODS, predictions(train, test), strict=True):
                yield Result(self._panel(JOINT, "labels per task"), n, name, squared_error(predicted, test.y) ** 0.5)
        panel = Panel(HELD_OUT, "", f"leave-one-out RMSE of the {self.data.label}")
        for name, errors in zip(JOINT_METHODS, leave_one_out(window), strict=True):
            yield from (Result(panel, city, name, errors[city]) for city in self.cities)
        methods = {"target only": TargetOnly(), "Offset": tm.OffsetTransfer(), "KMM": KMM(), "optDA": OptDA()}
        yield from self._transfer(self._pair, window.of(self.source), window.of(self.target), methods | _defaults())

    @property
    def _pair(self) -> str:
        return f"From {self.source} to {self.target}"

    def claims(self, results: pd.DataFrame) -> Iterator[Claim]:
        yield from (beats(results, JOINT, method, "independent") for method in ("joint", *DEFAULTS))
        for city in self.cities:
            own = (scores(results[results["x"] == city], HELD_OUT, method) for method in ("joint", "independent"))
            yield lower(f"{city}: joint has a lower leave-one-out error than independent", *own)
        for method in ("Offset", *DEFAULTS):
            yield from (beats(results, self._pair, method, rival) for rival in ("target only", "KMM", "optDA"))


@dataclass(kw_only=True)
class NearAndFar(_Windows):
    """Transfer to `target` from each of `sources`, which run from nearest to farthest, and from all at once."""

    title = "UAI 2015, figures 7 to 9: near, far and several sources"

    target: str
    sources: list[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.sources) < 2:
            raise ValueError(f"sources must be two or more, from nearest to farthest; got {self.sources}.")

    def datamodule(self) -> WindowDataModule:
        return self._windows([self.target, *self.sources])

    def repeat(self, window: TaskRows) -> Iterator[Result]:
        window = _anomalies(window)
        target, sources = window.of(self.target), window.of(*self.sources)
        alone = list(self._transfer(EACH, sources, target, {"target only": TargetOnly()}))
        offsets = {
            source: list(
                self._transfer(EACH, window.of(source), target, {f"Offset from {source}": tm.OffsetTransfer()})
            )
            for source in self.sources
        }
        for title, source in self._ends.items():
            yield from (result._replace(panel=self._panel(title)) for result in alone + offsets[source])
            yield from self._transfer(title, window.of(source), target, _defaults())
        yield from chain(*offsets.values())
        methods = {
            "posterior weights": tm.MultiSourceTransfer(),
            "printed weights": tm.MultiSourceTransfer(weighting="printed"),
            "wDA": WDA(),
            "optDA": OptDA(),
        }
        for result in self._transfer(ALL, sources, target, methods | _defaults()):
            yield result
            if result.method in ("posterior weights", *DEFAULTS):
                yield result._replace(panel=self._panel(EACH))

    @property
    def _ends(self) -> dict[str, str]:
        near, *_, far = self.sources
        return {f"Near: {near} to {self.target}": near, f"Far: {far} to {self.target}": far}

    def claims(self, results: pd.DataFrame) -> Iterator[Claim]:
        near, far = (scores(results, title, f"Offset from {source}") for title, source in self._ends.items())
        yield lower("The near source transfers better than the far one", near, far)
        for title, source in self._ends.items():
            yield from (beats(results, title, name, "target only") for name in (f"Offset from {source}", *DEFAULTS))
        for source in self.sources:
            yield beats(results, EACH, "posterior weights", f"Offset from {source}")
        for method in ("posterior weights", "printed weights", *DEFAULTS):
            yield from (beats(results, ALL, method, rival) for rival in ("wDA", "optDA"))


def _defaults() -> dict[str, Any]:
    return {name: getattr(tm, name)() for name in DEFAULTS}


def _anomalies(window: TaskRows) -> TaskRows:
    """Weather standardised within each task, since cities differ in climate and altitude. It uses no labels."""
    if not isinstance(window.X, pd.DataFrame):
        return window
    own = window.X.groupby(window.task)
    return window._replace(X=((window.X - own.transform("mean")) / own.transform("std").clip(lower=1e-9)).to_numpy())


def _joined(a: TaskRows, b: TaskRows) -> tuple[Any, np.ndarray, np.ndarray]:
    stack = sparse.vstack if sparse.issparse(a.X) else np.vstack
    return stack([a.X, b.X]), np.append(a.y, b.y), np.append(a.task, b.task)
