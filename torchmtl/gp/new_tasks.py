"""Loadings for the tasks that have too few labels to tune theirs, or that tuning did not see."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from torchmtl.gp.blocks import Block
from torchmtl.gp.model import Model
from torchmtl.gp.subsample import BLOCK_ROWS
from torchmtl.gp.warp import Warp
from torchmtl.kernels.covariance import Covariance, TaskMatrix, Term
from torchmtl.solvers.dense import DensePosterior
from torchmtl.solvers.posterior import Problem
from torchmtl.solvers.ragged import spaced

_ROWS = 40  # of each task: enough to place it among the others


def place_untuned(model: Model, rows: Block, warp: Warp) -> tuple[Model, Tensor]:
    """Regress each such task on the shared functions, with the tuned tasks' loadings as the prior.

    Returns the model, and for each task the variance that the doubt about its loadings adds at a typical input.
    """
    loadings, task = model.values.get("loadings", model.noise[:, None] * 0), rows.points.task
    tuned = (loadings != loadings[-1]).any(1)
    if tuned.sum() < 2:
        return model, torch.zeros_like(model.noise)
    y, noise, covariance = rows.latent(warp).y, model.noise_at(rows.points) / rows.weight, model.covariance()
    known = tuned[task].nonzero()[:, 0]
    known = known[:: len(known) // BLOCK_ROWS + 1]
    rest = spaced(task, _ROWS * ~tuned)

    alpha = DensePosterior(Problem(covariance, rows.points[known], y[known], noise[known])).alpha
    (shared, own, _), task = covariance.terms, task[rest]
    plain = Covariance((Term(shared.kernel, TaskMatrix(factor=torch.ones_like(loadings[:, :1]))),))
    weights = loadings[rows.points.task[known]] * alpha[:, None] * model.gain("shared")[-1] ** 2
    usual, functions = plain.times(rows.points[known], weights, rows.points[torch.cat([known, rest])]).split(
        [len(known), len(rest)]
    )

    # The last coefficient is the task's level. Its prior is the model's, whose loadings may carry the levels instead.
    y = y - alpha.sum() * model.values["mean"].mul(2).exp()
    design = torch.cat([functions, functions.new_ones(len(rest), 1)], 1)
    weighted = design / (noise[rest] + Covariance((own,)).diagonal(rows.points[rest]))[:, None]
    mean = torch.cat([loadings[tuned].mean(0), loadings.new_zeros(1)])
    spread = torch.block_diag(loadings[tuned].T.cov(), model.values["level"].exp())
    gram = spread.new_zeros(len(loadings), *spread.shape).index_add_(0, task, weighted[:, :, None] * design[:, None])
    pull = mean.new_zeros(len(loadings), len(mean)).index_add_(0, task, weighted * (y[rest] - design @ mean)[:, None])
    left = torch.linalg.solve(spread @ gram + torch.diag(torch.ones_like(mean)), spread.expand_as(gram))
    found = mean + (left @ pull[..., None])[..., 0]
    doubt = (left[:, :-1, :-1] * usual.T.cov()).sum((1, 2)) * ~tuned
    return replace(model, values=model.values | {"loadings": loadings.where(tuned[:, None], found[:, :-1])}), doubt
