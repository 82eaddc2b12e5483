"""Hyperparameters for the tasks that have too few labels to tune theirs, or that tuning did not see."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from torchmtl.gp.blocks import Block
from torchmtl.gp.model import Model, Tuned
from torchmtl.gp.subsample import BLOCK_ROWS
from torchmtl.gp.units import Units
from torchmtl.gp.warp import Warp
from torchmtl.kernels.covariance import Covariance, TaskMatrix, Term
from torchmtl.rows import Rows
from torchmtl.solvers.dense import DensePosterior
from torchmtl.solvers.posterior import Problem
from torchmtl.solvers.ragged import spaced

_ROWS = 40  # of each task: enough to place it among the others


def with_tasks(tuned: Tuned, tasks: Tensor) -> Tuned:
    """The model whose tasks are copies of those. Its `cells` are still the first one's."""
    model, warp = tuned.model.of_tasks(tasks), tuned.warp.of_tasks(tasks)
    return replace(tuned, model=model, warp=warp, widening=tuned.widening[tasks], doubt=tuned.doubt[tasks])


def placed(tuned: Tuned, rows: Rows, new: Tensor) -> Tuned:
    """With what needs no tuning read from the labels of the `new` tasks, a mask of copies of the unseen one.

    That is their units, if the others have their own, or else the noise that goes with their height; and their
    loadings, if the others differ in kind.
    """
    warp, own = tuned.warp, bool((tuned.warp.centre != tuned.warp.centre[-1]).any())
    if own:
        lowest = -1.0 if warp.shift is None else float(not warp.shift.any())
        units = Units(rows, len(new), lowest, False if warp.exponent is None else warp.exponent, own=True)
        read = {name: v for name, v in vars(units.warp(None)).items() if v is not None and name != "power"}
        warp = replace(warp, **{name: values.where(new, getattr(warp, name)) for name, values in read.items()})
        tuned = replace(tuned, warp=warp, doubt=units.doubt(warp).where(new, tuned.doubt))
    elif "noise.height" in (values := tuned.model.values):
        heights = Units(rows, len(new), float(rows.y.min())).heights
        noise = values["noise"] + (0 if heights is None else values["noise.height"] * heights * new)
        tuned = replace(tuned, model=replace(tuned.model, values=values | {"noise": noise}))
    if own or tuned.model.rank > 1:
        model, doubt = place_untuned(tuned.model, Block.of(rows), warp)
        if model is not tuned.model:
            loadings = model.values["loadings"].where(new[:, None], tuned.model.values["loadings"])
            model = replace(model, values=model.values | {"loadings": loadings})
            tuned = replace(tuned, model=model, doubt=(doubt + own * tuned.doubt).where(new, tuned.doubt))
    return tuned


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
