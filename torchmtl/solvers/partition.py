"""A balanced tree of cuts through input space, whose leaves are cells of nearly equal size."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchmtl.kernels.blend import BlendKernel
from torchmtl.kernels.covariance import Covariance, Points
from torchmtl.kernels.inputs import Inputs, SparseRows
from torchmtl.solvers.basis import MOST_COLUMNS
from torchmtl.solvers.ragged import shuffled

BAND = 0.25  # the half-width of the blend across a cut, in standard deviations of the rows that it divides
_DIRECTION_ROWS = 256
_SKETCH = 32


class Shares(NamedTuple):
    """Each query's weight in each cell that it touches. A query's weights sum to 1."""

    cell: Tensor
    query: Tensor
    weight: Tensor


class _Branch(NamedTuple):
    """`rows` rows from position `start`, to make `cells` cells from number `first`. Nodes follow those below them."""

    start: int
    rows: int
    first: int
    cells: int
    node: int

    def halves(self) -> tuple[_Branch, _Branch]:
        cells = self.cells // 2
        rows, others = self.rows * cells // self.cells, self.cells - cells
        left = _Branch(self.start, rows, self.first, cells, self.node - others)
        return left, _Branch(self.start + rows, self.rows - rows, self.first + cells, others, self.node - 1)


@dataclass(frozen=True)
class Partition:
    """Each node is cut across its rows' leading principal direction. Ties go by position, so any rows divide.

    Attributes:
        order: The rows, cell after cell.
        sizes: The number of rows in each cell.
        direction, cut, band: For each node, the normal of its cut, its place, and the half-width of its blend.
        children: For each node, the two nodes below it; cell c is written -1 - c.
        by_level: What `scaled` was told.
    """

    order: Tensor
    sizes: list[int]
    direction: Tensor
    cut: Tensor
    band: Tensor
    children: Tensor
    by_level: bool = False

    @classmethod
    def of(cls, z: Tensor, most: int) -> Partition:
        """Divide the rows of `z` into the fewest cells of at most `most` rows."""
        z, count = z.detach(), -(-len(z) // most)
        order, nodes = torch.arange(len(z), device=z.device), max(1, count - 1)
        direction, cut, band = z.new_zeros(nodes, z.shape[1]), z.new_ones(nodes), z.new_ones(nodes)
        children, sizes = [[-1, -1]] * nodes, [len(z)] * count  # one cell alone lies before a cut with nothing beyond
        level = [_Branch(0, len(z), 0, count, nodes - 1)] * (count > 1)
        while level:  # all nodes of one depth are cut together
            halves = [branch.halves() for branch in level]
            table = [(b.start, b.rows, left.rows, b.node) for b, (left, _) in zip(level, halves, strict=True)]
            start, rows, middle, node = order.new_tensor(table).T
            place = torch.arange(max(branch.rows for branch in level), device=z.device)
            inside, slots = place < rows[:, None], start[:, None] + place.minimum(rows[:, None] - 1)
            members = order[slots]
            points = z.index_select(0, members.flatten()).unflatten(0, members.shape)
            direction[node] = normal = _leading_directions(points, rows)
            position = (points @ normal[..., None])[..., 0]
            centred = (position - (position * inside).sum(1, keepdim=True) / rows[:, None]) * inside
            band[node] = (BAND * centred.norm(dim=1) / (rows - 1).to(z).sqrt()).clamp_min(1e-12)
            position, rank = position.where(inside, torch.inf).sort(dim=1, stable=True)
            cut[node] = position.gather(1, torch.stack([middle - 1, middle], 1)).mean(1)
            order[slots] = members.gather(1, rank.gather(1, slots - start[:, None]))
            for branch, pair in zip(level, halves, strict=True):
                children[branch.node] = [half.node if half.cells > 1 else -1 - half.first for half in pair]
                sizes[pair[0].first], sizes[pair[1].first] = pair[0].rows, pair[1].rows
            level = [half for pair in halves for half in pair if half.cells > 1]
        cell = torch.arange(count, device=z.device).repeat_interleave(order.new_tensor(sizes), output_size=len(z))
        order = torch.empty_like(order).scatter_(0, order, cell).argsort(stable=True)  # each cell's rows ascend
        return cls(order, sizes, direction, cut, band, order.new_tensor(children))

    def cells(self) -> tuple[Tensor, ...]:
        return self.order.split(self.sizes)

    def shares(self, z: Tensor, width: float = 1.0) -> Shares:
        """Weights that vary smoothly with the queries `z`, and are differentiable in them. `width` scales the bands."""
        query = torch.arange(len(z), device=z.device)
        node, weight, done = torch.full_like(query, len(self.cut) - 1), z.new_ones(len(z)), []
        while len(query):
            margin = ((z[query] * self.direction[node]).sum(1) - self.cut[node]) / (width * self.band[node])
            step = (margin.clamp(-1, 1) + 1) / 2
            right = step.square() * (3 - 2 * step)
            node, query = self.children[node].T.flatten(), query.repeat(2)
            weight = torch.cat([weight * (1 - right), weight * right])
            leaf, inner = (weight > 0) & (node < 0), (weight > 0) & (node >= 0)
            done.append(Shares(-1 - node[leaf], query[leaf], weight[leaf]))
            node, query, weight = node[inner], query[inner], weight[inner]
        return Shares(*(torch.cat(column) for column in zip(*done, strict=True)))


def _leading_directions(points: Tensor, rows: Tensor) -> Tensor:
    """Of each node, from a sample of its first `rows` points. `points` has shape (nodes, rows or more, columns)."""
    columns = points.shape[2]
    place = torch.arange(min(points.shape[1], _DIRECTION_ROWS), device=rows.device)
    place = place * (rows[:, None] // _DIRECTION_ROWS + 1)
    inside = (place < rows[:, None])[..., None]
    sample = points.gather(1, place.minimum(rows[:, None] - 1)[..., None].expand(-1, -1, columns)) * inside
    centred = (sample - sample.sum(1, keepdim=True) / inside.sum(1, keepdim=True)) * inside
    guess = torch.linspace(1, 2, columns, dtype=points.dtype, device=points.device)
    if columns > place.shape[1] // 2:
        direction = guess.expand(len(points), 1, columns)
        for _ in range(8):
            direction = torch.nn.functional.normalize(direction @ centred.mT @ centred, dim=-1)
        return direction[:, 0]
    vector = torch.linalg.eigh((centred.mT @ centred).cpu())[1][..., -1].to(points)  # small ones are quicker there
    return vector.where((vector @ guess >= 0)[:, None], -vector)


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


def scaled(covariance: Covariance, points: Points, by_level: bool | None = None) -> Tensor:
    """Coordinates in the length-scales of the covariance's first term, if it states any.

    They are rounded, since one row that changes sides at a cut moves every cut below it. `by_level` keeps the rows
    of a category's level together; by default, if there are `too_many_levels`.
    """
    kernel = covariance.terms[0].kernel
    if not isinstance(kernel, BlendKernel):
        return coordinates(points.x)
    scales = kernel.scales
    if too_many_levels(points.x) if by_level is None else by_level:  # the sketch spreads their variance thin
        linear = kernel.slopes[-1:] / (kernel.rough + kernel.smooth * kernel.ratio)
        scales = torch.cat([scales[:-1], ((scales[-1:].square() + linear) * _SKETCH).sqrt()])
    return coordinates(points.x, scales.log().round(decimals=1).exp())


def too_many_levels(x: Inputs) -> bool:
    """Whether the trend cannot give each sparse column a feature, and so leaves some to the cells."""
    return isinstance(x, SparseRows) and x.sparse.shape[1] > MOST_COLUMNS


def neighbourhoods(z: Tensor, rows: int, count: int) -> list[Tensor]:
    """Stand-ins for cells before there are any: the nearest rows to a few drawn ones, with none used twice."""
    norms, found = z.square().sum(1), []
    centres = shuffled(len(z), z, 1)[:count].tolist()
    for centre in centres[: max(1, len(z) // rows)]:
        nearest = torch.addmv(norms, z, z[centre], alpha=-2).topk(min(rows, len(z)), largest=False).indices
        norms[nearest] = torch.inf
        found.append(nearest.sort().values)
    return found
