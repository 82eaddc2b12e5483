"""The device that `--device` names, and the other processes under `torchrun`."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from lightning.fabric import Fabric


def usable_device(name: str) -> torch.device:
    """The device, if this machine has it. Under `torchrun`, plain "cuda" is the process's own card."""
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise ValueError(f"--device must be cpu, cuda or cuda:N, not {name!r}.")
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
    if device.type == "cuda" and device.index >= (cards := torch.cuda.device_count()):
        raise ValueError(f"--device {name} is not available: PyTorch sees {cards} CUDA devices. Use --device cpu.")
    return device


def join_ranks(device: torch.device) -> Fabric | None:
    """A launched Fabric of the processes that `torchrun` started, or None if this one is alone."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if ranks == 1:
        return None
    from lightning.fabric import Fabric

    from torchmtl.training.guest import contained

    here = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    with contained():
        fabric = Fabric(accelerator=device.type, strategy="ddp", devices=here, num_nodes=ranks // here)
        fabric.launch()
    return fabric
