"""Run suites of the product beside its peers, and print time, peak memory and error."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from experiments.benchmarks import cases, datasets, gpu, ours, peers, reading, startup, thresholds
from experiments.benchmarks.best_peer import Splits, best_peer, multi_task_splits
from experiments.benchmarks.hard_data import KINDS, hard_case, smooth_case
from experiments.benchmarks.options import add_data
from experiments.benchmarks.rows import Rows, stacked
from experiments.benchmarks.scores import coverage, geometric_mean, rmse
from experiments.benchmarks.worker import measure
from torchmtl.data.datasets.fetching import Folder
from torchmtl.data.names import suggestion

Records = Iterator[dict[str, Any]]

_OURS = "torchmtl.multitask.regressor"
EPISODE_SIZES = (24_000, 120_000)
_IMPORTS = {"krr": "torchmtl.multitask.krr", "botorch_multitask": "botorch"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    every = f"by default, all of: {', '.join(Suites.NAMES)}"
    parser.add_argument("suites", nargs="*", type=_suite, metavar="SUITE", help=every)
    add_data(parser)


def run(options: argparse.Namespace) -> int:
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they slow the peers, which run in child processes
        os.environ.pop(name, None)
    suites = Suites(options.data)
    for name in options.suites or Suites.NAMES:
        table = pd.DataFrame(getattr(suites, name)())
        print(f"\n{name}\n{table.to_string(index=False, na_rep='', float_format='{:.4g}'.format)}", flush=True)
    return 0


def _suite(word: str) -> str:
    if word in Suites.NAMES:
        return word
    advice = "Give a folder of data sets as --data DIR." if Path(word).is_dir() else suggestion(word, Suites.NAMES)
    raise argparse.ArgumentTypeError(f"there is no suite {word!r}. {advice}")


class Suites:
    """Each suite yields one record per input and method. `folder` holds the data sets; None downloads them."""

    NAMES = (
        "multitask",
        "hard",
        "school",
        "movies",
        "transfer",
        "large",
        "months",
        "episodes",
        "dated",
        "growth",
        "sizes",
        "thresholds",
        "exact",
        "ranks",
        "interfaces",
        "startup",
        "reading",
        "gpu",
    )

    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def _race(self, case: str, parts: Any, *methods: str, **options: Any) -> Records:
        """Each method in its own process, one after another. `times` is its time over the first method's."""
        if "botorch_multitask" in methods:
            version("botorch")  # if it is missing, say so here and not in a child's traceback
        first, y = None, parts[1][1]
        for name in methods:
            module = (ours if hasattr(ours, name) else peers).__name__
            imports = _IMPORTS.get(name, _OURS if hasattr(ours, name) else "")
            result = measure(f"{module}:{name}", imports, *parts, **options)
            prediction, *interval = result.prediction.reshape(-1, len(y))
            first, error = first or result._replace(prediction=prediction), rmse(y, prediction)
            yield {
                "case": case,
                "method": options.get("estimator", name),
                "rmse": error,
                **({"coverage": coverage(y, *interval)} if interval else {}),
                "explained": 1 - error**2 / y.var(),
                "seconds": result.seconds,
                "times": result.seconds / first.seconds,
                "cold": result.cold,
                "GB": result.gigabytes,
                "difference": np.abs(prediction - first.prediction).max(),
            }

    def multitask(self) -> Records:
        """Times on seed 0; and the error on seeds 0 to 2 beside the best peer's."""
        ratios = []
        for name in cases.MULTI_TASK:
            splits = multi_task_splits(name, self.folder)
            yield from self._race(
                name, splits[0], "regressor", "pooled_ridge", *["botorch_multitask"] * (name == "five_cities")
            )
            error = _our_error(splits)
            ratios.append(error / best_peer(splits)[1])
            yield {"case": name, "method": "regressor, 3 seeds", "rmse": error, "ratio": ratios[-1]}
        yield {"case": "geometric mean", "method": "regressor, 3 seeds", "ratio": geometric_mean(ratios)}

    def hard(self) -> Records:
        """The mean error on seeds 1 to 3, beside the best of five peers."""
        seeds = (1, 2, 3)
        draws = {kind: [tuple(Rows(*part) for part in hard_case(kind, seed)) for seed in seeds] for kind in KINDS}
        for content in ("moisture", "protein"):
            draws[f"corn_{content}"] = [cases.corn_case(content, self.folder, seed) for seed in seeds]
        for name, splits in draws.items():
            candidates = [peers.pooled_ridge, peers.boosted_trees, peers.pooled_linear]
            candidates += [] if name == "one_row_tasks" else [peers.per_task_ridge, peers.per_task_linear]
            error, (best, its_error) = _our_error(splits), best_peer(splits, candidates)
            yield {"case": name, "rmse": error, "best peer": best.__name__, "ratio": error / its_error}

    def school(self) -> Records:
        parts = cases.split(datasets.school(self.folder), 0.75, 0)
        yield from self._race("school, 75%", parts, "regressor", "boosted_trees", "one_kernel_ridge")

    def movies(self) -> Records:
        parts = cases.split(datasets.movies(self.folder), 500, 0)
        yield from self._race("movies", parts, "regressor", "per_task_linear", "pooled_linear")

    def transfer(self) -> Records:
        """The dense cases with 10 labels, on seed 0."""
        for name in cases.TRANSFER:
            parts = zip(cases.transfer_case(name, self.folder, 10, 0), (0, 1, 1), strict=True)
            source, target, test = (rows._replace(task=np.full_like(rows.task, task)) for rows, task in parts)
            if isinstance(source.X, np.ndarray):
                yield from self._race(name, (stacked(source, target), test), "transfer", "botorch_multitask")

    def large(self) -> Records:
        parts = cases.split(datasets.beijing(self.folder), 0.75, 0, 2000)
        yield from self._race("beijing, random hours", parts, "regressor", "boosted_trees", "nystroem")
        for rows, tasks in ((15_000, 5000), (40_000, 2000), (1_000_000, 100_000)):
            yield from self._race(f"{rows:,} rows in {tasks:,} tasks", smooth_case(rows, tasks, 5), "with_intervals")

    def months(self) -> Records:
        """The product's time includes its intervals."""
        for seed in range(8):
            parts = cases.months_case(self.folder, seed)
            yield from self._race(f"beijing, whole months, seed {seed}", parts, "with_intervals", "boosted_trees")

    def episodes(self) -> Records:
        """One fit for each size, which is not told the episodes."""
        for rows in EPISODE_SIZES:
            train, known, new = cases.episodes_case(rows)
            answers = np.split(ours.with_intervals(train, stacked(known, new)), [len(known.y)], axis=1)
            for name, test, answer in zip(("known episodes", "new episodes"), (known, new), answers, strict=True):
                yield {"rows": rows, "case": name, **_error_and_coverage(test.y, *answer)}

    def dated(self) -> Records:
        """Beijing's twelfth month from its first eleven, in µg/m³."""
        for name, timestamp in (("without the timestamp", False), ("with the timestamp", True)):
            train, test = cases.dated_case(self.folder, timestamp=timestamp)
            yield {"rows": len(train.y), "case": name, **_error_and_coverage(test.y, *ours.with_intervals(train, test))}

    def growth(self) -> Records:
        """Error against rows, on both sides of each change of method: the mean of three draws."""
        everything = {"beijing": cases.split(datasets.beijing(self.folder), 0.75, 0, 500)}
        everything["smooth"] = [Rows(*part) for part in smooth_case(300_000, 10, 20)]
        for name, (train, test) in everything.items():
            orders = [np.random.default_rng(seed).permutation(len(train.y)) for seed in range(3)]
            for rows in (1000, 2000, 3000, 4000, 7000, 12_000, 25_000, 60_000):
                errors = [rmse(test.y, ours.regressor(train.take(order[:rows]), test)) for order in orders]
                yield {"case": name, "rows": rows, "rmse": np.mean(errors), "draws": np.round(errors, 4)}

    def sizes(self) -> Records:
        """Time and memory against rows, with intervals for 1,000 more."""
        for rows in (500, 1000, 2000, 5000, 10_000, 30_000, 100_000, 300_000, 1_000_000):
            train, test = smooth_case(rows, 100, 5)
            yield from self._race(f"{rows:,} rows", (train, Rows(*test).take(np.arange(1000))), "with_intervals")

    def thresholds(self) -> Records:
        return thresholds.records(self.folder)

    def exact(self) -> Records:
        """Fixed settings, on standardised features."""
        for load, rows, tests in ((datasets.beijing, 1000, 100), (datasets.school, 0.75, 10)):
            parts = cases.split(_standard(load(self.folder)), rows, 0, tests)
            yield from self._race(f"{load.__name__}, {len(parts[0].y):,} rows", parts, "krr", "exact_kernel_ridge")
        sarcos = _standard(datasets.sarcos(self.folder))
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

    def startup(self) -> Records:
        return startup.records()

    def reading(self) -> Records:
        return reading.records()

    def gpu(self) -> Records:
        """Beside GPyTorch on the same card, and beside ourselves on that machine's CPU."""
        if not torch.cuda.is_available():
            yield {"case": "skipped: PyTorch sees no CUDA device"}
            return
        beijing, cities = datasets.beijing(self.folder), cases.multi_task_case("five_cities", self.folder, 0)
        tuned = (ours.regressor, "cuda"), (ours.regressor, "cpu")
        yield from gpu.race("five_cities", cities, *tuned, (gpu.exact_gp, "cuda"))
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
    return {"rmse": rmse(parts[1].y, prediction), "seconds": time.perf_counter() - start}


def _error_and_coverage(y: np.ndarray, prediction: np.ndarray, *interval: np.ndarray) -> dict[str, float]:
    return {"rmse": rmse(y, prediction), "coverage": coverage(y, *interval)}


def _our_error(splits: Splits) -> float:
    return float(np.mean([rmse(test.y, ours.regressor(train, test)) for train, test in splits]))


def _standard(rows: Rows) -> Rows:
    return rows._replace(X=(rows.X - rows.X.mean(0)) / rows.X.std(0), y=rows.y - rows.y.mean())
