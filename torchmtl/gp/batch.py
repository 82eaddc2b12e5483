"""Blocks of rows side by side, so that one run of tensor operations serves them all."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchmtl.gp.blocks import Block
from torchmtl.kernels.inputs import dense_part
from torchmtl.solvers.ragged import Padding

_TILE_ROWS = 32  # a smaller tile costs more in calls than in arithmetic


class Tiles(NamedTuple):
    """The squares of the blocks' matrices in which a term can be other than 0. Padding is masked.

    Attributes:
        point: The point in each row of each tile.
        position: Its inverse: each point's place among all those rows.
        x, task, inner: The dense columns and the task at `point`, and the inner products of any sparse block.
        mask: 1 for the pairs of rows that the term couples.
        entries: Each entry's place in the blocks' matrices; None if the tiles are those matrices.
    """

    point: Tensor
    position: Tensor
    x: Tensor
    task: Tensor
    inner: Tensor | None
    mask: Tensor
    entries: Tensor | None

    def cut_from(self, matrices: Tensor) -> Tensor:
        if self.entries is None:
            return matrices
        return matrices.flatten().index_select(0, self.entries).view(self.mask.shape)

    def by_point(self, values: Tensor) -> Tensor:
        """From values of shape (tiles, rows, ...)."""
        return values.flatten(0, 1).index_select(0, self.position)


class Batch:
    """Blocks of about one size, at one precision.

    Attributes:
        joined: All their points, block after block.
        whole, own: Tiles for the terms that couple all tasks, and for those within a task.
        real: 1 where `whole.point` is not padding.
    """

    def __init__(self, blocks: list[Block], joined: Block, dtype: torch.dtype) -> None:
        self.joined, self.dtype, self.sizes = joined, dtype, [len(block) for block in blocks]
        x, task, size = dense_part(joined.points.x).to(dtype), joined.points.task, max(self.sizes)
        index, real, position = Padding.of(task.new_tensor(self.sizes))
        inner = None
        if blocks[0].sparse_inner is not None:
            inner = x.new_zeros(len(blocks), size, size)
            for matrix, block in zip(inner, blocks, strict=True):
                matrix[: len(block), : len(block)] = block.sparse_inner
        self.real = real.to(x)
        mask = self.real[:, :, None] * self.real[:, None]
        self.whole = Tiles(index, position, x[index], task[index], inner, mask, None)

        index, real, places = Padding.of(task.new_tensor(_packs(blocks)))
        same = (task[index][:, :, None] == task[index][:, None]) & real[:, :, None] & real[:, None]
        entries = (position[index][:, :, None] * size + position[index][:, None] % size).flatten()
        own = Tiles(index, places, x[index], task[index], None, same.to(x), entries)
        self.own = own if inner is None else own._replace(inner=own.cut_from(inner))

    def padded(self, values: Tensor) -> Tensor:
        """From a row of values for each point to shape (blocks, rows, columns), with zeros as padding."""
        return values[self.whole.point].mul_(self.real[..., None])


def _packs(blocks: list[Block]) -> list[int]:
    """The sizes of runs of whole tasks within a block, none much longer than the largest task."""
    counts = [block.points.task.unique_consecutive(return_counts=True)[1].tolist() for block in blocks]
    most, sizes = max(_TILE_ROWS, *map(max, counts)), []
    for first, *others in counts:
        sizes.append(first)
        for count in others:
            if sizes[-1] + count > most:
                sizes.append(0)
            sizes[-1] += count
    return sizes
