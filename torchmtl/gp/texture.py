"""A test for fine structure along one feature, such as the weather along a date, that a fit has taken for noise."""

from __future__ import annotations

import torch
from torch import Tensor

from torchmtl.gp.objective import Evidence
from torchmtl.kernels.inputs import dense_part

_THRESHOLD = 4.0  # standard errors
_REACH = 3  # rows of a task within one length-scale, to start from


def missed_texture(evidence: Evidence, columns: int) -> tuple[int, Tensor] | None:
    """The column along which neighbouring rows of a task have like residuals, and a log scale that would see it."""
    products, gaps = [], []
    for block, (_, precision, alpha) in zip(evidence.blocks, evidence.systems(), strict=True):
        z = (alpha / precision.diagonal().sqrt()).clamp(-3, 3).to(block.weight)
        x, task = dense_part(block.points.x)[:, :columns], block.points.task
        order = x.argsort(dim=0, stable=True)
        order = order.gather(0, task[order].argsort(dim=0, stable=True))
        gap = torch.where(task.diff()[:, None] == 0, x.gather(0, order).diff(dim=0), 0)
        products.append(z[order[1:]] * z[order[:-1]] * (gap > 0))
        gaps.append(gap)
    product, gap = torch.cat(products), torch.cat(gaps)
    score = (product.sum(0) / product.square().sum(0).sqrt()).nan_to_num(0.0)
    if evidence.layout.time is not None and evidence.layout.time < columns:
        score[evidence.layout.time] = 0  # the terms in time serve it better
    if not columns or score.max() < _THRESHOLD:
        return None
    column = int(score.argmax())
    return column, -(_REACH * gap[:, column][gap[:, column] > 0].median()).log()
