"""The test RMSE of TransferRegressor beside its peers, on six pairs of tasks with 5, 10 and 30 target labels.

    python experiments/benchmarks/transfer_accuracy.py FOLDER [--seeds 5 24] [--peers target_only source_plus_line]

FOLDER holds `data/` and `reference/`: the splits, the peers' code, and their recorded errors on seeds 0 to 4. For
other seeds, the peers named by --peers are run.
"""

from __future__ import annotations

import argparse
import sys
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import torchmtl as tm
from torchmtl.risk import interval_score

LABELS = (5, 10, 30)
RECORDED_SEEDS = range(5)
SETTING = ["case", "labels"]


def measure(cases: Any, seeds: range) -> pd.DataFrame:
    """A row for each case, seed and number of labels."""
    runs = []
    for (case, (data, *tasks)), seed in product(cases.TRANSFER.items(), seeds):
        model = tm.TransferRegressor()
        for labels in LABELS:
            source, target, test = cases.transfer_split(data(), *tasks, labels, seed)
            if model.is_fitted:  # the source rows do not depend on the number of labels
                model.fit_target(target.X, target.y)
            else:
                model.fit(source.X, source.y, target.X, target.y)
            (lower, upper), y = model.predict_interval(test.X), torch.tensor(test.y)
            covered, score = ((lower <= y) & (y <= upper)).double().mean(), interval_score(lower, upper, y, 0.9).mean()
            error, helped = cases.rmse(test, model.predict(test.X)), model.report().verdict == "helped"
            runs.append((case, labels, seed, error, covered.item(), score.item(), helped))
    return pd.DataFrame(runs, columns=[*SETTING, "seed", "rmse", "coverage", "interval_score", "helped"])


def run_peers(peers: Any, names: list[str], seeds: range) -> pd.DataFrame:
    """The named peers' errors, in the layout of the recorded table."""
    runs = []
    for case, seed, labels, name in product(peers.TRANSFER, seeds, LABELS, names):
        runs.append(
            (case, labels, name, peers.measure(peers.METHODS[name], peers.load(case, labels, seed), case, seed)[0])
        )
    groups = pd.DataFrame(runs, columns=[*SETTING, "method", "rmse"]).groupby([*SETTING, "method"], as_index=False)
    return groups.agg(seeds=("rmse", "count"), rmse=("rmse", "mean"))


def split_conformal(peers: Any, recorded: pd.DataFrame, seeds: range) -> pd.DataFrame:
    """The mean score of 90% intervals around each case's best scikit-learn peer, fitted on 5 of the 10 labels.

    The exact rule needs 9 calibration rows to give a finite interval, so the largest of the other 5 residuals is used.
    """
    usable = recorded[
        (recorded.labels == 10) & recorded.method.map(lambda name: peers.METHODS[name].package == "sklearn")
    ]
    best, scores = usable.loc[usable.groupby("case").rmse.idxmin()], []
    for (case, name), seed in product(zip(best.case, best.method, strict=True), seeds):
        method, job = peers.METHODS[name], peers.load(case, 10, seed)
        asked = peers.stacked(job._replace(source=job.target.take(np.arange(5, 10)), target=job.test))
        model = peers.source_model(method.fit_source, case, seed)[0] if method.fit_source else None
        fitted = method.predict(job._replace(target=job.target.take(np.arange(5)), test=asked, model=model))
        errors = torch.tensor(asked.y - fitted) * job.unit
        reach = errors[:5].abs().max()
        scores.append((case, name, interval_score(-reach, reach, errors[5:], 0.9).mean().item()))
    table = pd.DataFrame(scores, columns=["case", "peer", "split_conformal"])
    return table.groupby("case").agg({"peer": "first", "split_conformal": "mean"})


def ratios(ours: pd.DataFrame, peers: pd.DataFrame) -> pd.DataFrame:
    """Our RMSE over each peer's, on the settings and seeds that the peer was run on."""
    runs = ours.groupby(SETTING).rmse
    mine = [runs.get_group((row.case, row.labels)).iloc[: row.seeds].mean() for row in peers.itertuples()]
    groups = (mine / peers.rmse).groupby(peers.method)
    return groups.agg(settings="count", geometric_mean=lambda r: np.exp(np.log(r).mean()), worst="max")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 4), metavar=("FIRST", "LAST"))
    parser.add_argument("--peers", nargs="+", default=["target_only"], help="to run, for seeds other than 0 to 4")
    parser.add_argument("--conformal", action="store_true", help="compare with split-conformal intervals")
    options = parser.parse_args()
    reference, seeds = options.folder / "reference", range(options.seeds[0], options.seeds[1] + 1)
    if not (reference / "transfer_peers.py").is_file() or not seeds:
        parser.error("FOLDER must hold reference/transfer_peers.py, and FIRST must not exceed LAST.")
    sys.path.insert(0, str(reference))
    code, ours = import_module("transfer_peers"), measure(import_module("cases"), seeds)
    recorded = pd.read_csv(reference / "transfer_peers.csv")
    peers = recorded if seeds == RECORDED_SEEDS else run_peers(code, options.peers, seeds)

    errors = peers[peers.seeds == len(seeds)].pivot(index=SETTING, columns="method", values="rmse")
    table = ours.drop(columns="seed").groupby(SETTING).mean()
    table = table.join(errors.filter(["target_only"])).assign(best=errors.min(axis=1), best_peer=errors.idxmin(axis=1))
    print(
        table.round(3).to_string(), "Our RMSE over each peer's:", ratios(ours, peers).round(3).to_string(), sep="\n\n"
    )
    if options.conformal:
        scores = split_conformal(code, recorded, seeds).assign(ours=table.interval_score.xs(10, level="labels"))
        print("\nInterval scores at 10 labels:", scores.round(3).to_string(), sep="\n\n")


if __name__ == "__main__":
    main()
