"""Tuning of the default model by marginal likelihood, through the Lightning driver."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchmtl.data.scaling import task_scales
from torchmtl.kernels.covariance import Points
from torchmtl.kernels.inputs import SparseRows, dense_part
from torchmtl.multitask.clusters import missed_loadings
from torchmtl.multitask.evidence import DefaultEvidence, Evidence
from torchmtl.multitask.form import Form
from torchmtl.multitask.model import Model, Parts, Tuned
from torchmtl.multitask.refining import LocalRefiner
from torchmtl.multitask.sample import Block, Sample
from torchmtl.multitask.subsample import coarse_blocks, tuning_blocks
from torchmtl.solvers.choose import exact_rows

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger

MEMBER_ROWS = 4  # a task with fewer labels has no effects of its own
MOST_MEMBERS = 300
COARSE_ROWS = 360  # blocks of twice this size are first tuned in pieces of this size
RANK_GAIN = 0.002  # nats a row that more loadings must gain


@dataclass
class Tuner:
    """Tunes models of one kind on any rows.

    Attributes:
        smooth: How many leading columns the stationary kernels see.
        templates: A user's kernels and relation, by their names in `Model.parts`. Copies of them are tuned.
        share: False gives the model in which each task learns alone, with hyperparameters still tuned together.
        logger: Receives the objective at every step.
        steps: How many steps this tuner has taken.
    """

    smooth: int
    templates: dict[str, nn.Module] = field(default_factory=dict)
    share: bool = True
    logger: Logger | None = None
    steps: int = 0

    def tune(self, sample: Sample) -> Tuned:
        task = sample.points.task
        centre, scale = task_scales(sample.y, task, sample.weight, sample.counts())
        rows = sample.merged((sample.y - centre[task]) / scale[task])
        blocks = tuning_blocks(rows, scattered=len(rows) > exact_rows(rows.points.x))
        return self.restore({"model": self.tune_blocks(blocks, scale).state(), "centre": centre, "scale": scale})

    def restore(self, state: dict[str, Any]) -> Tuned:
        """The inverse of `Tuned.state`."""
        model = Model.from_state(state["model"], self.templates)
        return Tuned(model, state["centre"], state["scale"], LocalRefiner(self, model))

    def tune_blocks(self, blocks: list[Block], scale: Tensor, guide: Model | None = None) -> Model:
        """The model for blocks of standardised labels, which are treated as independent.

        `scale` is each task's, up to a factor. With a `guide`, the blocks are cells of that model's residuals.
        """
        counts = torch.zeros_like(scale)
        for block in blocks:
            counts.index_add_(0, block.points.task, block.repeats + 1)
        form = self._form(blocks, counts, scale, guide)
        wanted = (*form.parts, "relation") if self.share else form.parts
        parts = {name: copy.deepcopy(self.templates[name]).to(scale) for name in wanted if name in self.templates}
        every = torch.arange(len(scale), device=scale.device)
        tasks = every if "relation" in parts else every[counts > 0]
        blocks = [replace(b, points=Points(b.points.x, torch.searchsorted(tasks, b.points.task))) for b in blocks]
        form, best = self._widen(form, tasks, self._first_fit(form, tasks, blocks, parts))
        values = form.prior(every).values(best.coefficients.detach())
        return Model(values, dict(best.parts.items()))

    def _form(self, blocks: list[Block], counts: Tensor, scale: Tensor, guide: Model | None = None) -> Form:
        several, relation = int((counts > 0).sum()) > 1, "relation" in self.templates
        parts = ("own",) if not self.share else ("shared", "own") if several and not relation else ("shared",)
        members = counts.argsort(descending=True, stable=True)[:MOST_MEMBERS]
        members = members[(counts[members] >= MEMBER_ROWS) & several].sort().values
        log_scale = scale.log() - scale[counts > 0].log().mean()
        log_scale *= log_scale.abs() > 1e-9
        scales, slopes = (None, None) if "shared" in self.templates else self._typical(blocks, guide)
        rank = int(self.share and not relation)
        return Form(
            parts, log_scale, members, rank, scales, slopes, self.smooth, dense_part(blocks[0].points.x).shape[1]
        )

    def _typical(self, blocks: list[Block], guide: Model | None) -> tuple[Tensor, Tensor]:
        """Log scales and log slopes that give the rows a total variance of 1."""
        parts = [dense_part(block.points.x) for block in blocks]
        x = torch.cat(parts if guide is None else [part - part.mean(0) for part in parts])
        variance, sparse = (
            (x - x.mean(0)).square().mean(0),
            x.new_zeros(int(isinstance(blocks[0].points.x, SparseRows))),
        )
        shape = torch.zeros_like(variance[: self.smooth])
        if guide is not None:
            shape = guide.values["shared.scales" if self.share else "own.scales"][: self.smooth]
            shape = shape - shape.mean()
        scales = shape - (variance[: self.smooth] @ (2 * shape).exp()).clamp_min(1e-12).log() / 2
        slopes = -torch.cat(parts).square().mean(0).sum().clamp_min(1e-3).log().expand_as(variance)
        return torch.cat([scales, sparse]), torch.cat([slopes, sparse])

    def _first_fit(self, form: Form, tasks: Tensor, blocks: list[Block], parts: Parts) -> Evidence:
        prior = form.prior(tasks)
        if parts:
            return self._settle(Evidence(prior, blocks, parts))
        rows = sum(map(len, blocks))
        coarse = coarse_blocks(blocks, COARSE_ROWS) if len(blocks[0]) > 2 * COARSE_ROWS else blocks

        def attempt(noise: float, name: str, shift: float) -> DefaultEvidence:
            evidence = DefaultEvidence(prior, coarse)
            evidence.coefficients.data = prior.shifted({"noise": noise} | {f"{p}.{name}": shift for p in form.parts})
            self._descend(evidence, 5 if form.columns < rows / 4 else 15)
            return evidence

        # The likelihood has rival optima, in which fine structure is taken for noise.
        attempts = [attempt(0, "scales", 0)]
        if form.columns >= max(20, rows / 4):  # the signal may lie in directions of little variance, as in spectra
            attempts.append(attempt(-3, "slopes", 7))
        elif 0 < form.smooth <= 3 and attempts[0].model().noise.mean() > 0.25:
            attempts.append(attempt(0, "scales", 2.5))
        best = min(attempts, key=lambda evidence: evidence().item())
        if coarse is not blocks:
            best, start = DefaultEvidence(prior, blocks), best
            best.coefficients.data = start.coefficients.data
        return self._settle(best)

    def _widen(self, form: Form, tasks: Tensor, best: Evidence) -> tuple[Form, Evidence]:
        """Add loadings for as long as a test finds missed sharing and the evidence confirms it."""
        for _ in range(2 if len(form.parts) > 1 and len(form.members) > 1 else 0):
            columns = missed_loadings(best, form.membership(tasks))
            if not columns.shape[1]:
                break
            x, bigger = best.blocks[0].points.x, replace(form, rank=form.rank + columns.shape[1])
            shared, own = (m.diagonal().mean() * k.diagonal(x).mean() for k, m in best.model().covariance().terms[:2])
            prior, parts = bigger.prior(tasks), copy.deepcopy(dict(best.parts.items()))
            wider = Evidence(prior, best.blocks, parts) if parts else DefaultEvidence(prior, best.blocks)
            start = (own / shared).sqrt().clamp(0.1, 2) / 2 * columns.T.flatten()
            wider.coefficients.data = torch.cat([best.coefficients, start])
            if not parts:
                self._descend(wider, 5)
            if self._settle(wider).cost() > best.cost() - 2 - RANK_GAIN * sum(map(len, best.blocks)):
                break
            form, best = bigger, wider
        return form, best

    def _settle(self, evidence: Evidence) -> Evidence:
        if isinstance(evidence, DefaultEvidence):
            evidence.adapt_prior()
        self._descend(evidence, 30 if isinstance(evidence, DefaultEvidence) else 100)
        return evidence

    def _descend(self, evidence: Evidence, steps: int) -> None:
        from torchmtl.training.driver import ObjectiveModule, minimise
        from torchmtl.training.newton import Newton

        gain = max(0.5, 0.002 * sum(map(len, evidence.blocks)))  # nats: a smaller gain does not show in the error
        if isinstance(evidence, DefaultEvidence):
            newton = partial(Newton, value=evidence, curvature=evidence.curvature, tolerance=gain)
            module = ObjectiveModule(evidence, optimiser=newton, first_step=self.steps)
        else:
            module = ObjectiveModule(evidence, tolerance=gain / 20, patience=4, first_step=self.steps)
        self.steps += len(minimise(module, max_steps=steps, logger=self.logger))
