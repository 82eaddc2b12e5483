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
from torch import Tensor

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
def prior_members(count: int, alone: bool, device: torch.device) -> Members:
    """`count` members. With `alone`, all are unrelated and take nothing from the source."""
    with torch.inference_mode(False), torch.device("cpu"):
        engine = torch.quasirandom.SobolEngine(6 + len(_DEVIATIONS), scramble=True, seed=0)
        members = _from_uniform(engine.draw(count, dtype=torch.float64).clamp(1e-4, 1 - 1e-4), alone)
        return Members(*(part.to(device) for part in members))


def _from_uniform(draws: Tensor, alone: bool) -> Members:
    family, shape, geometry, *sizes, kind, known, kept = draws.T
    close, unrelated, borrows = (family < 0.6) & (not alone), (family > 0.8) | alone, (geometry < 0.5) & (not alone)
    variance = {
        name: torch.where(close, *(median * (spread * u.logit()).exp() for median, spread in priors)).square()
        for u, (name, priors) in zip(sizes, _DEVIATIONS.items(), strict=True)
    }
    amplitudes, rows = draws.new_zeros(len(draws), c.COUNT), torch.arange(len(draws))
    amplitudes[rows, torch.where(borrows, _pick(shape, c.BORROWED), _pick(shape, c.PLAIN))] = variance["curve"]
    amplitudes[rows, torch.where(borrows, c.BORROWED_LINEAR, c.LINEAR)] = variance["line"]
    amplitudes[rows, _pick(kind, c.VARYING)] = variance["varying"]
    amplitudes[:, c.SLOPE], amplitudes[:, c.LINK] = variance["slope"], variance["link"]
    total = torch.where(close, 1, amplitudes[:, : c.SLOPE].sum(1) + variance["noise"] + ~unrelated * variance["slope"])
    amplitudes[:, c.MIXTURE] = variance["mixture"]
    amplitudes[unrelated, c.SLOPE :] = 0
    amplitudes, flat = amplitudes / total[:, None], ~close | (known > 0.8)
    amplitudes[:, c.LEVEL] = torch.where(flat, FLAT, variance["level"])
    # A rescaled target is likely to be quiet if its source is. A source with a fifth of noise changes nothing.
    power = torch.where(close, 1, 0.5 * (borrows | ~unrelated).double())
    noise = variance["noise"] / total / torch.where(close, 1, 0.2**power)
    return Members(amplitudes, noise, power, close * (0.5 + 2 * kept).clamp_max(1), close, flat)


def _pick(u: Tensor, positions: range) -> Tensor:
    return positions.start + (u * len(positions)).long()
