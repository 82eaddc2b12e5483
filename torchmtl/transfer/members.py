"""The prior over how a target relates to a source, as a fixed quasi-random sample of models, the *members*.

A member is y = μ·f(x) + σ·g(x) + noise, where g is a Gaussian process whose kernel is a weighted sum of `components`
and σ² has an inverse-gamma prior. There are three families:

- *close*: the target is in the source's units, and differs from it by a level, a slope, or smooth changes of both;
- *rescaled*: it follows the source in any units and with either sign;
- *alone*: it does not follow the source, though the same features may matter.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from torchmtl.transfer import components as c

FLAT = 1e3  # the variance of a level about which nothing is known


class Members(NamedTuple):
    """One row per member.

    Attributes:
        amplitudes: The variance of each component.
        noise: The noise variance; for a close member, as a multiple of the source's.
        slope: μ.
        close: Whether variances are in units of the source's labels. Otherwise they are in the target's own.
        flat: Whether nothing is known of the level.
        alone: Whether nothing of the source is used.
    """

    amplitudes: Tensor
    noise: Tensor
    slope: Tensor
    close: Tensor
    flat: Tensor
    alone: Tensor


@lru_cache(maxsize=16)
def prior_members(count: int, device: torch.device) -> Members:
    with torch.inference_mode(False):
        draws = torch.quasirandom.SobolEngine(16, scramble=True, seed=0).draw(count, dtype=torch.float64)
        return Members(*(part.to(device) for part in _from_uniform(draws.clamp(1e-4, 1 - 1e-4))))


def _from_uniform(draws: Tensor) -> Members:
    family, shape, u_noise, u_curve, u_line, u_slope, u_vary, geometry, u_level, u_mean, u_link, u_mix, kind, *_ = (
        draws.T
    )
    close, unrelated = family < 0.6, family > 1 - 0.2
    borrows = geometry < 0.5
    amplitudes, rows = draws.new_zeros(len(draws), c.COUNT), torch.arange(len(draws), device=draws.device)

    def either(u: Tensor, name: str, near: tuple[float, float], free: tuple[float, float]) -> Tensor:
        return torch.where(close, _variance(u, near[0], near[1]), _variance(u, free[0], free[1]))

    curve = torch.where(borrows, _pick(shape, c.BORROWED), _pick(shape, c.PLAIN))
    amplitudes[rows, curve] = either(u_curve, "curve", (0.2, 0.7), (0.4, 0.7))
    amplitudes[rows, torch.where(borrows, c.BORROWED_LINEAR, c.LINEAR)] = either(u_line, "line", (0.2, 0.7), (0.4, 0.7))
    amplitudes[:, c.SLOPE] = either(u_slope, "slope", (0.2, 0.5), (1.0, 0.7))
    amplitudes[:, c.MIXTURE] = either(u_mix, "mix", (0.5, 0.7), (1.0, 0.7))
    amplitudes[:, c.LINK] = either(u_link, "link", (0.03, 0.9), (0.1, 0.9))
    amplitudes[rows, _pick(kind, c.VARYING)] = either(u_vary, "vary", (0.05, 0.7), (0.05, 0.7))
    amplitudes[unrelated, c.SLOPE :] = 0
    noise = either(u_noise, "noise", (1.0, 0.2), (0.4, 0.7))
    total = torch.where(close, 1, amplitudes.sum(1) - amplitudes[:, c.MIXTURE] + noise)
    amplitudes, flat = amplitudes / total[:, None], ~close | (u_level > 0.8)
    amplitudes[:, c.LEVEL] = torch.where(flat, FLAT, _variance(u_level / 0.8, 0.3, 0.6))
    slope = close * (u_mean * 2 + 0.5).clamp_max(1)
    return Members(amplitudes, noise / total, slope, close, flat, unrelated & ~borrows)


def _variance(u: Tensor, median: float, spread: float) -> Tensor:
    """The square of a log-logistic deviation with this median."""
    return (median * (spread * u.logit(1e-4)).exp()).square()


def _pick(u: Tensor, positions: range) -> Tensor:
    return positions.start + (u * len(positions)).long()
