"""Processes that share one solve."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from torchmtl.threads import Item, Result, spread


class Team:
    """One process alone. A subclass stands for several, which all make the same calls in the same order."""

    def map(self, work: Callable[[Item], Result], items: Sequence[Item], like: Tensor) -> Iterator[Result]:
        """`map(work, items)` in every process, each having done its share. The bits do not depend on their number."""
        return spread(work, items, like)

    def from_first(self, work: Callable[[], Result]) -> Result:
        """What `work` returns in the first process, so that every process makes the same choices."""
        return work()


ALONE = Team()
