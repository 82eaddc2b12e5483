"""Tuning of the default model by marginal likelihood."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from torchmtl.gp.blocks import Block
from torchmtl.gp.form import Form
from torchmtl.gp.large import LargePosterior
from torchmtl.gp.model import Layout, Model, Tuned
from torchmtl.gp.new_tasks import place_untuned
from torchmtl.gp.objective import Evidence
from torchmtl.gp.search import Search
from torchmtl.gp.subsample import LOCAL_ROWS, TASK_ROWS, tuning_blocks
from torchmtl.gp.units import Units
from torchmtl.gp.warp import Warp, WarpChoice
from torchmtl.kernels.covariance import Points
from torchmtl.kernels.inputs import SparseRows, dense_part
from torchmtl.progress import stage
from torchmtl.rows import Rows
from torchmtl.solvers.choose import EXACT_ROWS, Cells, exact_rows, has_many_levels
from torchmtl.solvers.memory import keep_freed_memory
from torchmtl.training.descent import Descent

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger

MEMBER_ROWS = 2  # a task with fewer labels has no effects of its own
LOADED_ROWS = 40  # with fewer, or in time, a tuned loading extrapolates worse than none
MOST_MEMBERS = 300  # or a third of that, where tuning sees only a sample of the rows
_ADDITIVE = -5.0  # the log scale at which the levels of a category are all near, and differ by their slopes alone


class _Start(NamedTuple):
    """A first fit, from which the search goes on."""

    search: Search
    form: Form
    evidence: Evidence

    @property
    def power(self) -> Tensor | None:
        return None if (power := self.evidence.model().power) is None else power.detach()

    def cost(self) -> float:
        units, tuned_on = self.search.units, sum(len(block.rows) for block in self.search.blocks)
        return float(self.evidence.cost()) + units.charge(self.power) * tuned_on / len(units.rows)


@dataclass
class Tuner:
    """Tunes models of one kind on any rows.

    Attributes:
        tasks: How many there are, the unseen one included.
        templates: A user's kernels and relation, by their names in `Model.parts`. Copies of them are tuned.
        warp: As `MultiTaskRegressor` takes it.
        share: False gives the model in which each task learns alone, with hyperparameters still tuned together.
        logger: Receives the objective at every step.
        steps: How many steps this tuner has taken.
    """

    layout: Layout
    tasks: int
    templates: dict[str, nn.Module] = field(default_factory=dict)
    warp: WarpChoice = "auto"
    share: bool = True
    logger: Logger | None = None
    steps: int = 0

    @stage("tuning")
    def tune(self, rows: Rows, lowest: float | None = None) -> Tuned:
        """`lowest` is the least label that the warp must take, by default the least of these."""
        keep_freed_memory()
        whole = Block.of(rows)
        large = len(whole) > max(LOCAL_ROWS, exact_rows(rows.x))
        blocks = tuning_blocks(whole, scattered=large, many_levels=has_many_levels(rows.x))
        units = Units(rows, self.tasks, float(rows.y.min()) if lowest is None else lowest, self.warp)
        start = self._start(blocks, units)
        if units.may_differ(start.power):
            start = min(start, self._start(blocks, replace(units, own=True)), key=_Start.cost)
        (model, evidence), units = self._finish(start, sharpen=not large), start.search.units
        warp, values = units.warp(model.power), {name: v for name, v in model.values.items() if name != "power"}
        widening = units.widening(model.power)
        model, doubt = place_untuned(replace(model, values=values), whole, warp)
        # With p hyperparameters tuned on n labels, the variance of their residuals is 2p/n below that of new ones.
        widening *= 1 + evidence.freedom() / float((whole.repeats + 1).sum())
        return Tuned(model, warp, widening, doubt + units.doubt(warp), self._cells(model))

    def restore(self, state: dict[str, Any]) -> Tuned:
        """The inverse of `Tuned.state`."""
        model = Model.from_state(state["model"], self.templates, self.layout)
        return Tuned(model, Warp(**state["warp"]), state["widening"], state["doubt"], self._cells(model))

    def _cells(self, model: Model) -> Cells:
        return partial(LargePosterior, model=model, templates=self.templates, tune_residuals=self._tune_residuals)

    def _tune_residuals(self, cells: list[Rows], guide: Model) -> Model:
        """The model for cells of the residuals of `guide`, which are treated as independent."""
        units = Units(sum(cells[1:], cells[0]), self.tasks, -torch.inf, warp_choice=False)
        model, _ = self._finish(self._start(list(map(Block.of, cells)), units, guide), widen=guide.rank > 1)
        return model.times(units.warp(None).scale[0])

    def _start(self, blocks: list[Block], units: Units, guide: Model | None = None) -> _Start:
        counts = torch.stack([block.rows.counts(self.tasks) for block in blocks]).sum(0)
        form = self._form(blocks, counts, units, guide)
        wanted = (*form.parts, "relation") if self.share else form.parts
        parts = {name: copy.deepcopy(self.templates[name]).to(counts) for name in wanted if name in self.templates}
        tasks = ((counts > 0) | ("relation" in parts)).nonzero()[:, 0]
        blocks = [replace(b, points=Points(b.points.x, torch.searchsorted(tasks, b.points.task))) for b in blocks]
        search = Search(blocks, tasks, units, self._descend)
        return _Start(search, form, search.first_fit(form, parts))

    def _finish(self, start: _Start, *, sharpen: bool = True, widen: bool = True) -> tuple[Model, Evidence]:
        search, form, best = start
        if sharpen:
            form, best = search.sharpen(form, best)
        if widen:
            form, best = search.widen(form, best)
        values = form.values(best.coefficients.detach(), self.tasks)
        return Model(values, dict(best.parts.items()), self.layout), best

    def _form(self, blocks: list[Block], counts: Tensor, units: Units, guide: Model | None) -> Form:
        several, relation = int((counts > 0).sum()) > 1, "relation" in self.templates
        parts = ("own",) if not self.share else ("shared", "own") if several and not relation else ("shared",)
        sampled = guide is not None or sum(len(block.rows) for block in blocks) < len(units.rows) / 2
        members = counts.argsort(descending=True, stable=True)[: MOST_MEMBERS // (3 if sampled else 1)]
        members = members[(counts[members] >= (MEMBER_ROWS if guide is None else TASK_ROWS)) & several].sort().values
        scales, slopes = (None, None) if "shared" in self.templates else self._typical(blocks, guide)
        if (
            scales is not None
            and has_many_levels(units.rows.x)
            and guide is None
            and len(units.rows.twins.first) > EXACT_ROWS
        ):
            scales[-1] = _ADDITIVE  # the trend has a feature for each level's slope
        power = counts.new_full((1,), 0.5) if units.tunes_power else None
        times = [0] if self.layout.time is None else dense_part(units.rows.x)[:, self.layout.time].unique()
        pace = counts.new_tensor(len(times) / 12**0.5).log()
        loaded = members[(counts[members] >= LOADED_ROWS) & (self.layout.time is None) | units.own]
        rank, local = int(self.share and not relation), guide is not None
        revised = not self.templates and not self.layout.is_wide(sum(map(len, blocks)))  # see `Effect.negative`
        heights = units.heights if revised else None
        return Form(parts, power, members, rank, scales, slopes, self.layout, pace, loaded, local, heights)

    def _typical(self, blocks: list[Block], guide: Model | None) -> tuple[Tensor, Tensor]:
        """Log scales and log slopes that give the rows a total variance of 1."""
        parts, smooth = [dense_part(block.points.x)[:, : self.layout.linear] for block in blocks], self.layout.smooth
        x = torch.cat(parts if guide is None else [part - part.mean(0) for part in parts])
        variance = (x - x.mean(0)).square().mean(0)
        shape = torch.zeros_like(variance[:smooth])
        if guide is not None:
            shape = guide.values["shared.scales" if self.share else "own.scales"][:smooth]
            shape = shape - shape.mean()
        scales = shape - (variance[:smooth] @ (2 * shape).exp()).clamp_min(1e-12).log() / 2
        slopes = -torch.cat(parts)[:, :smooth].square().mean(0).sum().clamp_min(1e-3).log().expand_as(variance)
        sparse = x.new_zeros(int(isinstance(blocks[0].points.x, SparseRows)))
        return torch.cat([scales, sparse]), torch.cat([slopes, sparse])

    def _descend(self, evidence: Evidence, steps: int) -> None:
        def record(loss: float) -> None:
            if self.logger is not None:
                self.logger.log_metrics({"tuning/objective": loss}, step=self.steps)
            self.steps += 1

        Descent(evidence, evidence.tolerance / 20, patience=4).run(evidence.optimiser(), steps, record)
