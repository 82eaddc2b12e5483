"""Whether a claim held, judged on paired repeats."""

from __future__ import annotations

from typing import NamedTuple

import pandas as pd
from scipy.stats import wilcoxon

LEVEL = 0.05


class Claim(NamedTuple):
    """A statement, with the verdict "held", "failed" or "unclear" and the figures behind it."""

    says: str
    verdict: str
    evidence: str

    @classmethod
    def of(cls, says: str, held: bool, evidence: str) -> Claim:
        return cls(says, "held" if held else "failed", evidence)


def scores(results: pd.DataFrame, panel: str, method: str) -> pd.Series:
    """A method's value in each repeat, averaged along the panel's x axis."""
    return results[(results["panel"] == panel) & (results["method"] == method)].groupby("repeat")["value"].mean()


def lower(says: str, ours: pd.Series, theirs: pd.Series) -> Claim:
    """Held or failed if a signed-rank test finds a difference and the means agree with it; otherwise unclear."""
    difference, verdict = ours - theirs, "unclear"
    if difference.any():
        side = "less" if difference.mean() < 0 else "greater"
        if wilcoxon(difference, alternative=side).pvalue < LEVEL / 2:
            verdict = "held" if side == "less" else "failed"
    wins = f"lower in {(difference < 0).sum()} of {len(difference)} repeats"
    return Claim(says, verdict, f"{ours.mean():.3g} against {theirs.mean():.3g}, {wins}")


def beats(results: pd.DataFrame, panel: str, method: str, rival: str) -> Claim:
    return lower(f"{panel}: {method} beats {rival}", scores(results, panel, method), scores(results, panel, rival))
