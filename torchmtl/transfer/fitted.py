"""A fit of `TransferRegressor`, apart from the `nn.Module` that holds it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmtl.gp.warp import WarpChoice
from torchmtl.kernels.inputs import inputs_from_state, inputs_state
from torchmtl.rows import Rows
from torchmtl.transfer.adapted import Adapted
from torchmtl.transfer.sources import ForeignSource, OurSources
from torchmtl.transfer.view import View
from torchmtl.transfer.warped import Setting, Warped
from torchmtl.validation.outliers import Verdict, without_gross_errors


class FittedTransfer(NamedTuple):
    """`state["trust"]` has an entry for each distinct labelled row. `adapted` has those for which it is not 0."""

    setting: Setting
    adapted: Adapted
    state: dict[str, Any]

    @classmethod
    def learn(
        cls,
        setting: Setting,
        view: View,
        rows: Rows,
        groups: Tensor | None,
        keep_outliers: bool,
        earlier: Adapted | None = None,
    ) -> FittedTransfer:
        """From the rows as given. The caller adds what it knows of them to `state`, and completes its "weighing".

        An `earlier` model that has tuned parts lends them, its warp and its scales.
        """
        rows, place = rows.distinct()
        first = place.new_empty(len(rows)).scatter_(0, place, torch.arange(len(place), device=place.device))
        factor = 1.0 if earlier else 1 / float(rows.weight.median())
        view, rows = view[first], rows.reweighted(torch.full_like(rows.y, factor))

        def fit(kept: Tensor) -> Warped:
            seen, sound = view[kept.nonzero()[:, 0]], rows.trusted(kept)
            return replace(earlier.warped, view=seen, rows=sound) if earlier else Warped.best(setting, seen, sound)

        def judge(warped: Warped, kept: Tensor) -> Verdict:
            scores = warped.scores(view, rows, kept)
            return Verdict.of(rows, scores, scores)

        warped, sound = without_gross_errors(rows, fit, None if keep_outliers else judge)
        adapted = Adapted.fit(warped, None if groups is None else groups[first][sound], earlier)
        state = {
            "sources": setting.sources.state,
            "reference": inputs_state(setting.reference),
            "time": setting.time,
            "target": adapted.state(),
            "place": place,
            "weighing": [factor],
            "trust": sound.to(rows.y),
        }
        return cls(setting, adapted, state)

    @classmethod
    def restore(cls, sources: OurSources | ForeignSource, warp: WarpChoice, state: dict[str, Any]) -> FittedTransfer:
        setting = Setting(sources, inputs_from_state(state["reference"]), warp, state["time"])
        return cls(setting, Adapted.from_state(state["target"], setting), state)

    def saved(self) -> dict[str, Any]:
        """`state` with the calibrations, so that a loaded model has nothing to work out."""
        return self.state | {"sources": self.sources.saved(), "target": self.adapted.state(calibrated=True)}

    @property
    def sources(self) -> OurSources | ForeignSource:
        return self.setting.sources

    @property
    def outliers(self) -> Tensor:
        return self.state["index"][self.state["trust"][self.state["place"]] < 1]

    @property
    def time_name(self) -> str | None:
        return None if self.setting.time is None else self.sources.schema.names[self.setting.time]

    def source_weights(self) -> dict[str | int, float]:
        shares = self.adapted.source_shares().tolist()
        return dict(zip(self.sources.names(len(shares)), shares, strict=True))
