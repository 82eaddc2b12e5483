"""Fixed splits of the suites' data sets, so that every figure is measured on the same work."""

from __future__ import annotations

import numpy as np

from experiments.benchmarks import datasets
from experiments.benchmarks.hard_data import episodes
from experiments.benchmarks.rows import Rows
from torchmtl.data.datasets.fetching import Folder

# The data, and the training rows of each task.
MULTI_TASK = {
    "beijing": (datasets.beijing, 100),
    "five_cities": (datasets.five_cities, 200),
    "parkinsons": (datasets.parkinsons, 25),
    "sarcos": (datasets.sarcos, 150),
    "school": (datasets.school, 10),
}
# The data, the source task and the target task.
TRANSFER = {
    "urban_to_rural_station": (datasets.beijing, 3, 2),
    "beijing_to_shenyang": (datasets.five_cities, 0, 4),
    "beijing_to_guangzhou": (datasets.five_cities, 0, 2),
    "torque_1_to_4": (datasets.sarcos, 0, 3),
    "torque_2_to_6": (datasets.sarcos, 1, 5),
    "critic_to_critic": (datasets.movies, 3, 1),
}
TRANSFER_ROWS = 500  # at most, of the source and for the test
EPISODE_ROWS, NEW_EPISODES = 12, 2000


def split(rows: Rows, per_task: float, seed: int, test_per_task: int = 300) -> tuple[Rows, Rows]:
    """Train on `per_task` rows of each task (a share if below 1, and never over 75%), and test on others."""
    rng = np.random.default_rng(seed)
    train, test = [], []
    for task in np.unique(rows.task):
        index = rng.permutation(np.flatnonzero(rows.task == task))
        count = int(min(per_task * len(index) if per_task < 1 else per_task, 0.75 * len(index)))
        train.append(index[:count])
        test.append(index[count : count + test_per_task])
    return rows.take(np.concatenate(train)), rows.take(np.concatenate(test))


def multi_task_case(name: str, folder: Folder, seed: int) -> tuple[Rows, Rows]:
    load, per_task = MULTI_TASK[name]
    return split(load(folder), per_task, seed)


def transfer_case(name: str, folder: Folder, labels: int, seed: int) -> tuple[Rows, Rows, Rows]:
    """The source's rows, which do not depend on `labels`; that many of the target's; and its test rows."""
    load, *pair = TRANSFER[name]
    rows, rng = load(folder), np.random.default_rng(seed)
    source, target = (rng.permutation(np.flatnonzero(rows.task == task)) for task in pair)
    return rows.take(source[:TRANSFER_ROWS]), rows.take(target[:labels]), rows.take(target[labels:][:TRANSFER_ROWS])


def corn_case(content: str, folder: Folder, seed: int) -> tuple[Rows, Rows]:
    """Train on 50 of the 80 samples, the same ones for each instrument."""
    rows = datasets.corn(folder, content)
    train = np.tile(np.random.default_rng(seed).permutation(80) < 50, 3)
    return rows.take(train), rows.take(~train)


def months_case(folder: Folder, seed: int) -> tuple[Rows, Rows]:
    """A quarter of Beijing's 48 months, drawn at random, are held out."""
    rows, rng = datasets.beijing(folder), np.random.default_rng(seed)
    changes = np.r_[0, np.diff(rows.X[:, -2]) % 12].cumsum()  # each station's rows run in time order
    month = (changes - changes[np.searchsorted(rows.task, rows.task)]).astype(int)
    out = np.isin(month, rng.choice(48, 12, replace=False))
    return rows.take(np.flatnonzero(~out)), rows.take(rng.choice(np.flatnonzero(out), 24_000, replace=False))


def dated_case(folder: Folder, *, timestamp: bool) -> tuple[Rows, Rows]:
    """Beijing's first eleven months, and its twelfth."""
    rows = datasets.beijing_dated(folder)
    when = rows.X["timestamp"]
    month = (12 * when.dt.year + when.dt.month).to_numpy()
    rows = rows if timestamp else rows._replace(X=rows.X.drop(columns="timestamp"))
    return rows.take(month < month.min() + 11), rows.take(month == month.min() + 11)


def episodes_case(count: int, seed: int = 0) -> tuple[Rows, Rows, Rows]:
    """`count` training rows in episodes; one more row of each episode, from any step; and new episodes."""
    rng, known, steps = np.random.default_rng(seed), count // EPISODE_ROWS, EPISODE_ROWS + 1
    rows = Rows(*episodes(known, steps, rng))
    out = (np.arange(steps) == rng.integers(steps, size=(known, 1))).ravel()
    return rows.take(~out), rows.take(out), Rows(*episodes(NEW_EPISODES, EPISODE_ROWS, rng))
