"""The best of several of the suites' peers on some splits, from cached errors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from experiments.benchmarks import cases, peers
from experiments.benchmarks.cache import ScoreCache, Scores
from experiments.benchmarks.rows import Rows
from experiments.benchmarks.scores import rmse
from torchmtl.data.datasets.fetching import Folder

Peer = Callable[[Rows, Rows], Any]
Splits = Sequence[tuple[Rows, Rows]]

MULTI_TASK_PEERS = (peers.per_task_ridge, peers.pooled_ridge, peers.boosted_trees)


def multi_task_splits(name: str, folder: Folder) -> Splits:
    """Those on which a multi-task case's best peer is chosen."""
    return [cases.multi_task_case(name, folder, seed) for seed in range(3)]


def best_peer(splits: Splits, candidates: Sequence[Peer] = MULTI_TASK_PEERS) -> tuple[Peer, float]:
    """The peer with the lowest mean RMSE, and that mean."""
    return min(((peer, _mean_error(peer, splits)) for peer in candidates), key=lambda entry: entry[1])


def _mean_error(peer: Peer, splits: Splits) -> float:
    cache = ScoreCache(peer.__name__, [peer], ["scikit-learn"])
    return float(np.mean([cache.get(split, partial(_score, peer, *split))["rmse"] for split in splits]))


def _score(peer: Peer, train: Rows, test: Rows) -> Scores:
    return {"rmse": rmse(test.y, peer(train, test))}
