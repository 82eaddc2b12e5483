"""What is measured. Each suite yields one record per input and method."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.io import loadmat

from experiments.benchmarks import gpu, ours, rivals
from experiments.benchmarks.hard_data import KINDS, hard_case, smooth_case
from experiments.benchmarks.worker import Rows, measure

Records = Iterator[dict[str, Any]]

_OURS = "torchmtl.multitask.regressor torchmtl.training.driver torchmtl.training.distributed"
_IMPORTS = {"krr": "torchmtl.multitask.krr", "botorch_multitask": "botorch"}


class Suites:
    """`folder` holds `data/` and `reference/`."""

    NAMES = (
        "multitask",
        "hard",
        "school",
        "movies",
        "transfer",
        "large",
        "months",
        "growth",
        "exact",
        "ranks",
        "interfaces",
        "gpu",
    )

    def __init__(self, folder: Path) -> None:
        self.reference = folder.resolve() / "reference"
        sys.path.append(str(self.reference))
        self.cases, self.peers = import_module("cases"), import_module("peers")

    def _race(self, case: str, parts: Any, *methods: str, **options: Any) -> Records:
        """Each method in its own process, one after another. `times` is its time over the first method's."""
        first, y = None, parts[1][1]
        for name in methods:
            module = next(m for m in (ours, rivals, self.peers) if hasattr(m, name)).__name__
            imports = _IMPORTS.get(name, _OURS if hasattr(ours, name) else "")
            result = measure(f"{module}:{name}", imports, self.reference, *parts, **options)
            first, error = first or result, _rmse(result.prediction, y)
            yield {
                "case": case,
                "method": options.get("estimator", name),
                "rmse": error,
                "explained": 1 - error**2 / y.var(),
                "seconds": result.seconds,
                "times": result.seconds / first.seconds,
                "cold": result.cold,
                "GB": result.gigabytes,
                "difference": np.abs(result.prediction - first.prediction).max(),
            }

    def multitask(self) -> Records:
        """Times on seed 0; and the error on seeds 0 to 2 beside the best recorded peer's."""
        recorded, ratios = pd.read_csv(self.reference / "multitask_peers.csv").groupby("case").rmse.min(), []
        for name, (data, rows) in self.cases.MULTI_TASK.items():
            splits = [self.cases.split(data(), rows, seed) for seed in range(3)]
            yield from self._race(
                name, splits[0], "regressor", "pooled_ridge", *["botorch_multitask"] * (name == "five_cities")
            )
            error = np.mean([_rmse(ours.regressor(train, test), test.y) for train, test in splits])
            ratios.append(error / recorded[name])
            yield {"case": name, "method": "regressor, 3 seeds", "rmse": error, "ratio": ratios[-1]}
        yield {"case": "geometric mean", "method": "regressor, 3 seeds", "ratio": np.exp(np.log(ratios).mean())}

    def hard(self) -> Records:
        """The mean error on seeds 1 to 3, beside the best of five peers."""
        for name in (*KINDS, "corn_moisture", "corn_protein"):
            draws = [hard_case(name, seed) if name in KINDS else self._corn(name, seed) for seed in (1, 2, 3)]
            methods = [ours.regressor, self.peers.pooled_ridge, self.peers.boosted_trees, rivals.pooled_linear]
            methods += [] if name == "one_row_tasks" else [self.peers.per_task_ridge, rivals.per_task_linear]
            errors = [np.mean([_rmse(method(Rows(*a), Rows(*b)), b[1]) for a, b in draws]) for method in methods]
            best = 1 + int(np.argmin(errors[1:]))
            yield {
                "case": name,
                "rmse": errors[0],
                "best peer": methods[best].__name__,
                "ratio": errors[0] / errors[best],
            }

    def _corn(self, name: str, seed: int) -> tuple[Any, Any]:
        table = loadmat(self.cases.DATA / "corn" / "corn.mat")
        *spectra, labels = (table[key]["data"][0, 0] for key in ("m5spec", "mp5spec", "mp6spec", "propvals"))
        rows = self.cases.Rows(np.vstack(spectra), np.tile(labels[:, 2 * ("protein" in name)], 3), np.arange(240) // 80)
        train = np.tile(np.random.default_rng(seed).permutation(80) < 50, 3)
        return rows.take(train), rows.take(~train)

    def school(self) -> Records:
        parts = self.cases.split(self.cases.school(), 0.75, 0)
        yield from self._race("school, 75%", parts, "regressor", "boosted_trees", "one_kernel_ridge")

    def movies(self) -> Records:
        parts = self.cases.split(self.cases.movies(), 500, 0)
        yield from self._race("movies", parts, "regressor", "per_task_linear", "pooled_linear")

    def transfer(self) -> Records:
        """The dense cases with 10 labels, on seed 0."""
        for name, (data, *tasks) in self.cases.TRANSFER.items():
            source, target, test = self.cases.transfer_split(data(), *tasks, 10, 0)
            if isinstance(source.X, np.ndarray):
                train = np.r_[source.X, target.X], np.r_[source.y, target.y], np.repeat([0, 1], [len(source.y), 10])
                yield from self._race(
                    name, (train, (test.X, test.y, np.ones_like(test.task))), "transfer", "botorch_multitask"
                )

    def large(self) -> Records:
        parts = self.cases.split(self.cases.beijing(), 0.75, 0, 2000)
        yield from self._race("beijing, random hours", parts, "regressor", "boosted_trees", "nystroem")
        for rows, tasks in ((100_000, 100), (1_000_000, 100), (40_000, 2000)):
            yield from self._race(f"{rows:,} rows in {tasks:,} tasks", smooth_case(rows, tasks, 5), "regressor")

    def months(self) -> Records:
        for seed in range(8):
            yield from self._race(
                f"beijing, whole months, seed {seed}", self._months(seed), "regressor", "boosted_trees"
            )

    def _months(self, seed: int) -> tuple[Any, Any]:
        """A quarter of the 48 months, drawn at random, are held out."""
        rows, rng = self.cases.beijing(), np.random.default_rng(seed)
        changes = np.r_[0, np.diff(rows.X[:, -2]) % 12].cumsum()  # each station's rows run in time order
        month = (changes - changes[np.searchsorted(rows.task, rows.task)]).astype(int)
        out = np.isin(month, rng.choice(48, 12, replace=False))
        return rows.take(np.flatnonzero(~out)), rows.take(rng.choice(np.flatnonzero(out), 24_000, replace=False))

    def growth(self) -> Records:
        """Error against rows, on both sides of each change of method: the mean of three draws."""
        everything = {"beijing": self.cases.split(self.cases.beijing(), 0.75, 0, 500)}
        everything["smooth"] = [Rows(*part) for part in smooth_case(300_000, 10, 20)]
        for name, (train, test) in everything.items():
            orders = [np.random.default_rng(seed).permutation(len(train.y)) for seed in range(3)]
            for rows in (1000, 2000, 4000, 6000, 6100, 7000, 12_000, 25_000, 60_000):
                draws = (Rows(*(column[order[:rows]] for column in train)) for order in orders)
                errors = [_rmse(ours.regressor(draw, test), test.y) for draw in draws]
                yield {"case": name, "rows": rows, "rmse": np.mean(errors), "draws": np.round(errors, 4)}

    def exact(self) -> Records:
        """Fixed settings, on standardised features."""
        cases = self.cases
        for name, data, rows, tests in (("beijing", cases.beijing(), 1000, 100), ("school", cases.school(), 0.75, 10)):
            parts = cases.split(_standard(data), rows, 0, tests)
            yield from self._race(f"{name}, {len(parts[0].y):,} rows", parts, "krr", "exact_kernel_ridge")
        sarcos = _standard(cases.sarcos())
        yield from self._race(
            "sarcos, 4,449 x 7", (sarcos, sarcos.take(np.arange(500))), "krr", "one_eigendecomposition"
        )

    def ranks(self) -> Records:
        """One process and two, with one thread each."""
        first = None
        for count in (1, 2):
            with tempfile.TemporaryDirectory() as folder:
                launch = [
                    sys.executable,
                    "-m",
                    "torch.distributed.run",
                    f"--nproc-per-node={count}",
                    "--master-addr=127.0.0.1",
                ]
                job = ["-m", "experiments.benchmarks.ranks", "300000", f"{folder}/out.npy"]
                subprocess.run([*launch, *job], env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
                result = np.load(f"{folder}/out.npy")
            first = result if first is None else first
            difference = np.abs(result[2:] - first[2:]).max()
            yield {
                "ranks": count,
                "fit": result[0],
                "solve": result[1],
                "speed-up": first[1] / result[1],
                "difference": difference,
            }

    def interfaces(self) -> Records:
        """Every estimator and interface on a small input, and on ten times its rows, tasks or features."""
        for rows, tasks, features in ((600, 3, 3), (6000, 3, 3), (600, 30, 3), (600, 3, 30)):
            name, (train, test) = f"{rows} rows, {tasks} tasks, {features} features", smooth_case(rows, tasks, features)
            yield from self._race(name, (train, test), "regressor", "adapter", "command", "krr")
            parts = _last_task_as_target(train, test)
            for estimator in (
                "TransferRegressor",
                "OffsetTransfer",
                "CDMTransfer",
                "MultiSourceTransfer",
                "SeriesTransfer",
            ):
                yield {"case": name, "method": estimator, **_in_process(parts, estimator)}

    def gpu(self) -> Records:
        """Beside GPyTorch on the same card, and beside ourselves on that machine's CPU."""
        if not torch.cuda.is_available():
            yield {"case": "skipped: PyTorch sees no CUDA device"}
            return
        cases, beijing = self.cases, self.cases.beijing()
        tuned = (ours.regressor, "cuda"), (ours.regressor, "cpu")
        yield from gpu.race("five_cities", cases.split(cases.five_cities(), 200, 0), *tuned, (gpu.exact_gp, "cuda"))
        yield from gpu.race("beijing", cases.split(beijing, 1000, 0), *tuned, (gpu.exact_gp, "cuda"))
        yield from gpu.race("beijing", cases.split(beijing, 0.75, 0, 2000), *tuned, (gpu.variational_gp, "cuda"))
        yield from gpu.race("smooth", smooth_case(1_000_000, 100, 5), *tuned, (gpu.variational_gp, "cuda"))
        for rows in (1000, 2500):
            fixed = ((method, "cuda") for method in (ours.krr, gpu.fixed_by_cholesky, gpu.fixed_by_default))
            yield from gpu.race("beijing, fixed", cases.split(_standard(beijing), rows, 0, 100), *fixed)
        parts = _last_task_as_target(*smooth_case(150_000, 2, 3))
        yield from gpu.race("smooth, transfer", parts, (ours.transfer, "cuda"), (ours.transfer, "cpu"))


def _last_task_as_target(train: Any, test: Any) -> tuple[Rows, Rows]:
    """All rows of the other tasks and 20 of the last, and the last task's test rows."""
    target = train[2].max()
    kept = np.r_[np.flatnonzero(train[2] < target), np.flatnonzero(train[2] == target)[:20]]
    return Rows(*(column[kept] for column in train)), Rows(*(column[test[2] == target] for column in test))


def _in_process(parts: tuple[Rows, Rows], estimator: str) -> dict[str, Any]:
    ours.transfer(*(Rows(part.X[-60:, :2], part.y[-60:], part.task[-60:]) for part in parts), estimator)  # imports
    start = time.perf_counter()
    try:
        prediction = ours.transfer(*parts, estimator)
    except ValueError as refusal:
        return {"refused": str(refusal)[:50]}
    return {"rmse": _rmse(prediction, parts[1].y), "seconds": time.perf_counter() - start}


def _rmse(prediction: Any, y: np.ndarray) -> float:
    return float(np.sqrt(np.mean((np.asarray(prediction) - y) ** 2)))


def _standard(rows: Any) -> Any:
    return rows._replace(X=(rows.X - rows.X.mean(0)) / rows.X.std(0), y=rows.y - rows.y.mean())
