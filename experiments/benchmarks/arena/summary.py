"""What the arena prints: a line for each case, a summary for each use, and every failure."""

from __future__ import annotations

from typing import Any

import pandas as pd

from experiments.benchmarks.arena.product import NAME as PRODUCT
from experiments.benchmarks.arena.splits import USES
from experiments.benchmarks.scores import geometric_mean

LOW_COVERAGE = 0.75
_LINE = "{:16} {:8} {:>4} {:>6} {:>10} {:>6}  {:15} {:>8} {:>14} {:>7} {:>10}"
HEADING = _LINE.format(
    "table", "use", "seed", "rows", "RMSE", "ratio", "best peer", "coverage", "interval ratio", "seconds", "time ratio"
)
_FORMATS = {
    "RMSE ratio": "{:.3f}".format,
    "worst": "{:.2f}".format,
    "coverage": "{:.1%}".format,
    "at 50%": "{:.1%}".format,
    "at 99%": "{:.1%}".format,
    "interval ratio": "{:.3f}".format,
    "seconds": "{:.1f}".format,
    "time ratio": "{:.2f}".format,
}


def case_lines(results: pd.DataFrame) -> str:
    """The product's figures on one case, if it has any, and then the failures there."""
    ours, errors = results.iloc[0], results[1:].set_index("method").rmse.dropna()
    if pd.notna(ours.failure):
        return "\n".join(failures(results))
    place = ours.table, ours.use, ours.seed, ours.rows
    error = f"{ours.rmse:.5g}", f"{ours.rmse_ratio:.3f}", errors.idxmin() if len(errors) else "none"
    rest = f"{ours.coverage:.1%}", f"{ours.interval_ratio:.3f}", f"{ours.seconds:.2f}", f"{ours.time_ratio:.2f}"
    return "\n".join([_LINE.format(*place, *error, *rest), *failures(results)])


def described(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def failures(results: pd.DataFrame) -> list[str]:
    failed = results[results.failure.notna()].itertuples()
    return [f"FAILED {row.method} on {row.table}, {row.use}, seed {row.seed}: {row.failure}" for row in failed]


def by_use(results: pd.DataFrame) -> pd.DataFrame:
    """The product's figures for each use and for all. Ratios are geometric means, and the seconds are a sum."""
    ours = results[results.method == PRODUCT]
    groups = {use: ours[ours.use == use] for use in USES} | {"all": ours}
    return pd.DataFrame.from_dict({use: _figures(cases) for use, cases in groups.items() if len(cases)}, "index")


def summary(results: pd.DataFrame) -> str:
    table, failed = by_use(results).to_string(formatters=_FORMATS), failures(results)
    return "\n".join([table, "\nThese figures leave out:", *failed] if failed else [table])


def _figures(cases: pd.DataFrame) -> dict[str, Any]:
    rated = cases.dropna(subset="rmse_ratio").sort_values("rmse_ratio")
    return {
        "cases": len(cases),
        "failed": cases.failure.count(),
        "RMSE ratio": geometric_mean(cases.rmse_ratio),
        "worst": cases.rmse_ratio.max(),
        "worst table": rated.table.iloc[-1] if len(rated) else "",
        "coverage": cases.coverage.mean(),
        f"under {LOW_COVERAGE:.0%}": (cases.coverage < LOW_COVERAGE).sum(),
        "at 50%": cases.coverage_50.mean(),
        "at 99%": cases.coverage_99.mean(),
        "interval ratio": geometric_mean(cases.interval_ratio),
        "seconds": cases.seconds.sum(),
        "time ratio": geometric_mean(cases.time_ratio),
    }
