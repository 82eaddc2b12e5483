"""LightningDataModules in which each test batch is one seeded repeat of an experiment."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from torchmtl.data.datasets.rows import TaskRows
from torchmtl.data.names import listing, suggestion


class RepeatsDataModule(LightningDataModule):
    """Batch r is `draw(r, generator)`, with a generator that depends only on `seed` and r. By default it is just that.

    Args:
        repeats: How many batches there are.
        seed: Of all random choices.
    """

    def __init__(self, *, repeats: int, seed: int = 0) -> None:
        super().__init__()
        if repeats < 1 or seed < 0:
            raise ValueError(f"repeats must be at least 1 and seed at least 0, got {repeats} and {seed}.")
        self.repeats, self.seed = repeats, seed

    def draw(self, repeat: int, generator: np.random.Generator) -> Any:
        return generator

    def test_dataloader(self) -> DataLoader:
        def batch(repeat: Any) -> Any:
            return self.draw(repeat, np.random.default_rng([self.seed, repeat]))

        repeats: Any = range(self.repeats)
        return DataLoader(repeats, batch_size=None, collate_fn=batch, generator=torch.Generator())


class HoldOutDataModule(RepeatsDataModule):
    """Each batch is (training rows, test rows): a random split of every task.

    Args:
        load: Returns the rows, as `load_school` does. It is called in `setup`.
        train_share: Of each task's rows.
    """

    def __init__(
        self, load: Callable[[], TaskRows], *, train_share: float = 0.75, repeats: int = 10, seed: int = 0
    ) -> None:
        super().__init__(repeats=repeats, seed=seed)
        if not 0 < train_share < 1:
            raise ValueError(f"train_share must lie strictly between 0 and 1, got {train_share}.")
        self.load, self.train_share = load, train_share

    def setup(self, stage: str) -> None:
        self.rows = self.load()

    def draw(self, repeat: int, generator: np.random.Generator) -> tuple[TaskRows, TaskRows]:
        train = np.zeros(len(self.rows.y), dtype=bool)
        for task in np.unique(self.rows.task):
            mine = generator.permutation(np.flatnonzero(self.rows.task == task))
            train[mine[: max(round(self.train_share * len(mine)), 1)]] = True
        return self.rows.take(train), self.rows.take(~train)


class WindowDataModule(RepeatsDataModule):
    """Each batch is a `TaskRows` of the same run of days at every task, task after task, each in its own random order.

    So a task's first n rows are a random sample of n days. Days on which some task lacks its label or a feature are
    skipped. The windows are spread evenly over the other days, and overlap only if there are too few.

    Args:
        load: Returns one row per task and day, as `load_five_cities` and `load_posts` do. It is called in `setup`.
        tasks: The tasks to use, in order.
        days: The length of a window.
    """

    def __init__(
        self, load: Callable[[], TaskRows], tasks: Sequence[str], *, days: int = 31, repeats: int = 20, seed: int = 0
    ) -> None:
        super().__init__(repeats=repeats, seed=seed)
        if not tasks or len(set(tasks)) < len(tasks):
            raise ValueError(f"Name at least one task, and each only once; got [{listing(tasks)}].")
        self.load, self.tasks, self.days = load, list(tasks), days

    def setup(self, stage: str) -> None:
        rows = self.rows = self.load()
        if rows.day is None:
            raise ValueError("These rows have no days to cut windows from. Use HoldOutDataModule.")
        for task in self.tasks:
            if task not in (known := np.unique(rows.task).tolist()):
                raise ValueError(f"The data has no task {task!r}. {suggestion(task, known)}")
        whole = np.isfinite(rows.y)
        if isinstance(rows.X, pd.DataFrame | np.ndarray):
            whole &= ~np.asarray(pd.isna(rows.X)).any(axis=1)
        position = pd.Series(np.flatnonzero(whole), index=[rows.day[whole], rows.task[whole]])
        self.positions = position.unstack().reindex(columns=self.tasks).dropna().to_numpy(int)
        if not 1 <= self.days <= len(self.positions):
            raise ValueError(
                f"{listing(self.tasks)} have {len(self.positions)} complete days in common, so a window cannot have "
                f"{self.days}. Change days, or name fewer tasks."
            )

    def draw(self, repeat: int, generator: np.random.Generator) -> TaskRows:
        start = repeat * (len(self.positions) - self.days) // max(self.repeats - 1, 1)
        return self.rows.take(generator.permuted(self.positions[start : start + self.days].T, axis=1).ravel())
