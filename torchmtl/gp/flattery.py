"""How much tuning flatters a model's residuals, where it has too many hyperparameters for a formula to tell."""

from __future__ import annotations

from dataclasses import replace

from torchmtl.gp.model import Tuned
from torchmtl.gp.solution import Solution
from torchmtl.gp.tuning import Tuner
from torchmtl.rows import Rows
from torchmtl.validation.holdout import Split

TRUSTED_WIDENING = 1.1  # beyond it, the formula falls short if there are many features
_FEWEST_ROWS = 15  # of the one fold that is held out


def tune_and_check(tuner: Tuner, rows: Rows, solver: str) -> Tuned:
    """Where the formula is not to be trusted, compare some rows' residuals with those under a tuning without them."""
    tuned = tuner.tune(rows)
    if tuned.widening.min() <= TRUSTED_WIDENING or not tuner.layout.is_wide(len(rows)):
        return tuned
    if (held := Split.by_row(rows).fold == 0).sum() < _FEWEST_ROWS:
        return tuned
    other = replace(tuner, logger=None).tune(rows.trusted(~held), float(rows.y.min()))
    seen, unseen = (
        (Solution.of(one, rows, solver).left_out.residual * one.warp.scale[rows.task] / tuned.warp.scale[rows.task])[
            held
        ]
        for one in (tuned, other)
    )
    ratio = (unseen.abs().sum() / seen.abs().sum()).nan_to_num(1.0, 1.0)
    return replace(tuned, widening=tuned.widening * (ratio / tuned.widening.min()).clamp_min(1))
