"""The blocks of rows on which hyperparameters are tuned, so that tuning costs the same however many rows there are."""

from __future__ import annotations

import torch
from torch import Tensor

from torchmtl.gp.blocks import Block
from torchmtl.solvers.partition import Partition, coordinates

WHOLE = 1500  # up to this many distinct rows, the likelihood is that of all of them together
BLOCK_ROWS = 1000
TASK_ROWS = 25  # a block holds few enough tasks to have about this many rows of each


def tuning_blocks(rows: Block, *, scattered: bool) -> list[Block]:
    """All rows if they are few. Otherwise a few blocks, each of a group of tasks.

    A block is a cell of input space, where rows are as dense as in the whole and so show its short length-scales.
    With `scattered`, it is a sample of all input space, for the global part of the large-data model.
    """
    if len(rows) <= WHOLE:
        return [rows]
    count = 4 if len(rows) <= 50_000 else 2  # with many rows, the data matter more than the settings
    groups = _task_groups(rows.points.task, BLOCK_ROWS)
    if scattered:
        size = BLOCK_ROWS * max(1, count // len(groups))
        drawn = [group[_shuffled(len(group), group)[:size]] for group in groups[:count]]
        return [rows[part.sort().values] for group in drawn for part in group.chunk(-(-len(group) // BLOCK_ROWS))]
    cells = _cells(rows, groups, BLOCK_ROWS)
    budget = count * BLOCK_ROWS * len(cells) // len(rows)
    return [rows[cells[index]] for index in _shuffled(len(cells), rows.points.task)[: max(count, budget)].tolist()]


def _cells(rows: Block, groups: list[Tensor], most: int) -> list[Tensor]:
    """The positions of each group's rows, cut into cells of input space with at most `most` rows."""
    return [group[cell] for group in groups for cell in Partition.of(coordinates(rows.points.x[group]), most).cells()]


def coarse_blocks(blocks: list[Block], most: int) -> list[Block]:
    """Smaller blocks of the same rows: a cheap likelihood whose optimum is near that of `blocks`."""
    return [b[cell] for b in blocks for cell in _cells(b, _task_groups(b.points.task, most), most)]


def _task_groups(task: Tensor, size: int) -> list[Tensor]:
    """The rows of groups of whole tasks, each with at least `size` rows or so, and not many more tasks than fit."""
    _, position, counts = task.unique_consecutive(return_inverse=True, return_counts=True)
    order = _shuffled(len(counts), task)
    load = counts[order].clamp(max=TASK_ROWS).cumsum(0)
    groups = -(-int(load[-1]) // size)
    group = torch.empty_like(order).scatter_(0, order, (load - 1) * groups // load[-1])[position]
    return list(group.argsort(stable=True).split(group.bincount().tolist()))


def _shuffled(count: int, like: Tensor) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu").to(like.device)
