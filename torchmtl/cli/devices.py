"""The device that `--device` names."""

from __future__ import annotations

import os
import re

import torch


def usable_device(name: str) -> torch.device:
    """The device, if this machine has it. Under `torchrun`, plain "cuda" is the process's own card."""
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise ValueError(f"--device must be cpu, cuda or cuda:N, not {name!r}.")
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
    if device.type == "cuda" and device.index >= (cards := torch.cuda.device_count()):
        raise ValueError(f"--device {name} is not available: PyTorch sees {cards} CUDA devices. Use --device cpu.")
    return device
