"""The search for the best form of the model: a first fit, then each extension that a test of its residuals suggests."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchmtl.gp.blocks import Block
from torchmtl.gp.clusters import missed_loadings
from torchmtl.gp.form import Form
from torchmtl.gp.model import Parts
from torchmtl.gp.objective import DefaultEvidence, Evidence
from torchmtl.gp.subsample import coarse_blocks
from torchmtl.gp.texture import missed_texture
from torchmtl.gp.units import Units

COARSE_ROWS = 375  # blocks of twice this size are first tuned in pieces of this size
MARGIN = 4.0  # nats of evidence that an extension must gain
_OPENING = 4  # steps before the prior is revised


@dataclass(frozen=True)
class Search:
    """Over models of `blocks`, whose task ids are positions in `tasks`.

    Attributes:
        descend: Minimises an objective in at most the given number of steps.
    """

    blocks: list[Block]
    tasks: Tensor
    units: Units
    descend: Callable[[Evidence, int], None]

    def first_fit(self, form: Form, parts: Parts) -> Evidence:
        prior, blocks = form.prior(self.tasks), self.blocks
        if parts:
            return self._settle(Evidence(prior, blocks, self.units, form.layout, parts))
        wide = form.layout.is_wide(sum(map(len, blocks)))
        coarse = coarse_blocks(blocks, COARSE_ROWS) if len(blocks[0]) > 2 * COARSE_ROWS and not wide else blocks

        def attempt(noise: float, name: str, shift: float) -> DefaultEvidence:
            evidence = DefaultEvidence(prior, coarse, self.units, form.layout)
            evidence.coefficients.data = prior.shifted({"noise": noise} | {f"{p}.{name}": shift for p in form.parts})
            evidence.precision = prior.precision(tie_features=wide)
            self.descend(evidence, 15 if wide else _OPENING)
            return evidence

        # The likelihood has rival optima, in which fine structure is taken for noise.
        attempts = [attempt(0, "scales", 0)]
        if wide:  # the signal may lie in directions of little variance, as in spectra
            attempts.append(attempt(-3, "slopes", 7))
        elif 0 < form.layout.smooth <= 3 and attempts[0].model().noise.mean() > 0.25:
            attempts.append(attempt(0, "scales", 2.5))
        best = start = min(attempts, key=lambda evidence: evidence().item())
        if wide or coarse is not blocks:
            best = DefaultEvidence(prior, blocks, self.units, form.layout)
            best.coefficients.data = start.coefficients.data.clone()
        if wide:  # with so many features, a relevance for each must earn its place, under a prior that stays put
            self.descend(best, _OPENING)
            return best if self._beats(best, start, adapt=False) else start
        return self._settle(best)

    def sharpen(self, form: Form, best: Evidence) -> tuple[Form, Evidence]:
        """Start again with a short length-scale in one column, in the shared part or the offsets."""
        if best.parts or not (found := missed_texture(best, form.layout.smooth)):
            return form, best
        attempts = []
        for part in form.parts:
            sharper = replace(form, sharp=(part, *found))
            attempts.append((sharper, DefaultEvidence(sharper.prior(self.tasks), self.blocks, self.units, form.layout)))
            self.descend(attempts[-1][1], _OPENING)
        sharper, evidence = min(attempts, key=lambda attempt: attempt[1]().item())
        return (sharper, evidence) if self._beats(evidence, best) else (form, best)

    def widen(self, form: Form, best: Evidence) -> tuple[Form, Evidence]:
        """Add loadings, for reversed tasks or clusters of tasks."""
        for _ in range(2 if len(form.parts) > 1 and len(form.members) > 1 else 0):
            columns = missed_loadings(best, form.membership(self.tasks))
            if not columns.shape[1]:
                break
            x, bigger = self.blocks[0].points.x, replace(form, rank=form.rank + columns.shape[1], loaded=form.members)
            shared, own = (m.diagonal().mean() * k.diagonal(x).mean() for k, m in best.model().covariance().terms[:2])
            prior, parts = bigger.prior(self.tasks), copy.deepcopy(dict(best.parts.items()))
            wider = (
                Evidence(prior, self.blocks, self.units, form.layout, parts)
                if parts
                else DefaultEvidence(prior, self.blocks, self.units, form.layout)
            )
            start = (own / shared).sqrt().clamp(0.1, 2) / 2 * columns.T.flatten()
            wider.coefficients.data = torch.cat([self._carried(form, bigger, best), start])
            if not parts:
                self.descend(wider, _OPENING)
            if not self._beats(wider, best):
                break
            form, best = bigger, wider
        return form, best

    def _carried(self, form: Form, bigger: Form, best: Evidence) -> Tensor:
        """The coefficients of `best`, with zeros for the first loadings that only `bigger` tunes. Those come last."""
        common, loadings = best.coefficients.data.tensor_split([len(best.coefficients) - len(form.loaded)])
        return torch.cat(
            [
                common,
                loadings.new_zeros(len(bigger.loaded)).masked_scatter(torch.isin(bigger.loaded, form.loaded), loadings),
            ]
        )

    def _beats(self, rival: Evidence, best: Evidence, *, adapt: bool = True) -> bool:
        return bool(self._settle(rival, adapt=adapt).cost() < best.cost() - MARGIN)

    def _settle(self, evidence: Evidence, *, adapt: bool = True) -> Evidence:
        if adapt and isinstance(evidence, DefaultEvidence):
            evidence.adapt_prior()
        self.descend(evidence, 30 if isinstance(evidence, DefaultEvidence) else 100)
        return evidence
