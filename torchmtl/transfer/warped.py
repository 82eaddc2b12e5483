"""The scale on which a target is learned: the sources' warp, unless its own labels prefer another."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchmtl.gp.units import Units
from torchmtl.gp.warp import Warp, WarpChoice
from torchmtl.kernels.inputs import Inputs
from torchmtl.rows import Rows
from torchmtl.transfer.average import Average, Spread
from torchmtl.transfer.components import Scaling
from torchmtl.transfer.domains import thinned
from torchmtl.transfer.evidence import MOST_LABELS, Evidence
from torchmtl.transfer.sources import ForeignSource, OurSources
from torchmtl.transfer.view import View

OTHER_POWER = 3.0  # nats by which the labels must prefer another warp to the sources'
_SAME_POWER = 0.2  # a power as near the sources' is not tried


class Setting(NamedTuple):
    """What a target is learned with.

    Attributes:
        reference: Encoded inputs that steady the scaling of the features.
        time: The time's position among the dense columns, if there is one.
        alone: Whether to do without the sources.
    """

    sources: OurSources | ForeignSource
    reference: Inputs
    warp: WarpChoice
    time: int | None
    alone: bool = False


@dataclass(frozen=True)
class Warped:
    """The target's labels under one warp, with the evidence of all of them. `view` and `rows` are as given."""

    setting: Setting
    warp: Warp
    view: View
    rows: Rows
    scaling: Scaling

    @classmethod
    def best(cls, setting: Setting, view: View, rows: Rows) -> Warped:
        """Under the sources' power, unless the labels are clearly more probable under another."""
        lowest, scaling = float(setting.sources.labels(view).min()), Scaling.fit(rows, setting.reference)
        powers: list[WarpChoice] = [setting.warp if rows.y.min() >= 0 else False]
        if powers == ["auto"]:
            usual = 1.0 if setting.alone or setting.sources.power is None else setting.sources.power
            others = (1.0, 0.0) if len(rows) > OTHER_POWER else ()  # a label hardly gives a nat
            near = [usual, *(power for power in others if abs(power - usual) > _SAME_POWER)]
            powers = [False if power == 1 and lowest < 0 else power for power in near]
        labels = torch.cat([rows.y, setting.sources.labels(view)] if lowest >= 0 else [rows.y])
        together = Rows.of_one_task(labels[:, None], labels, torch.ones_like(labels))
        warps = [Units(together, 1, float(labels.min()), power).warp(None) for power in powers]
        found = [cls(setting, replace(w, centre=0 * w.centre, scale=w.scale**0), view, rows, scaling) for w in warps]
        return max(found, key=lambda one: one.log_evidence + OTHER_POWER * (one is found[0]))

    def bent(self, view: View) -> View:
        """With the sources' predictions on the labels' scale, if they can be."""
        return view if self._source_warp is None else view.bent(self._source_warp)

    @cached_property
    def _source_warp(self) -> Warp | None:
        return self.warp if self.warp.power is not None and self.setting.sources.labels(self.view).min() >= 0 else None

    @cached_property
    def evidence(self) -> Evidence:
        view, rows = self.bent(self.view), self.rows.labelled(self.warp(self.rows.y, self.rows.task))
        profile = self.setting.sources.profile(view, rows.y, self._source_warp)
        labels = self.setting.sources.labels(self.view)
        return Evidence(view, rows, profile, self.scaling, self.setting.alone, 2 * len(labels.unique()) < len(labels))

    @cached_property
    def judging(self) -> Tensor:
        """The positions of the rows that `Evidence.thinned` keeps."""
        return thinned(len(self.rows), MOST_LABELS, self.rows.y.device)

    @cached_property
    def log_evidence(self) -> float:
        """Of those labels, in the user's units."""
        slopes = self.warp.log_slope(self.rows.y, self.rows.task)[self.judging]
        return self.evidence.thinned.log_evidence + float(slopes.sum())

    def scores(self, view: View, rows: Rows, kept: Tensor) -> Tensor:
        """Held-out residuals over their standard deviations, for rows of which this model has the `kept` ones."""
        evidence, view = self.evidence.thinned, self.bent(view)
        average = Average.fit(evidence)
        spread, own = Spread.of(average, evidence), kept.nonzero()[self.judging, 0]
        scores, others = torch.zeros_like(rows.y), torch.ones_like(kept).index_fill(0, own, False).nonzero()[:, 0]
        for part in others.split(MOST_LABELS) if len(others) else ():
            residual = self.warp(rows.y[part], rows.task[part]) - average.mean(evidence, view[part]).total
            scores[part] = residual / spread.variance(view[part]).sqrt()
        return scores.index_put((own,), spread.held_out_scores())
