"""From rows to the matrices of conditional distribution matching, with its settings chosen in closed form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmtl.kernels.inputs import Inputs, inputs_from_state, inputs_state, stack
from torchmtl.rows import Rows
from torchmtl.solvers.dense import DensePosterior
from torchmtl.solvers.linalg import cholesky_solve
from torchmtl.transfer.papers.matching import Matching
from torchmtl.transfer.papers.ridge import for_tuning, held_out, least, ridge_problem
from torchmtl.transfer.papers.similarity import KernelChoice, Similarity

PENALTIES = (1e2, 1e1, 1.0, 1e-1, 1e-2, 1e-3, 1e-4)


@dataclass(frozen=True)
class Smooth:
    """The functions R(x)·v = k(x, X)(K + λ_R I)⁻¹v for v among the leading eigenvectors of K."""

    kernel: Similarity
    landmarks: Inputs
    mixing: Tensor

    @classmethod
    def on(cls, kernel: Similarity, rows: Rows, ridge: float) -> Smooth:
        landmarks, projection = kernel.basis(rows.x)
        features = kernel.gram(landmarks, rows.x).T @ projection * rows.weight.sqrt()[:, None]
        _, roots, turn = torch.linalg.svd(features, full_matrices=False)
        return cls(kernel, landmarks, projection @ turn.T * (roots / (roots.square() + ridge)))

    def __call__(self, x: Inputs) -> Tensor:
        return self.kernel.gram(self.landmarks, x).T @ self.mixing

    def state(self) -> dict[str, Any]:
        return {"kernel": self.kernel.state, "landmarks": inputs_state(self.landmarks), "mixing": self.mixing}

    @classmethod
    def restore(cls, choice: KernelChoice, state: dict[str, Any]) -> Smooth:
        return cls(Similarity(choice, state["kernel"]), inputs_from_state(state["landmarks"]), state["mixing"])


class Setup(NamedTuple):
    """A `Matching` with its settings. A standardised label z stands for `centre` + `unit`·z on the target."""

    matching: Matching
    smooth: Smooth
    penalty: float
    centre: Tensor
    unit: float
    error: float  # the leave-one-out mean squared error at the target rows


@dataclass(frozen=True)
class Sides:
    """The source and the target under one kernel and ridge."""

    kernel: Similarity
    ridge: float
    source: Rows
    target: Rows

    @property
    def source_unit(self) -> float:
        return self.source.deviation().item() or self.target.deviation().item() or 1.0

    def pointwise(self, smooths: Sequence[Smooth], penalty: float | None) -> Setup:
        """Match Hz to the target labels. If the penalty is tuned, so is whether the two sides share their units."""
        u, smoother, _ = self._source_side()
        target, penalties = self.target, PENALTIES if penalty is None else (penalty,)
        units = [self.source_unit]
        if penalty is None and len(target) > 2 and not 1 / 3 < target.deviation() / units[0] < 3:
            units.append(target.deviation().item() or 1e-12 * units[0])
        root = target.weight.sqrt()
        plain = Matching(u, target.y, smoother * root[:, None], torch.diag(root), smoother, None)
        bases = [smooth(self.source.x) for smooth in smooths]
        slopes = [replace(plain, basis=basis).through(smoother) for basis in bases]
        gaps = [target.y - unit * (smoother @ u) for unit in units]
        errors = torch.stack([torch.stack([_errors(s, target.labelled(g), penalties) for s in slopes]) for g in gaps])
        unit, kernel, position = least(errors)
        centre = target.mean(gaps[unit])
        matching = replace(plain, t=(target.y - centre) / units[unit], basis=bases[kernel])
        error = errors[unit, kernel, position].item()
        return Setup(matching, smooths[kernel], penalties[position], centre, units[unit], error)

    def printed(self, smooth: Smooth, penalty: float | None) -> Setup:
        """Match the two fitted functions in the kernel's own norm, with a free w and b at every source row."""
        u, smoother, factor = self._source_side()
        target, unit, penalties = self.target, self.source_unit, PENALTIES if penalty is None else (penalty,)
        landmarks, projection = self.kernel.basis(stack(self.source.x, target.x))
        of_source, of_target = (self.kernel.gram(landmarks, side.x).T @ projection for side in (self.source, target))
        inverse = torch.cholesky_inverse(self._factor(target))
        centre = target.mean(target.y)
        t = (target.y - centre) / unit
        matching = Matching(u, t, cholesky_solve(factor, of_source).T, of_target.T @ inverse, smoother, None)
        # Row i of `dual` is the target's fit without label i, which is centred on the other labels.
        others = target.others_mean(t)
        dual = (t - others[:, None]) @ inverse
        dual = dual - (dual.diagonal() / inverse.diagonal())[:, None] * inverse
        slopes, start = matching.through(smoother), others + smoother @ u
        fits = torch.stack([(matching.solve(dual @ of_target, [p])[0] * slopes).sum(1) + start for p in penalties])
        errors = target.mean((fits - t).square()) * unit**2
        (position,) = least(errors)
        return Setup(matching, smooth, penalties[position], centre, unit, errors[position].item())

    def _factor(self, rows: Rows) -> Tensor:
        return DensePosterior(ridge_problem(self.kernel, self.ridge, rows)).factor

    def _source_side(self) -> tuple[Tensor, Tensor, Tensor]:
        """The standardised labels, H = K_ts(K_ss + ρI)⁻¹, and the Cholesky factor of K_ss + ρI."""
        source, factor = self.source, self._factor(self.source)
        smoother = cholesky_solve(factor, self.kernel.gram(source.x, self.target.x)).T
        return (source.y - source.mean(source.y)) / self.source_unit, smoother, factor


def _errors(slopes: Tensor, gaps: Rows, penalties: Sequence[float]) -> Tensor:
    rows = for_tuning(replace(gaps, x=slopes))
    assert isinstance(rows.x, Tensor)
    return rows.mean(held_out(rows.x @ rows.x.T, rows, penalties).square())
