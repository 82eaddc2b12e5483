"""Run the product beside its peers on real tables, and print error, coverage, interval score and time for each use.

Ratios are to the best peer of each case. The time's is to CatBoost, or to LightGBM on a large table. Coverage is
of 90% intervals; the summary also gives that of the product's 50% and 99% intervals.
"""

from __future__ import annotations

import argparse

import pandas as pd

from experiments.benchmarks.arena import selection, summary
from experiments.benchmarks.arena.contest import contest
from experiments.benchmarks.options import at_least
from torchmtl.files import replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)
    parser.add_argument("--threads", type=at_least(1), default=1, metavar="N", help="with more than 1, times are wall")
    parser.add_argument("--out", metavar="FILE", help="write a CSV file, with a row for each case and method")


def run(options: argparse.Namespace) -> int:
    """The status is 1 if any case or peer failed."""
    finished: list[pd.DataFrame] = []
    for case in contest(*selection.chosen(options), options.threads):
        if not finished:
            print(summary.HEADING)
        print(summary.case_lines(case), flush=True)
        finished.append(case)
        if options.out:
            with replacing(options.out) as file:
                pd.concat(finished).to_csv(file, index=False, float_format="%.8g")
    results = pd.concat(finished, ignore_index=True)
    print(f"\n{summary.summary(results)}")
    return 1 if summary.failures(results) else 0
