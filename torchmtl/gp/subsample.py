"""The blocks of rows on which hyperparameters are tuned, so that tuning costs the same however many rows there are."""

from __future__ import annotations

import torch
from torch import Tensor

from torchmtl.gp.blocks import Block
from torchmtl.solvers.partition import Partition, coordinates
from torchmtl.solvers.ragged import shuffled

BLOCK_ROWS = 750  # up to this many distinct rows, the likelihood is that of all of them together
MOST_BLOCKS = 3
LOCAL_ROWS = 6000  # with more, fine structure is the second model's to find
SCATTERED = (400, 8)  # the rows in a block, and how many blocks
_FOR_LEVELS = 3  # times as many
TASK_ROWS = 25  # a block holds few enough tasks to have about this many rows of each


def tuning_blocks(rows: Block, *, scattered: bool, many_levels: bool = False) -> list[Block]:
    """All rows if they are few. Otherwise a few blocks of one size, each of a group of tasks.

    A block is a cell of input space, where rows are as dense as in the whole and so show its short length-scales.
    With `scattered`, it is a sample of all input space, for the trend of the large-data model. Among
    `many_levels` of a category few of a block's rows share one, and only those show its variance, so it takes more.
    """
    if len(rows) <= BLOCK_ROWS:
        return [rows]
    task = rows.points.task
    if scattered:
        size, count = SCATTERED[0], SCATTERED[1] * (_FOR_LEVELS if many_levels else 1)
        groups = _task_groups(task, size)
        each = size * -(-count // len(groups))
        drawn = torch.cat([group[shuffled(len(group), group)[:each]] for group in groups[:count]])
        return [rows[piece] for piece in _evened([drawn[: size * count]], size)]
    cells = _evened(_cells(rows, _task_groups(task, BLOCK_ROWS), BLOCK_ROWS), BLOCK_ROWS)
    return [rows[cells[index]] for index in shuffled(len(cells), task)[:MOST_BLOCKS].tolist()]


def _cells(rows: Block, groups: list[Tensor], most: int) -> list[Tensor]:
    """The positions of each group's rows, cut into cells of input space with at most `most` rows."""
    return [group[cell] for group in groups for cell in Partition.of(coordinates(rows.points.x[group]), most).cells()]


def coarse_blocks(blocks: list[Block], most: int) -> list[Block]:
    """Smaller blocks of the same rows: a cheap likelihood whose optimum is near that of `blocks`."""
    return [b[cell] for b in blocks for cell in _evened(_cells(b, _task_groups(b.points.task, most), most), most)]


def _evened(cells: list[Tensor], most: int) -> list[Tensor]:
    """The same positions in the fewest pieces of one size, which follow the cells as far as they can."""
    positions = torch.cat(cells)
    return [piece.sort().values for piece in positions.tensor_split(-(-len(positions) // most))]


def _task_groups(task: Tensor, size: int) -> list[Tensor]:
    """The rows of groups of whole tasks, each with at least `size` rows or so, and not many more tasks than fit."""
    _, position, counts = task.unique_consecutive(return_inverse=True, return_counts=True)
    order = shuffled(len(counts), task)
    load = counts[order].clamp(max=TASK_ROWS).cumsum(0)
    groups = -(-int(load[-1]) // size)
    group = torch.empty_like(order).scatter_(0, order, (load - 1) * groups // load[-1])[position]
    return list(group.argsort(stable=True).split(group.bincount().tolist()))
