"""A team of processes joined by Lightning Fabric."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from lightning.fabric import Fabric
from torch import Tensor

from torchmtl.estimator import to_device
from torchmtl.solvers.team import Team
from torchmtl.threads import Item, Result


class FabricTeam(Team):
    """The ranks of a launched Fabric. `device` is where this rank's model is."""

    def __init__(self, fabric: Fabric, device: torch.device) -> None:
        if not isinstance(fabric, Fabric):
            raise TypeError(f"fabric must be a lightning.Fabric, got {type(fabric).__name__}.")
        if fabric.world_size > 1 and not torch.distributed.is_initialized():
            raise ValueError("The Fabric has not been launched. Call fabric.launch() before fit.")
        self.fabric, self.device, self.rank, self.size = fabric, device, fabric.global_rank, fabric.world_size

    def map(self, work: Callable[[Item], Result], items: Sequence[Item], like: Tensor) -> Iterator[Result]:
        share = items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]
        mine = list(super().map(work, share, like))
        for rank in range(self.size):
            yield from self._from(rank, lambda: mine)

    def from_first(self, work: Callable[[], Result]) -> Result:
        return self._from(0, work)

    def _from(self, rank: int, work: Callable[[], Result]) -> Result:
        sent = to_device(work(), "cpu") if rank == self.rank else None
        return to_device(self.fabric.broadcast(sent, src=rank), self.device)

    def require_same(self, *tensors: Tensor) -> None:
        """Refuse, on every rank, unless all hold the same rows in the same order."""
        mine = torch.stack([_fingerprint(tensor) for tensor in tensors])
        every = list(self.map(lambda _: mine, range(self.size), mine))
        if not all(torch.allclose(theirs, every[0], rtol=1e-10, atol=0) for theirs in every):
            raise ValueError("The ranks were given different rows. Pass all rows, in the same order, on every rank.")


def join(fabric: Fabric, device: torch.device, rows: list[Tensor]) -> Team:
    """The team of `fabric`, once its ranks are seen to hold the same `rows`."""
    team = FabricTeam(fabric, device)
    team.require_same(*rows)
    return team


def _fingerprint(values: Tensor) -> Tensor:
    position = torch.linspace(1, 2, len(values), dtype=torch.float64, device=values.device)
    return (position @ values.double().nan_to_num().abs()).sum()
