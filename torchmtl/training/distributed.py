"""A team of processes joined by Lightning Fabric."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from lightning.fabric import Fabric
from torch import Tensor

from torchmtl.estimator import to_device
from torchmtl.solvers.team import ALONE, Result, Team


class FabricTeam(Team):
    """The ranks of a launched Fabric. `device` is where this rank's model is."""

    def __init__(self, fabric: Fabric, device: torch.device) -> None:
        if not isinstance(fabric, Fabric):
            raise TypeError(f"fabric must be a lightning.Fabric, got {type(fabric).__name__}.")
        if fabric.world_size > 1 and not torch.distributed.is_initialized():
            raise ValueError("The Fabric has not been launched. Call fabric.launch() before fit.")
        self.fabric, self.device, self.rank, self.size = fabric, device, fabric.global_rank, fabric.world_size

    def sum(self, values: Tensor) -> Tensor:
        total: Any = self.fabric.all_reduce(values.contiguous(), reduce_op="sum")
        return total.to(values.device)

    def from_first(self, work: Callable[[], Result]) -> Result:
        return to_device(self.fabric.broadcast(to_device(work(), "cpu") if self.rank == 0 else None), self.device)

    def require_same(self, *tensors: Tensor) -> None:
        """Refuse, on every rank, unless all hold the same rows in the same order."""
        mine = torch.stack([_fingerprint(tensor) for tensor in tensors])
        differs = ~torch.isclose(mine, self.from_first(lambda: mine), rtol=1e-10, atol=0)
        if self.sum(differs.double()).any():
            raise ValueError("The ranks were given different rows. Pass all rows, in the same order, on every rank.")


def join(fabric: Fabric | None, device: torch.device, rows: list[Tensor]) -> Team:
    """The team of `fabric`, once its ranks are seen to hold the same `rows`."""
    if fabric is None:
        return ALONE
    team = FabricTeam(fabric, device)
    team.require_same(*rows)
    return team


def _fingerprint(values: Tensor) -> Tensor:
    position = torch.linspace(1, 2, len(values), dtype=torch.float64, device=values.device)
    return (position @ values.double().nan_to_num().abs()).sum()
