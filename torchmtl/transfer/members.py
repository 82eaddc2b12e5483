"""The prior over how a target relates to a source, as a fixed quasi-random sample of models, the *members*.

A member is y = μ·f(x) + σ·g(x) + σ·noise, where g is a Gaussian process whose kernel is a weighted sum of `components`
and σ² has an inverse-gamma prior. There are three families:

- *close* (60%): the target is in the source's units, and differs from it by a level, a slope or smooth changes;
- *rescaled* (20%): it follows the source in any units and with either sign;
- *unrelated* (20%): it does not follow the source, though the same features may matter.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchmtl.transfer import components as c

FLAT = 1e3  # the variance of a level about which nothing is known

# Deviations are log-logistic. Each has a (median, spread) among close members, and another among the rest.
_DEVIATIONS = {
    "noise": ((1.0, 0.2), (0.4, 0.7)),
    "curve": ((0.2, 0.7), (0.4, 0.7)),
    "line": ((0.2, 0.7), (0.4, 0.7)),
    "slope": ((0.2, 0.5), (1.0, 0.7)),
    "varying": ((0.05, 0.7), (0.05, 0.7)),
    "link": ((0.03, 0.9), (0.1, 0.9)),
    "mixture": ((0.5, 0.7), (1.0, 0.7)),
    "level": ((0.3, 0.6), (1.0, 0.0)),
}


class Members(NamedTuple):
    """One row per member.

    Attributes:
        amplitudes: The variance of each component.
        noise, noise_power: The noise variance is `noise` times the source's share of noise to this power.
        slope: μ.
        close: Whether variances are in units of the source's labels. Otherwise they are in the target's own.
        flat: Whether nothing is known of the level.
    """

    amplitudes: Tensor
    noise: Tensor
    noise_power: Tensor
    slope: Tensor
    close: Tensor
    flat: Tensor


@lru_cache(maxsize=32)
def prior_sample(count: int, alone: bool, device: torch.device) -> tuple[Tensor, Members]:
    """`count` draws, and their members. With `alone`, all are unrelated and take nothing from the source."""
    with torch.inference_mode(False):
        draws = _sobol(count, 6 + len(_DEVIATIONS)).logit().to(device)
        return draws, from_draws(draws, alone)


def neighbours(draws: Tensor, each: int, seed: int) -> tuple[Tensor, Tensor]:
    """`each` draws near every one given, of the same kinds; and the log of their prior density over their parent's."""
    parents, generator = draws.repeat_interleave(each, 0), torch.Generator().manual_seed(seed)
    steps = torch.randn(len(parents), len(_DEVIATIONS), dtype=draws.dtype, device="cpu", generator=generator)
    moved = parents + nn.functional.pad(steps.to(draws.device), (3, 3))
    return moved, 2 * ((parents / 2).cosh() / (moved / 2).cosh()).log().sum(1)


def _sobol(count: int, width: int) -> Tensor:
    with torch.device("cpu"):
        engine = torch.quasirandom.SobolEngine(width, scramble=True, seed=0)
        return engine.draw(count, dtype=torch.float64).clamp(1e-6, 1 - 1e-6)


def from_draws(draws: Tensor, alone: bool) -> Members:
    """The members for rows of independent standard logistic numbers."""
    (family, shape, geometry), (kind, known, kept) = draws[:, :3].sigmoid().T, draws[:, -3:].sigmoid().T
    close, unrelated, borrows = (family < 0.6) & (not alone), (family > 0.8) | alone, (geometry < 0.5) & (not alone)
    medians, spreads = draws.new_tensor(list(_DEVIATIONS.values())).permute(2, 1, 0)[:, (~close).long()]
    variance = dict(zip(_DEVIATIONS, (medians * (spreads * draws[:, 3:-3]).exp()).square().T, strict=True))
    amplitudes, rows = draws.new_zeros(len(draws), c.COUNT), torch.arange(len(draws), device=draws.device)
    amplitudes[rows, torch.where(borrows, _pick(shape, c.BORROWED), _pick(shape, c.PLAIN))] = variance["curve"]
    amplitudes[rows, torch.where(borrows, c.BORROWED_LINEAR, c.LINEAR)] = variance["line"]
    amplitudes[rows, _pick(kind, c.VARYING)] = variance["varying"]
    amplitudes[:, c.SLOPE], amplitudes[:, c.LINK] = variance["slope"], variance["link"]
    total = torch.where(close, 1, amplitudes[:, : c.SLOPE].sum(1) + variance["noise"] + ~unrelated * variance["slope"])
    amplitudes[:, c.MIXTURE] = variance["mixture"]
    amplitudes[:, c.DOUBT] = torch.where(close, 1, variance["slope"]) * (kept > 0.3)
    amplitudes[unrelated, c.DOUBT :] = 0
    amplitudes, flat = amplitudes / total[:, None], ~close | (known > 0.8)
    amplitudes[:, c.LEVEL] = torch.where(flat, FLAT, variance["level"])
    # A rescaled target is likely to be quiet if its source is. A source with a fifth of noise changes nothing.
    power = torch.where(close, 1, 0.5 * (borrows | ~unrelated).double())
    noise = variance["noise"] / total / torch.where(close, 1, 0.2**power)
    return Members(amplitudes, noise, power, close * (0.5 + 2 * kept).clamp_max(1), close, flat)


def _pick(u: Tensor, positions: range) -> Tensor:
    return positions.start + (u * len(positions)).long()
