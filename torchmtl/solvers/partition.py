"""A balanced tree of cuts through input space, whose leaves are cells of nearly equal size."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Covariance, Points
from torchmtl.kernels.inputs import Inputs, SparseRows

BAND = 0.25  # the half-width of the blend across a cut, in standard deviations of the rows that it divides
_DIRECTION_ROWS = 1000
_SKETCH = 32


class Shares(NamedTuple):
    """Each query's weight in each cell that it touches. A query's weights sum to 1."""

    cell: Tensor
    query: Tensor
    weight: Tensor


@dataclass(frozen=True)
class Partition:
    """Each node is cut across its rows' leading principal direction. Ties go by position, so any rows divide.

    Attributes:
        order: The rows, cell after cell.
        sizes: The number of rows in each cell.
        direction, cut, band: For each node, the normal of its cut, its place, and the half-width of its blend.
        children: For each node, the two nodes below it; cell c is written -1 - c.
    """

    order: Tensor
    sizes: list[int]
    direction: Tensor
    cut: Tensor
    band: Tensor
    children: Tensor

    @classmethod
    def of(cls, z: Tensor, most: int) -> Partition:
        """Divide the rows of `z` into the fewest cells of at most `most` rows."""
        device, z = z.device, z.detach().cpu()  # thousands of small dependent steps: work for the host
        cells: list[Tensor] = []
        nodes: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []

        def divide(rows: Tensor, points: Tensor, count: int) -> int:
            if count == 1:
                cells.append(rows.sort().values)
                return -len(cells)
            direction = _leading_direction(points[:: len(points) // _DIRECTION_ROWS + 1])
            position = points @ direction
            order, middle = position.numpy().argsort(kind="stable"), len(rows) * (count // 2) // count
            left, right = (torch.from_numpy(part) for part in (order[:middle], order[middle:]))
            below = divide(rows[left], points[left], count // 2), divide(rows[right], points[right], count - count // 2)
            cut = (position[left[-1]] + position[right[0]]) / 2
            nodes.append((direction, cut, (BAND * position.std()).clamp_min(1e-12), rows.new_tensor(below)))
            return len(nodes) - 1

        if divide(torch.arange(len(z), device="cpu"), z, -(-len(z) // most)) < 0:  # one cell: a cut with nothing beyond
            nodes.append((z.new_zeros(z.shape[1]), z.new_ones(()), z.new_ones(()), cells[0].new_tensor([-1, -1])))
        columns = (torch.stack(column).to(device) for column in zip(*nodes, strict=True))
        return cls(torch.cat(cells).to(device), [len(cell) for cell in cells], *columns)

    def cells(self) -> tuple[Tensor, ...]:
        return self.order.split(self.sizes)

    def shares(self, z: Tensor) -> Shares:
        """Weights that vary smoothly with the queries `z`, and are differentiable in them."""
        query = torch.arange(len(z), device=z.device)
        node, weight, done = torch.full_like(query, len(self.cut) - 1), z.new_ones(len(z)), []
        while len(query):
            margin = ((z[query] * self.direction[node]).sum(1) - self.cut[node]) / self.band[node]
            step = (margin.clamp(-1, 1) + 1) / 2
            right = step.square() * (3 - 2 * step)
            node, query = self.children[node].T.flatten(), query.repeat(2)
            weight = torch.cat([weight * (1 - right), weight * right])
            leaf, inner = (weight > 0) & (node < 0), (weight > 0) & (node >= 0)
            done.append(Shares(-1 - node[leaf], query[leaf], weight[leaf]))
            node, query, weight = node[inner], query[inner], weight[inner]
        return Shares(*(torch.cat(column) for column in zip(*done, strict=True)))


def _leading_direction(points: Tensor) -> Tensor:
    centred = points - points.mean(0)
    direction = torch.linspace(1, 2, points.shape[1], dtype=points.dtype, device=points.device)
    if points.shape[1] > len(points):
        for _ in range(8):
            direction = torch.nn.functional.normalize(centred @ direction @ centred, dim=0)
        return direction
    vector = torch.linalg.eigh(centred.T @ centred)[1][:, -1]
    return vector if vector @ direction >= 0 else -vector


def coordinates(x: Inputs, scales: Tensor | None = None) -> Tensor:
    """Dense coordinates in which to cut: the leading columns times `scales`, and a fixed sketch of a sparse block."""
    dense = x.dense if isinstance(x, SparseRows) else x
    if scales is not None:
        count = len(scales) - isinstance(x, SparseRows)
        dense = dense[:, :count] * scales[:count]
    if isinstance(x, SparseRows):
        generator = torch.Generator().manual_seed(0)
        signs = torch.randint(2, (x.sparse.shape[1], _SKETCH), generator=generator, device="cpu") * 2.0 - 1
        sketch = torch.from_numpy(x.sparse @ signs.numpy()).to(dense) / _SKETCH**0.5
        dense = torch.cat([dense, sketch if scales is None else sketch * scales[-1]], 1)
    return dense if dense.shape[1] else dense.new_zeros(len(dense), 1)


def scaled(covariance: Covariance, points: Points) -> Tensor:
    """Coordinates in the length-scales of the covariance's first term, if it states any.

    They are rounded, since one row that changes sides at a cut moves every cut below it.
    """
    scales = getattr(covariance.terms[0].kernel, "scales", None)
    return coordinates(points.x, None if scales is None else scales.log().round(decimals=1).exp())


def neighbourhoods(z: Tensor, rows: int, count: int) -> list[Tensor]:
    """Stand-ins for cells before there are any: the nearest rows to a few drawn ones, with none used twice."""
    norms, found = z.square().sum(1), []
    centres = torch.randperm(len(z), generator=torch.Generator().manual_seed(1), device="cpu")[:count].tolist()
    for centre in centres[: max(1, len(z) // rows)]:
        nearest = torch.addmv(norms, z, z[centre], alpha=-2).topk(min(rows, len(z)), largest=False).indices
        norms[nearest] = torch.inf
        found.append(nearest.sort().values)
    return found
