"""Joint draws of new labels, and the totals that they give.

Up to `BLOCK_ROWS` rows have their whole covariance. More are drawn a block at a time: each block exactly, and tied to
the others through the function's values at some landmark rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchmtl.data.arguments import column_values, require_aligned, row_order
from torchmtl.progress import counted
from torchmtl.questions.asked import Asked, check_count
from torchmtl.risk.intervals import check_coverage, check_levels
from torchmtl.solvers import memory
from torchmtl.solvers.linalg import try_cholesky
from torchmtl.solvers.ragged import shuffled
from torchmtl.validation.calibration import at_scores, normal_nodes

if TYPE_CHECKING:
    import pandas as pd

BLOCK_ROWS = 1500
LANDMARKS = 500
TOTAL_DRAWS = 2000  # the ends of a 90% interval are then within about 3% of its half-width
_CHUNK = 1000  # draws that are made at once
_RESOLVED = 1e-6  # of the landmarks' largest eigenvalue


@torch.no_grad()
def draws(asked: Asked, count: int, generator: torch.Generator | None) -> Tensor:
    """Shape (count, *asked.shape)."""
    count, rows, like = check_count(count), len(asked.who), asked.who.new_empty(0, dtype=torch.float64)
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(f"generator must be a torch.Generator, such as torch.Generator().manual_seed({generator!r}).")
    memory.require(count * rows, like, f"A table of {count:,} draws at {rows:,} rows", "Ask for fewer of either.")
    result = like.new_empty(count, rows)
    for block, _, labels in _blocks(asked, asked.who.argsort(stable=True), count, generator):
        result[:, block] = labels.T
    return result.reshape(count, *asked.shape)


@torch.no_grad()
def totals(asked: Asked, X: Any, by: Any, coverage: float, levels: Any) -> pd.DataFrame:
    """See `MultiTaskRegressor.predict_totals`. Rows are drawn total after total, so few sums are open at a time."""
    import pandas as pd

    coverage, wanted = check_coverage(coverage), check_levels(levels).tolist() if _any(levels) else []
    ids, index = _numbered(X, by, len(asked.one_each("predict_totals").who))
    ids, order = ids.to(asked.who), asked.who.argsort(stable=True)
    order, sizes = order[ids[order].argsort(stable=True)], ids.bincount()
    shares = ids.new_tensor([(1 - coverage) / 2, (1 + coverage) / 2, *wanted], dtype=torch.float64)
    found, unfinished = shares.new_zeros(len(index), 1 + len(shares)), shares.new_zeros(TOTAL_DRAWS)
    ends, done = sizes.cumsum(0), 0
    for block, mean, labels in _blocks(asked, order, TOTAL_DRAWS, torch.Generator().manual_seed(0)):
        here, place = ids[block].unique(return_inverse=True)
        sums, done = labels.new_zeros(len(here), TOTAL_DRAWS).index_add_(0, place, labels), done + len(block)
        sums[0] += unfinished
        unfinished = sums[-1] * (ends[here[-1]] > done)
        found[:, 0].index_add_(0, ids[block], mean)
        found[here, 1:] = sums.quantile(shares, dim=1).T
    names = ["prediction", "lower", "upper", *(f"quantile_{level}" for level in wanted)]
    frame = pd.DataFrame(found.cpu().numpy(), index, names)
    frame.insert(0, "rows", sizes.cpu().numpy())
    return frame


def _any(levels: Any) -> bool:
    return levels is not None and not (isinstance(levels, list | tuple) and not levels)


def _numbered(X: Any, by: Any, rows: int) -> tuple[Tensor, pd.Index]:
    """Each row's total, numbered in the order in which they appear; and their names."""
    import pandas as pd

    from torchmtl.data.features.frames import as_frame

    if by is None:
        return torch.zeros(rows, dtype=torch.long, device="cpu"), pd.Index(["total"])
    require_aligned({"X": row_order(X), "by": row_order(by)})
    table = as_frame(values := column_values(X, by))
    if len(table) != rows:
        raise ValueError(f"by has {len(table)} values but X has {rows} rows. Give one per row, or a column's name.")
    several = table.shape[1] > 1
    keys = pd.MultiIndex.from_frame(table) if several else pd.Index(table.iloc[:, 0])
    ids, names = keys.factorize(use_na_sentinel=False)
    named = hasattr(values, "columns") or getattr(values, "name", None) is not None
    return torch.from_numpy(ids).long(), names.set_names(list(table)) if named else names


def _blocks(
    asked: Asked, order: Tensor, count: int, generator: torch.Generator | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Runs of `order`, each with its means and its draws in shape (rows, count)."""
    like = order.new_empty(0, dtype=torch.float64)

    def normal(rows: int, columns: int) -> Tensor:
        device = like.device if generator is None else generator.device
        return torch.randn(rows, columns, generator=generator, dtype=torch.float32, device=device).to(like)

    blocks = order.tensor_split(-(-len(order) // BLOCK_ROWS))
    landmarks = shuffled(len(order), order)[: LANDMARKS * (len(blocks) > 1)]
    whitening = _whitening(asked.joint(landmarks).correlation) if len(landmarks) else like.new_empty(0, 0)
    common, nodes, first = normal(whitening.shape[1], count), normal_nodes(like)[0], len(landmarks)
    for block in counted(blocks, len(blocks)):
        distribution, correlation = asked.joint(torch.cat([landmarks, block]))
        tied = correlation[first:, :first] @ whitening
        factor = torch.cat(
            [tied, _root(correlation[first:, first:].fill_diagonal_(1).addmm(tied, tied.T, alpha=-1))], 1
        )
        factor /= factor.norm(dim=1, keepdim=True)
        table, labels = distribution.quantiles(torch.special.ndtr(nodes))[first:], like.new_empty(len(block), count)
        for part, given in zip(labels.split(_CHUNK, 1), common.split(_CHUNK, 1), strict=True):
            part.copy_(at_scores(table, factor @ torch.cat([given, normal(len(block), part.shape[1])])))
        yield block, distribution.mean()[first:], labels


def _whitening(correlation: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(correlation)
    kept = values > (_RESOLVED * values[-1]).maximum(-10 * values[0])  # a negative one shows the rounding
    return vectors[:, kept] * values[kept].rsqrt()


def _root(covariance: Tensor) -> Tensor:
    """For labels without noise, rounding can leave it short of positive definite."""
    if (factor := try_cholesky(covariance.clone())) is not None:
        return factor
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * values.clamp_min(0).sqrt()
