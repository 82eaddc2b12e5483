"""The whole model of a target: its labels' warp, the `Target` on that scale, and the sources' model of a newcomer."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchmtl.gp.predictive import Predictive
from torchmtl.gp.warp import Warp
from torchmtl.kernels.inputs import dense_part, stack
from torchmtl.multitask.unknowns import Unknowns
from torchmtl.rows import Rows
from torchmtl.transfer.components import Scaling
from torchmtl.transfer.domains import points
from torchmtl.transfer.evidence import MOST_LABELS
from torchmtl.transfer.newcomer import Newcomer
from torchmtl.transfer.sources import OurSources
from torchmtl.transfer.target import Target
from torchmtl.transfer.view import View
from torchmtl.transfer.warped import Setting, Warped
from torchmtl.validation.departure import unlike_others
from torchmtl.validation.distribution import Between, Distribution, Joint

_UNIT_CHARGE = 2.0  # nats: the log of the range of log units that a target might have
NEGLIGIBLE = 1e-3  # a newcomer's model with a smaller share is left out


@dataclass(frozen=True)
class Adapted:
    """`target` and `newcomer`, weighed by how probable each makes the labels. `share` is the newcomer's."""

    warped: Warped
    target: Target
    newcomer: Newcomer | None
    share: float

    @classmethod
    def fit(cls, warped: Warped, groups: Tensor | None = None, earlier: Adapted | None = None) -> Adapted:
        """With an `earlier` one that has tuned models, nothing is tuned."""
        setting, rows, joint = warped.setting, warped.rows, warped.setting.sources.joint
        target = Target.fit(warped.evidence, setting.time, groups, earlier.target if earlier else None)
        if joint is None or setting.alone:
            return cls(warped, target, None, 0.0)
        tuned = (earlier.newcomer or joint).solution.tuned if earlier else None
        if (judged := Newcomer.fit(joint, rows[warped.judging], tuned)) is None:
            return cls(warped, target, None, 0.0)
        if (share := float(_log_weights(warped, judged).softmax(0)[1])) < NEGLIGIBLE:
            return cls(warped, target, None, 0.0)
        newcomer = judged if len(rows) <= MOST_LABELS else Newcomer.fit(joint, rows, tuned)
        return cls(warped, target, newcomer, 0.0 if newcomer is None else share)

    @property
    def log_evidence(self) -> float:
        """Of the labels that `Warped` judges by, in the user's units."""
        if self.newcomer is None or len(self.warped.rows) > MOST_LABELS:
            return self.warped.log_evidence
        return float(_log_weights(self.warped, self.newcomer).logsumexp(0))

    def distribution(self, view: View) -> Distribution:
        own = self._own(view, lambda: self._later(view))
        return own if self.newcomer is None else Between(own, self.newcomer.predictive(view.x), self.share)

    def joint(self, view: View, groups: Tensor) -> Joint:
        """The same for the rows together. What later times bring is taken to be one error, of a size for each row."""
        size = (later := self._later(view)).clamp_min(torch.finfo(view.doubt.dtype).tiny).sqrt()
        covariance = self.target.covariance(self.warped.bent(view), groups) + size * size[:, None]
        own = self._own(view, lambda: later).joint(covariance, points(view.x).task)
        return own if self.newcomer is None else own.blended(self.newcomer.together(view.x, groups), self.share)

    def _own(self, view: View, later: Callable[[], Tensor]) -> Predictive:
        bent, target = self.warped.bent(view), self.target
        return self._predictive(target.mean(bent), lambda: target.variance(bent) + self._unknown(view) + later())

    def left_out(self) -> Distribution:
        """Each of a few labels, from the others."""
        residual, variance = self.target.left_out
        own = self._predictive(self.target.evidence.rows.y - residual, lambda: variance)
        return own if self.newcomer is None else Between(own, self.newcomer.left_out(), self.share)

    def _predictive(self, centre: Tensor, variance: Any) -> Predictive:
        task, noise = torch.zeros_like(centre, dtype=torch.long), self.target.noise.expand_as(centre)
        return Predictive(self.warped.warp, task, centre, noise, variance, lambda: self.target.calibration)

    @property
    def ours(self) -> OurSources | None:
        """The sources, if they can be asked about encoded rows."""
        sources = self.warped.setting.sources
        return sources if isinstance(sources, OurSources) and sources.takes_encoded else None

    def _unknown(self, view: View) -> Tensor:
        """The variance that comes of unknown features."""
        return self._unknowns.variance(view.x) if self.ours else self._guessed(view)

    def _later(self, view: View) -> Tensor:
        """The variance that the labelled rows cannot show, from later times."""
        if self.ours is None or (model := self.ours.models[0]).encoding.time is None:
            return view.predictions.new_zeros(len(view))
        slopes = self.target.average.source_slopes(self.target.evidence)
        solution = model.solution
        task = int(model.rows.task.unique()[slopes.abs().argmax()])
        new, known = (
            solution.posterior.variance(points(model.encoding(x), task)) for x in (view.x, self.warped.view.x)
        )
        spread = (
            solution.posterior.problem.y[solution.rows.task == task].var(correction=0)
            + solution.tuned.model.noise[task]
        )
        return (new - known.mean()).clamp_min(0) * slopes.sum().square() / spread

    def _guessed(self, view: View) -> Tensor:
        """For a source that cannot be asked without a feature: what that explains of the labels, in a straight line."""
        x, rows = dense_part(self.warped.view.x), self.warped.evidence.rows
        centred = (x - x.nanmean(0)).nan_to_num(0.0)
        explained = (rows.mean(centred.T * rows.y).square() / rows.mean(centred.T.square())).nan_to_num(0.0)
        return dense_part(view.x).isnan().to(x) @ (explained * ~x.isnan().any(0))

    @cached_property
    def _unknowns(self) -> Unknowns:
        sources = self.ours
        assert sources is not None
        rows = points(stack(self.warped.view.x, sources.reference))
        return Unknowns(
            sources.schema, rows.x, rows.task, lambda x, _: self.target.mean(self.warped.bent(sources.view_encoded(x)))
        )

    def source_shares(self) -> Tensor:
        """Of the variation of the fit over the labelled rows, the share that follows each source."""
        shares = self.target.source_shares()
        return shares if self.newcomer is None else shares.lerp(self.newcomer.borrowed() / len(shares), self.share)

    def variation(self) -> Tensor:
        """The shares of the latent labels' variance that follow the sources, that are the target's own, and noise."""
        evidence, borrowed = self.target.evidence, self.source_shares().sum().clamp(0, 1)
        fit = evidence.rows.labelled(self.target.mean(evidence.view)).deviation().square()
        parts = torch.stack([borrowed, 1 - borrowed]).square()
        shares = torch.cat([fit * parts / parts.sum(), self.target.noise[None]])
        return shares / shares.sum()

    def state(self, *, calibrated: bool = False) -> dict[str, Any]:
        warped = self.warped
        return {
            "view": warped.view.state(),
            "y": warped.rows.y,
            "weight": warped.rows.weight,
            "scaling": vars(warped.scaling),
            "warp": warped.warp.state(),
            **self.target.state(calibrated=calibrated),
            "newcomer": self.newcomer and self.newcomer.state(calibrated=calibrated),
            "share": self.share,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], setting: Setting) -> Adapted:
        view, joint = View.from_state(state["view"]), setting.sources.joint
        rows = Rows.of_one_task(view.x, state["y"], state["weight"])
        warped = Warped(setting, Warp(**state["warp"]), view, rows, Scaling(**state["scaling"]))
        saved = state["newcomer"]
        newcomer = Newcomer.from_state(saved, joint, rows) if joint and saved else None
        return cls(warped, Target.from_state(state, warped.evidence), newcomer, state["share"])


def _log_weights(warped: Warped, newcomer: Newcomer) -> Tensor:
    """Of the two models. The more sources there are, the likelier it is that the next task is like them.

    The average may take its level and its unit from the labels themselves, which flatters it where they lie close
    together. It is charged for finding them among those of all tasks.
    """
    warp, rows = newcomer.solution.tuned.warp, newcomer.target
    unlike = unlike_others(len(newcomer.joint.rows.task.unique()))
    spread = float(warp(rows.y, rows.task).std(correction=0).clamp(max=1)) or 1.0
    logs = (
        math.log(unlike * spread) - _UNIT_CHARGE + warped.log_evidence,
        math.log(1 - unlike) + newcomer.log_evidence(),
    )
    return warped.rows.y.new_tensor(logs)
