"""IJCAI 2016, figure 2: the gap between true and empirical risk under four penalties."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

import torchmtl as tm
from experiments.claims import Claim, beats, lower
from experiments.study import Panel, Result, Study, check_noise, check_sizes, squared_error

BY_TASKS = Panel("More tasks", "tasks", "true minus empirical risk")
BY_ROWS = Panel("More rows", "rows per task", BY_TASKS.y)


@dataclass(kw_only=True)
class Penalties(Study):
    """y = sin 20x + sin 10x + sin(5(1 + u_t)x) + noise, with x and each task's u_t uniform on [0, 1]."""

    title = "IJCAI 2016, figure 2: the risk gap of multi-task ridge regression"
    logarithmic = True

    tasks: list[int]
    rows: list[int]
    fixed_tasks: int
    fixed_rows: int
    test_rows: int
    noise: float
    lengthscale: float
    lambda_s: float
    lambda_p: float

    def __post_init__(self) -> None:
        check_noise(self.noise)
        for name in ("tasks", "rows"):
            check_sizes(name, getattr(self, name), 1)
        for name in ("fixed_tasks", "fixed_rows", "test_rows"):
            check_sizes(name, [getattr(self, name)], 1)

    def repeat(self, generator: np.random.Generator) -> Iterator[Result]:
        for tasks in self.tasks:
            yield from self._gaps(BY_TASKS, tasks, tasks, self.fixed_rows, generator)
        for rows in self.rows:
            yield from self._gaps(BY_ROWS, rows, self.fixed_tasks, rows, generator)

    def _gaps(self, panel: Panel, at: int, tasks: int, rows: int, generator: np.random.Generator) -> Iterator[Result]:
        frequency = 5 * (1 + generator.random(tasks))

        def sample(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            task, x = np.repeat(np.arange(tasks), size), generator.random(tasks * size)
            y = np.sin(20 * x) + np.sin(10 * x) + np.sin(frequency[task] * x)
            return x[:, None], generator.normal(y, self.noise), task

        train, test = sample(rows), sample(self.test_rows)
        relations = {
            "independent": tm.Independent(tasks, self.lambda_s),
            "central": tm.CentralOffset(tasks, self.lambda_s, tasks * self.lambda_p),
            "pairwise": tm.Pairwise(tasks, self.lambda_s, self.lambda_p),
            "temporal": tm.Temporal(tasks, self.lambda_s, self.lambda_p),
        }
        for name, relation in relations.items():
            model = tm.MultiTaskKRR(tm.MultiTaskKernel(tm.base_kernel("rbf", self.lengthscale), relation)).fit(*train)
            empirical, true = (squared_error(model.predict(x, task), y) for x, y, task in (train, test))
            bound = model.bounds(label_bound=3 + 10 * self.noise, safe=False).overall
            yield Result(panel, at, name, true - empirical, bound.value)

    def claims(self, results: pd.DataFrame) -> Iterator[Claim]:
        for panel in (BY_TASKS, BY_ROWS):
            for method in ("pairwise", "temporal"):
                yield beats(results, panel.title, method, "independent")
            yield beats(results, panel.title, "pairwise", "temporal")
        central, pairwise = (results["value"][results["method"] == name].to_numpy() for name in ("central", "pairwise"))
        difference = np.abs(central - pairwise).max()
        yield Claim.of("Central with T·λp equals pairwise", difference < 1e-8, f"gaps differ by {difference:.0e}")
        for (panel, method), part in results[results["method"] != "central"].groupby(["panel", "method"], sort=False):
            first, last = (part[part["x"] == x].set_index("repeat") for x in (part["x"].min(), part["x"].max()))
            falls = last["theory"].mean() < first["theory"].mean()
            ends = (last["value"], first["value"]) if falls else (first["value"], last["value"])
            yield lower(f"{panel}: the {method} gap {'falls' if falls else 'rises'}, as its bound does", *ends)
