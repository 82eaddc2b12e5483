"""How far updates have taken a model from the rows that it was tuned on."""

from __future__ import annotations

import warnings
from typing import NamedTuple

from torch import Tensor

SURPRISING = 3.0  # standard deviations
_MANY = (0.2, 5)  # a share of the new rows, and their least number


class Drift(NamedTuple):
    """Counts of rows.

    Attributes:
        tuned_on, added: Those of the fit, and of all updates since.
        surprising: Added ones whose label was far from its prediction.
        unseen: Added ones with a level of a category, or a text, that the fit had not seen.
    """

    tuned_on: int
    added: int = 0
    surprising: int = 0
    unseen: int = 0

    def after(self, scores: Tensor, unseen: Tensor) -> Drift:
        """With more rows: their residuals over their standard deviations, and a mask."""
        more = len(scores), int((scores.abs() > SURPRISING).sum()), int(unseen.sum())
        return Drift(self.tuned_on, *(count + new for count, new in zip(self[1:], more, strict=True)))

    @property
    def reason(self) -> str | None:
        """Why a fresh fit is due, if it is."""
        many, new = max(_MANY[0] * self.added, _MANY[1]), f"of the {self.added:,} added rows"
        reasons = {
            f"{self.unseen:,} {new} have a category or text that the fit had not seen": self.unseen >= many,
            f"{self.surprising:,} {new} were far from their predictions": self.surprising >= many,
            f"it was tuned on {self.tuned_on:,} rows, and {self.added:,} have been added": self.added >= self.tuned_on,
        }
        return next((f"A fresh fit is due: {why}." for why, holds in reasons.items() if holds), None)

    def warn_after(self, before: Drift) -> None:
        if self.reason and not before.reason:
            warnings.warn(self.reason, stacklevel=6)
