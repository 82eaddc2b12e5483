"""Processes that share one solve."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

Result = TypeVar("Result")


class Team:
    """One process alone. A subclass stands for several, which all make the same calls in the same order."""

    rank, size = 0, 1

    def sum(self, values: Tensor) -> Tensor:
        """The sum over the processes."""
        return values

    def from_first(self, work: Callable[[], Result]) -> Result:
        """What `work` returns in the first process, so that every process makes the same choices."""
        return work()

    def share(self, count: int) -> slice:
        """This process's part of `count` things."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)


ALONE = Team()
