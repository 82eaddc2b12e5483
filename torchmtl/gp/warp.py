"""The map from labels to the latent scale, on which the model is Gaussian and its priors are stated."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

_NO_POWER = 1e-6  # stands in for a power of 0, the logarithm
POWERS = (0.0, 2.0)  # that a user may fix

WarpChoice: TypeAlias = Literal["auto", False] | float


def check_warp(warp: Any) -> WarpChoice:
    if warp is False or warp is None:
        return False
    if isinstance(warp, str) and warp == "auto":
        return "auto"
    if warp is True or not isinstance(warp, Real) or not POWERS[0] <= float(warp) <= POWERS[1]:
        raise ValueError(
            f"warp must be 'auto', False, or a power from {POWERS[0]:g} to {POWERS[1]:g} such as 0 for the logarithm; "
            f"got {warp!r}."
        )
    return float(warp)


def check_labels(warp: WarpChoice, y: Tensor) -> None:
    if isinstance(warp, float) and y.min() < 0:
        raise ValueError(f"warp={warp:g} takes no negative labels, but one is {y.min():g}. Use warp='auto' or False.")


def require_taken(warp: Warp, y: Tensor, task: Tensor) -> None:
    if not (taken := warp.takes(y, task)).all():
        raise ValueError(
            f"A new label is {y[~taken][0]:g}, but the model's scale was learned from labels that were all higher, and "
            "has no place for it. Correct it or, if it is right, fit again on all the rows."
        )


@dataclass(frozen=True)
class Warp:
    """z = (g(y) - centre_t)/scale_t, where g is a Box-Cox power of y + shift_t or, without a `power`, the identity.

    g has the value `unit` and the slope 1 where y + shift is `unit`. Above `top`, beyond the labels, it goes on as a
    straight line, so that a trend on the latent scale does not explode. All but `power` have an entry for each task.
    """

    centre: Tensor
    scale: Tensor
    power: Tensor | None = None
    shift: Tensor | None = None
    unit: Tensor | None = None
    top: Tensor | None = None

    @property
    def exponent(self) -> float | None:
        """`power`, as a plain number."""
        return None if self.power is None else float(self.power)

    def __call__(self, y: Tensor, task: Tensor) -> Tensor:
        return (self.bend(y, task) - self.centre[task]) / self.scale[task]

    def bend(self, y: Tensor, task: Tensor) -> Tensor:
        """g(y)."""
        if self.power is None:
            return y
        power, shift, unit, top = self._at(task)
        inside = torch.minimum(y, top)
        log = ((inside + shift) / unit).log()
        return unit * (1 + (power * log).expm1() / power) + (y - inside) * ((power - 1) * log).exp()

    def log_slope(self, y: Tensor, task: Tensor) -> Tensor:
        """log dz/dy."""
        if self.power is None:
            return -self.scale[task].log()
        power, shift, unit, top = self._at(task)
        return (power - 1) * ((torch.minimum(y, top) + shift) / unit).log() - self.scale[task].log()

    def inverse(self, z: Tensor, task: Tensor) -> Tensor:
        """The labels, for `z` of shape (..., len(task)). With a power, they are never negative."""
        return self.unbend(self.centre[task] + self.scale[task] * z, task)

    def unbend(self, bent: Tensor, task: Tensor) -> Tensor:
        if self.power is None:
            return bent
        power, shift, unit, top = self._at(task)
        inside = torch.minimum(bent, self.bend(top, task))
        log = (power * (inside / unit - 1)).clamp_min(torch.finfo(bent.dtype).eps - 1).log1p() / power
        return (unit * log.exp() - shift).clamp_min(0) + (bent - inside) * ((top + shift) / unit) ** (1 - power)

    def takes(self, y: Tensor, task: Tensor) -> Tensor:
        """Whether each label has a place on the latent scale."""
        return y.isfinite() if self.shift is None else (y >= 0) & (y + self.shift[task] > 0)

    def of_tasks(self, tasks: Tensor) -> Warp:
        """The warp whose tasks are copies of those."""
        return Warp(**{name: v if v is None or name == "power" else v[tasks] for name, v in vars(self).items()})

    def _at(self, task: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        assert self.power is not None and self.shift is not None and self.unit is not None and self.top is not None
        power = self.power + (self.power.abs() < _NO_POWER) * (_NO_POWER - self.power.detach())
        return power, self.shift[task], self.unit[task], self.top[task]

    def state(self) -> dict[str, Any]:
        return dict(vars(self))
