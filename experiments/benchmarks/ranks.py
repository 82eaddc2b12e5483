"""The large-data solve at fixed settings, by each process that `torchrun` starts."""

from __future__ import annotations

import sys
import time

import numpy as np
import torch

import torchmtl as tm
from experiments.benchmarks.hard_data import smooth_case
from torchmtl.cli.devices import join_ranks
from torchmtl.solvers.team import Team
from torchmtl.training.distributed import FabricTeam


def main(rows: int, out: str) -> None:
    """Saves the seconds of the whole fit and of its solve, then the predictions. Choices are not part of the solve."""
    fabric, (train, (new, _, task)) = join_ranks(torch.device("cpu")), smooth_case(rows, tasks=12, features=5)
    tm.MultiTaskRegressor().fit(*(part[:100] for part in train))  # imports
    kind, choosing = (Team if fabric is None else FabricTeam), []
    choose = kind.from_first

    def timed(team: Team, work: object) -> object:
        start, result = time.perf_counter(), choose(team, work)
        choosing.append(time.perf_counter() - start)
        return result

    kind.from_first = timed
    if fabric is not None:
        fabric.barrier()  # so that the clock does not run while another rank still loads
    start = time.perf_counter()
    model = tm.MultiTaskRegressor().fit(*train, fabric=fabric)
    seconds = time.perf_counter() - start
    if fabric is None or fabric.is_global_zero:
        np.save(out, np.r_[seconds, seconds - sum(choosing), model.predict(new, task)])


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
