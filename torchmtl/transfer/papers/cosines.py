"""The cosine-series estimator on the unit cube, with an ellipsoid of indices."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, takewhile

import torch
from torch import Tensor

from torchmtl.kernels.inputs import Inputs, dense_part
from torchmtl.rows import Rows
from torchmtl.transfer.papers.ridge import least

LARGEST_BASIS = 20_000
LARGEST_TUNED_BASIS = 1_000
_KNOTS = 65
_BLOCK_ENTRIES = 2**17  # small enough to stay in cache


@dataclass(frozen=True)
class Series:
    """Σ_α coefficients_α·Π_i φ_{α_i}(u_i), with φ_0 = 1 and φ_k(u) = √2·cos(πku).

    Attributes:
        knots: For each feature, rising inputs and their places u in [0, 1], shape (2, knots).
        indices: α, shape (basis, d). The first is the constant.
        coefficients: Shape (basis,).
        cutoff: t.
        smoothness: γ.
        rows: The total weight of the rows that it was fitted to.
    """

    knots: list[Tensor]
    indices: Tensor
    coefficients: Tensor
    cutoff: float
    smoothness: list[float]
    rows: float

    @classmethod
    def fit(cls, rows: Rows, smoothness: list[float], cutoff: float | None, box: Tensor | None) -> Series:
        x = dense_part(rows.x)
        if box is None:
            knots = [_ranks(column, rows.weight) for column in x.T]
        else:
            knots = [torch.stack([edges, edges.new_tensor([0, 1])]) for edges in box.T]
        levels, indices = _index_set(smoothness, [k.shape[1] > 1 for k in knots], cutoff, len(rows))
        total, mean = rows.weight.sum(), rows.mean(rows.y)
        series = cls(knots, torch.tensor(indices, device=x.device), mean, cutoff or 0.0, smoothness, total.item())
        y = rows.y - mean
        weights = torch.stack([rows.weight * y, rows.weight])
        sums = torch.stack([weights[:, block] @ basis for block, basis in series._blocks(x)]).sum(0)
        series = replace(series, coefficients=torch.cat([mean[None], sums[0, 1:] / total]))
        if cutoff is not None:
            return series
        ends = [at for at, level in enumerate(levels) if at + 1 == len(levels) or levels[at + 1] > level]
        size = ends[least(series._held_out_errors(rows.labelled(y), sums)[ends])[0]] + 1
        kept = {"indices": series.indices[:size].clone(), "coefficients": series.coefficients[:size].clone()}
        return replace(series, **kept, cutoff=math.sqrt(levels[size - 1]))  # type: ignore[arg-type]

    def __call__(self, x: Inputs) -> Tensor:
        return torch.cat([basis @ self.coefficients for _, basis in self._blocks(dense_part(x))])

    def _blocks(self, x: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The basis at each block of rows."""
        step = max(_BLOCK_ENTRIES // len(self.indices), 1)
        for start in range(0, len(x), step):
            block = slice(start, start + step)
            basis = x.new_ones(len(x[block]), len(self.indices))
            for column, knots, orders in zip(x[block].T, self.knots, self.indices.T, strict=True):
                if orders.any():
                    k = torch.arange(int(orders.max()) + 1, dtype=x.dtype, device=x.device)
                    waves = (math.pi * _interpolate(column, knots)[:, None] * k).cos()
                    basis = basis * (waves * (1 + k.sign()).sqrt())[:, orders]
            yield block, basis

    def _held_out_errors(self, rows: Rows, sums: Tensor) -> Tensor:
        """The leave-one-out squared error of each prefix of the basis, from Σw·y·φ and Σw·φ for centred y."""
        others, rest = rows.others_mean(rows.y)[:, None], (self.rows - rows.weight).clamp_min(1e-300)[:, None]
        gap, errors = rows.y[:, None] - others, torch.zeros_like(sums[0])
        for block, basis in self._blocks(dense_part(rows.x)):
            held = (sums[0] - others[block] * sums[1] - rows.weight[block, None] * gap[block] * basis) / rest[block]
            errors += rows.weight[block] @ (gap[block] - (held * basis).cumsum(1)).square()
        return errors


def _index_set(
    smoothness: list[float], varies: list[bool], cutoff: float | None, rows: int
) -> tuple[list[float], list[tuple[int, ...]]]:
    """The indices within the cut-off or, without one, the whole shells that are worth trying; with their levels."""
    ordered = _by_level(smoothness, varies)
    if cutoff is None:
        limit = min(rows, LARGEST_TUNED_BASIS)
        found = list(islice(ordered, limit + 1))
        found = [entry for entry in found if len(found) <= limit or entry[0] < found[-1][0]]
    else:
        found = list(islice(takewhile(lambda entry: entry[0] <= cutoff**2 * (1 + 1e-12), ordered), LARGEST_BASIS + 1))
        if len(found) > LARGEST_BASIS:
            raise ValueError(
                f"A cut-off of {cutoff} on {len(smoothness)} features needs over {LARGEST_BASIS:,} basis functions. "
                "Lower it, raise the smoothness, or use OffsetTransfer."
            )
    return [level for level, _ in found], [index for _, index in found]


def _by_level(smoothness: list[float], varies: list[bool]) -> Iterator[tuple[float, tuple[int, ...]]]:
    """Every index α with its level Σ α_i^(2γ_i), lowest first."""
    queue: list[tuple[float, tuple[int, ...]]] = [(0.0, ())]  # an index is a sorted list of features, with repeats
    while queue:
        level, raised = heapq.heappop(queue)
        index = [0] * len(smoothness)
        for feature in raised:
            index[feature] += 1
        yield level, tuple(index)
        for feature in range(raised[-1] if raised else 0, len(index)):
            if varies[feature]:
                power = 2 * min(smoothness[feature], 30)
                rise = (index[feature] + 1) ** power - index[feature] ** power
                heapq.heappush(queue, (round(level + rise, 12), (*raised, feature)))


def _ranks(column: Tensor, weight: Tensor) -> Tensor:
    values, place = column.unique(return_inverse=True)
    mass = torch.zeros_like(values).index_add(0, place, weight) / weight.sum()
    keep = torch.linspace(0, len(values) - 1, min(len(values), _KNOTS), device=column.device).round().long()
    return torch.stack([values, mass.cumsum(0) - mass / 2])[:, keep]


def _interpolate(x: Tensor, knots: Tensor) -> Tensor:
    inputs, places = knots
    after = torch.searchsorted(inputs.contiguous(), x.detach().contiguous()).clamp(1, len(inputs) - 1)
    share = ((x - inputs[after - 1]) / (inputs[after] - inputs[after - 1])).clamp(0, 1)
    return torch.lerp(places[after - 1], places[after], share)
