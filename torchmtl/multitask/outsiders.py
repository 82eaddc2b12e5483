"""Loadings for the tasks that tuning did not see, when there are too many tasks for it to see them all."""

from __future__ import annotations

import torch

from torchmtl.kernels.covariance import Covariance, Points, TaskMatrix, Term
from torchmtl.multitask.model import Model
from torchmtl.multitask.sample import Block
from torchmtl.multitask.subsample import BLOCK_ROWS
from torchmtl.solvers.dense import DensePosterior
from torchmtl.solvers.posterior import Problem

_ROWS = 40  # of each task: enough to place it among the others


def with_outsiders(model: Model, rows: Block) -> Model:
    """Regress each such task on the shared functions of the tuned tasks, whose loadings serve as the prior."""
    if "loadings" not in model.values:
        return model
    loadings, task = model.values["loadings"], rows.points.task
    tuned = (loadings != loadings[-1]).any(1)
    if tuned.sum() < 2 or tuned[task].all() or loadings[tuned].var(0).sum() < 0.1:  # the usual loading will do
        return model
    inside = tuned[task].nonzero()[:, 0]
    known = rows[inside[:: len(inside) // BLOCK_ROWS + 1]]
    position = torch.arange(len(task), device=task.device) - torch.searchsorted(task, task)
    rest = rows[(~tuned[task] & (position % (task.bincount()[task] // _ROWS + 1) == 0)).nonzero()[:, 0]]
    task, (shared, own, _), gain = rest.points.task, (covariance := model.covariance()).terms, model.gain("shared")

    alpha = DensePosterior(
        Problem(covariance, known.points, known.y, model.noise[known.points.task] / known.weight)
    ).alpha
    plain = Covariance((Term(shared.kernel, TaskMatrix(factor=torch.ones_like(loadings[:, :1]))),))
    weights = (loadings * gain[:, None])[known.points.task] * alpha[:, None]
    functions = plain.times(known.points, weights, Points(rest.points.x, task)) * gain[task, None]

    # The last coefficient is the task's level.
    design = torch.cat([functions, torch.ones_like(functions[:, :1])], 1)
    noise = model.noise[task] / rest.weight + Covariance((own,)).diagonal(rest.points)
    mean = torch.cat([loadings[tuned].mean(0), loadings.new_zeros(1)])
    spread = torch.block_diag(loadings[tuned].T.cov(), model.values["level"].exp())
    weighted = design / noise[:, None]
    gram = spread.new_zeros(len(loadings), *spread.shape).index_add_(0, task, weighted[:, :, None] * design[:, None])
    pull = spread.new_zeros(len(loadings), len(mean)).index_add_(0, task, weighted * (rest.y - design @ mean)[:, None])
    found = (
        mean + torch.linalg.solve(spread @ gram + torch.diag(torch.ones_like(mean)), (pull @ spread)[..., None])[..., 0]
    )
    placed = task.bincount(minlength=len(loadings)) > 0
    return Model(model.values | {"loadings": torch.where(placed[:, None], found[:, :-1], loadings)}, model.parts)
