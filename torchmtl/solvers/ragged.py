"""Runs of rows that differ in length, such as the tasks of sorted rows."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Padding(NamedTuple):
    """Consecutive runs as the rows of one matrix. A short run repeats its last entry.

    Attributes:
        entry: The entry at each place.
        real: Whether it is no such repeat.
        position: The inverse of `entry`: where each entry is in the flattened matrix.
    """

    entry: Tensor
    real: Tensor
    position: Tensor

    @classmethod
    def of(cls, sizes: Tensor) -> Padding:
        counts, place = sizes[:, None], torch.arange(int(sizes.max()), device=sizes.device)
        real = place < counts
        return cls(counts.cumsum(0) - counts + place.minimum(counts - 1), real, real.flatten().nonzero()[:, 0])


def places(task: Tensor) -> Tensor:
    """Each row's position within its task, for rows that are sorted by task."""
    return torch.arange(len(task), device=task.device) - torch.searchsorted(task, task)


def spaced(task: Tensor, most: Tensor | int) -> Tensor:
    """The positions of at most that many rows of each task, evenly spaced. `most` may have an entry for each task."""
    most = most[task] if isinstance(most, Tensor) else most
    return (places(task) * most % task.bincount()[task] < most).nonzero()[:, 0]


def shuffled(count: int, like: Tensor, seed: int = 0) -> Tensor:
    """A permutation that is the same on every device, on that of `like`."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed), device="cpu").to(like.device)
