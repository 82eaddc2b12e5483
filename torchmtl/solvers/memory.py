"""What a solve costs, the memory at hand, and the refusal of what would not fit in it."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

KERNEL_VALUE = 200  # operations that take as long as one value of a kernel
REMEDY = "Use MultiTaskRegressor, whose memory is linear in the rows, or fit fewer rows."
KEPT_BYTES = 2**28  # of freed memory, for the process to use again
_ALWAYS_FITS = 2**26  # bytes; below this, asking the system costs more than it protects
_USABLE = 0.9  # the rest is for temporaries
_CGROUPS = {  # by controller, for versions 2 and 1: the folder, then the names of the limit, the use and the cache
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


class Cost(NamedTuple):
    """A rough forecast for one solver on one problem."""

    operations: float  # its time, as floating-point operations of a matrix product
    numbers: float  # held at once

    @classmethod
    def dense(cls, rows: int) -> Cost:
        """Of building and factorising one Gram matrix."""
        return cls(rows**3 / 3 + KERNEL_VALUE * rows**2 / 2, rows**2)


class TooLargeError(ValueError, MemoryError):
    """A request needs more memory than there is. Nothing was allocated for it."""


def available(device: torch.device) -> int:
    """The bytes that can still be allocated on `device`, within the limits of the process and any container."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min([psutil.virtual_memory().available, *cgroup_room(Path("/")), *_ulimit_room()])


def _ulimit_room() -> Iterator[int]:
    """The bytes left under `ulimit -v` and `ulimit -d`, on systems that enforce them."""
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        used = process.memory_info()
        for resource, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                yield max(0, limit - taken)


def cgroup_room(root: Path) -> Iterator[int]:
    """The bytes left under each limit of this process's control group and its ancestors, if it has any."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit, usage, cache = _CGROUPS[controller]
        group = Path(path.lstrip("/"))
        for folder in (root / mount / part for part in (group, *group.parents)):
            try:
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                counts = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # not visible from here, or "max"
                continue
            yield max(0, room + int(counts.get(cache, 0)))


def fits(numbers: float, like: Tensor) -> bool:
    """Whether that many numbers fit, at the precision and on the device of `like`."""
    size = numbers * like.element_size()
    return size <= _ALWAYS_FITS or size <= _USABLE * available(like.device)


def require(numbers: float, like: Tensor, what: str, remedy: str) -> None:
    """Refuse unless `fits(numbers, like)`. The message reads "`what` needs 3.2 GB of memory, but ... `remedy`"."""
    if not fits(numbers, like):
        needed, free = numbers * like.element_size() / _USABLE / 1e9, available(like.device) / 1e9
        raise TooLargeError(
            f"{what} needs {needed:,.1f} GB of memory, but {free:,.1f} GB is free on {like.device}. {remedy}"
        )


@cache
def keep_freed_memory() -> None:
    """Spare loops of large temporaries their page faults, which can double their time.

    glibc gives freed memory back to the system at once. Unless the user has set its limits, it is told to keep some.
    """
    chosen = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ if "ARENA" not in name)
    if sys.platform == "linux" and not chosen and hasattr(library := ctypes.CDLL(None), "gnu_get_libc_version"):
        library.mallopt(-3, 2**25)  # M_MMAP_THRESHOLD, at its most
        library.mallopt(-1, KEPT_BYTES)  # M_TRIM_THRESHOLD
