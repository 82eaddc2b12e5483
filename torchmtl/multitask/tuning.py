"""Tuning of the default model by marginal likelihood."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchmtl.kernels.covariance import Points
from torchmtl.kernels.inputs import SparseRows, dense_part
from torchmtl.multitask.evidence import Evidence
from torchmtl.multitask.form import Form
from torchmtl.multitask.model import Model, Tuned
from torchmtl.multitask.outsiders import with_outsiders
from torchmtl.multitask.refining import LocalRefiner
from torchmtl.multitask.sample import Block, Sample
from torchmtl.multitask.scales import task_scales
from torchmtl.multitask.search import Search
from torchmtl.multitask.subsample import tuning_blocks
from torchmtl.solvers.choose import exact_rows
from torchmtl.solvers.memory import keep_freed_memory
from torchmtl.training.descent import Descent, progress

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger

MEMBER_ROWS = 4  # a task with fewer labels has no effects of its own
MOST_MEMBERS = 300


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
        keep_freed_memory()
        task = sample.points.task
        centre, scale = task_scales(sample.y, task, sample.weight, sample.counts())
        rows = sample.merged((sample.y - centre[task]) / scale[task])
        large = len(rows) > exact_rows(rows.points.x)  # fine structure is then the cells' to find
        model = with_outsiders(self.tune_blocks(tuning_blocks(rows, scattered=large), scale, sharpen=not large), rows)
        return self.restore({"model": model.state(), "centre": centre, "scale": scale})

    def restore(self, state: dict[str, Any]) -> Tuned:
        """The inverse of `Tuned.state`."""
        model = Model.from_state(state["model"], self.templates)
        return Tuned(
            model, state["centre"], state["scale"], LocalRefiner(self.tune_blocks, self.templates, self.smooth, model)
        )

    def tune_blocks(
        self, blocks: list[Block], scale: Tensor, guide: Model | None = None, *, sharpen: bool = True
    ) -> Model:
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
        search = Search(blocks, tasks, self._descend)
        best = search.first_fit(form, parts)
        if sharpen:
            form, best = search.sharpen(form, best)
        if guide is None or guide.rank > 1:  # tasks that agree in the large agree in the small
            form, best = search.widen(form, best)
        return Model(form.prior(every).values(best.coefficients.detach()), dict(best.parts.items()))

    def _form(self, blocks: list[Block], counts: Tensor, scale: Tensor, guide: Model | None = None) -> Form:
        several, relation = int((counts > 0).sum()) > 1, "relation" in self.templates
        parts = ("own",) if not self.share else ("shared", "own") if several and not relation else ("shared",)
        members = counts.argsort(descending=True, stable=True)[:MOST_MEMBERS]
        members = members[(counts[members] >= MEMBER_ROWS) & several].sort().values
        log_scale = scale.log() - scale[counts > 0].log().mean()
        log_scale *= log_scale.abs() > 1e-9
        scales, slopes = (None, None) if "shared" in self.templates else self._typical(blocks, guide)
        rank, columns = int(self.share and not relation), dense_part(blocks[0].points.x).shape[1]
        return Form(parts, log_scale, members, rank, scales, slopes, self.smooth, columns)

    def _typical(self, blocks: list[Block], guide: Model | None) -> tuple[Tensor, Tensor]:
        """Log scales and log slopes that give the rows a total variance of 1."""
        parts = [dense_part(block.points.x) for block in blocks]
        x = torch.cat(parts if guide is None else [part - part.mean(0) for part in parts])
        variance = (x - x.mean(0)).square().mean(0)
        shape = torch.zeros_like(variance[: self.smooth])
        if guide is not None:
            shape = guide.values["shared.scales" if self.share else "own.scales"][: self.smooth]
            shape = shape - shape.mean()
        scales = shape - (variance[: self.smooth] @ (2 * shape).exp()).clamp_min(1e-12).log() / 2
        slopes = -torch.cat(parts).square().mean(0).sum().clamp_min(1e-3).log().expand_as(variance)
        sparse = x.new_zeros(int(isinstance(blocks[0].points.x, SparseRows)))
        return torch.cat([scales, sparse]), torch.cat([slopes, sparse])

    def _descend(self, evidence: Evidence, steps: int) -> None:
        with progress("tuning") as bar:

            def record(loss: float) -> None:
                if self.logger is not None:
                    self.logger.log_metrics({"tuning/objective": loss}, step=self.steps)
                self.steps += 1
                bar.update()

            Descent(evidence, evidence.tolerance / 20, patience=4).run(evidence.optimiser(), steps, record)
