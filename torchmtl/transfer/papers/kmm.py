"""Kernel mean matching (Huang et al. 2007): source weights under which the inputs look like the target's."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from torchmtl.kernels.inputs import Inputs
from torchmtl.rows import Rows
from torchmtl.transfer.domains import Domains, unlabelled
from torchmtl.transfer.papers.programme import TOLERANCE, LowRank, Whole, best_weights
from torchmtl.transfer.papers.similarity import KernelChoice, Similarity, candidates

LARGEST_GRAM = 10_000  # rows of a whole kernel matrix; a factor may have as many entries
_BLOCK = 128  # columns of a kernel matrix that are computed at once


def mean_matching_weights(choice: KernelChoice, source: Rows, data: Domains) -> Tensor:
    """β that minimises ½βᵀK_ssβ - cᵀβ, c = (m/n)K_st·1, subject to 0 ≤ β ≤ 1000 and |mean β - 1| ≤ 1 - 1/√m."""
    target = data.target + unlabelled(data.unlabelled)
    if not len(target):
        raise ValueError("Kernel mean matching needs target inputs. Pass X_target or X_unlabelled.")
    (kernel,) = candidates(choice, source, [0.5**0.5])
    total = source.weight.sum().item()
    share = source.weight / total
    gram, goal = _source_gram(kernel, source.x, share), torch.zeros_like(share)
    for block in _blocks(len(target)):
        goal += kernel.gram(source.x, target.x[block]) @ target.weight[block]
    return best_weights(gram, goal / target.weight.sum(), share, max(1 - total**-0.5, 0))


def reweighted(choice: KernelChoice, data: Domains) -> Rows:
    """The source rows with their weights multiplied by β. A floor far below any effect keeps every row."""
    source = data.source
    return replace(source, weight=source.weight * mean_matching_weights(choice, source, data).clamp_min(1e-10))


def _source_gram(kernel: Similarity, x: Inputs, share: Tensor) -> Whole | LowRank:
    """K_ss, as a factor if a thin one gives every entry within the tolerance."""
    rows = len(x)
    if (factor := _factor(kernel, x, share, min(rows // 3, LARGEST_GRAM**2 // rows))) is not None:
        return LowRank(factor)
    if rows > LARGEST_GRAM:
        raise ValueError(
            f"With this kernel and these features, kernel mean matching takes at most {LARGEST_GRAM:,} distinct "
            f"source rows, but there are {rows:,}. Pass a sample of them, or use a smoother kernel or fewer features."
        )
    return Whole(torch.cat([kernel.gram(x[block], x) for block in _blocks(rows)]))


def _factor(kernel: Similarity, x: Inputs, share: Tensor, largest_rank: int) -> Tensor | None:
    """Pivoted Cholesky by blocks of rows, which are spread in proportion to what is left of the diagonal."""
    left, factor = kernel.diagonal(x), share.new_zeros(len(x), 0)
    allowed = TOLERANCE * (share @ left)
    quantiles = (torch.arange(_BLOCK).to(share) + 0.5) / _BLOCK
    while left.max() > allowed:
        running = (left * (left > allowed)).cumsum(0)
        pivots = torch.cat([torch.searchsorted(running, quantiles * running[-1]), left.argmax()[None]]).unique()
        columns = kernel.gram(x, x[pivots]) - factor @ factor[pivots].T
        values, vectors = torch.linalg.eigh(columns[pivots])
        keep = values > 1e-3 * left.max()  # dividing by less would magnify rounding errors
        if not 0 < int(keep.sum()) <= largest_rank - factor.shape[1]:
            return None
        more = columns @ (vectors[:, keep] / values[keep].sqrt())
        left, factor = left - more.square().sum(1), torch.cat([factor, more], 1)
    return factor


def _blocks(rows: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, rows, _BLOCK)]
