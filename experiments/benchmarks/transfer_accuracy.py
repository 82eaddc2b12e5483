"""The test RMSE of TransferRegressor beside its peers, on six pairs of tasks with 5, 10 and 30 target labels."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from scipy import sparse

import torchmtl as tm
from experiments.benchmarks import peers, scores, transfer_peers
from experiments.benchmarks.cache import ScoreCache, Scores
from experiments.benchmarks.cases import TRANSFER, transfer_case
from experiments.benchmarks.options import add_data, add_names, at_least
from experiments.benchmarks.rows import Rows, stacked
from experiments.benchmarks.transfer_peers import PEERS, SCIKIT_LEARN, Peer, Source
from torchmtl.data.datasets.fetching import Folder

SETTING = ["case", "labels"]
CONFORMAL_LABELS, CONFORMAL_CHOICE_SEEDS = 10, range(5)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data(parser)
    add_names(parser, "--cases", TRANSFER, TRANSFER)
    add_names(parser, "--peers", PEERS, SCIKIT_LEARN)
    parser.add_argument("--labels", type=at_least(5), nargs="+", default=[5, 10, 30], metavar="N", help="of the target")
    parser.add_argument("--seeds", type=at_least(0), nargs=2, default=(0, 4), metavar=("FIRST", "LAST"))
    parser.add_argument("--conformal", action="store_true", help="compare with split-conformal intervals at 10 labels")


def run(options: argparse.Namespace) -> int:
    seeds = range(options.seeds[0], options.seeds[1] + 1)
    if not seeds:
        raise ValueError("In --seeds FIRST LAST, FIRST must not exceed LAST.")
    if options.conformal and CONFORMAL_LABELS not in options.labels:
        raise ValueError(f"--conformal needs {CONFORMAL_LABELS} among --labels.")
    caches, grid = _caches(options.peers), (options.data, options.cases, options.labels, seeds)
    table = our_scores(*grid)  # before any peer imports BoTorch, which changes GPyTorch's global settings
    errors = peer_errors(caches, *grid)
    best = errors.dropna(how="all")
    shown = table.join(errors.filter(["target_only"])).assign(best=best.min(axis=1), best_peer=best.idxmin(axis=1))
    ratios = errors.rdiv(table.rmse, axis=0)
    by_peer = {"settings": ratios.count(), "geometric_mean": ratios.apply(scores.geometric_mean), "worst": ratios.max()}
    print(shown.round(3).to_string())
    print("\nOur RMSE over each peer's:", pd.DataFrame(by_peer).round(3).to_string(), sep="\n\n")
    if options.conformal:
        conformal = split_conformal(options.data, options.cases, seeds)
        conformal["ours"] = table.interval_score.xs(CONFORMAL_LABELS, level="labels")
        print(f"\nInterval scores at {CONFORMAL_LABELS} labels:", conformal.round(3).to_string(), sep="\n\n")
    return 0


def our_scores(folder: Folder, cases: Sequence[str], counts: Sequence[int], seeds: range) -> pd.DataFrame:
    """Means over the seeds, for each case and number of labels."""
    runs = []
    for case, seed in product(cases, seeds):
        model = tm.TransferRegressor()
        for labels in counts:
            source, target, test = transfer_case(case, folder, labels, seed)
            if model.is_fitted:
                model.fit_target(target.X, target.y)
            else:
                model.fit(source.X, source.y, target.X, target.y)
            interval = model.predict_interval(test.X, coverage=scores.COVERAGE)
            covered, score = scores.coverage(test.y, *interval), scores.interval_score(test.y, *interval)
            error, helped = scores.rmse(test.y, model.predict(test.X)), model.report().verdict == "helped"
            runs.append((case, labels, error, covered, score, helped))
    columns = [*SETTING, "rmse", "coverage", "interval_score", "helped"]
    return pd.DataFrame(runs, columns=columns).groupby(SETTING).mean()


def peer_errors(
    caches: dict[str, ScoreCache], folder: Folder, cases: Sequence[str], counts: Sequence[int], seeds: range
) -> pd.DataFrame:
    """The mean RMSE for each case and number of labels, with a column for each peer: NaN where it takes no text."""
    runs = []
    for case, seed in product(cases, seeds):
        splits = {labels: transfer_case(case, folder, labels, seed) for labels in counts}
        source = Source(splits[counts[0]][0])
        for (labels, split), (name, cache) in product(splits.items(), caches.items()):
            error = np.nan
            if PEERS[name].takes_text or not sparse.issparse(source.rows.X):
                error = cache.get(split, partial(_score, PEERS[name], source, *split[1:]))["rmse"]
            runs.append((case, labels, name, error))
    return pd.DataFrame(runs, columns=[*SETTING, "peer", "rmse"]).groupby([*SETTING, "peer"]).rmse.mean().unstack()


def split_conformal(folder: Folder, cases: Sequence[str], seeds: range) -> pd.DataFrame:
    """The mean score of 90% intervals around each case's best scikit-learn peer, fitted on 5 of the 10 labels.

    The exact rule needs 9 calibration rows to give a finite interval, so the largest of the other 5 residuals is used.
    """
    errors = peer_errors(_caches(SCIKIT_LEARN), folder, cases, [CONFORMAL_LABELS], CONFORMAL_CHOICE_SEEDS)
    first_half, runs = np.arange(CONFORMAL_LABELS) < CONFORMAL_LABELS // 2, []
    for ((case, _), name), seed in product(errors.idxmin(axis=1).items(), seeds):
        source, target, test = transfer_case(case, folder, CONFORMAL_LABELS, seed)
        held = target.take(~first_half)
        predicted = PEERS[name].predict(Source(source), target.take(first_half), stacked(held, test))
        calibration, prediction = np.split(predicted, [len(held.y)])
        reach = np.abs(held.y - calibration).max()
        runs.append((case, name, scores.interval_score(test.y, prediction - reach, prediction + reach)))
    table = pd.DataFrame(runs, columns=["case", "peer", "split_conformal"])
    return table.groupby("case").agg({"peer": "first", "split_conformal": "mean"})


def _caches(names: Iterable[str]) -> dict[str, ScoreCache]:
    code = [transfer_peers, peers, stacked]
    return {name: ScoreCache(name, code, ["scikit-learn", *PEERS[name].libraries]) for name in names}


def _score(peer: Peer, source: Source, target: Rows, test: Rows) -> Scores:
    return {"rmse": scores.rmse(test.y, peer.predict(source, target, test))}
