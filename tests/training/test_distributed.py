"""Two gloo processes on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

import torchmtl as tm
from tests import reference

SCRIPT = """
import os, sys
from lightning import Fabric
import torchmtl as tm
from tests import reference
from torchmtl.solvers.cells import CellsPosterior

fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
rank, (X, y, task) = fabric.global_rank, reference.related_tasks(600, 3)
model, factor, sizes = tm.MultiTaskRegressor(solver="cells"), CellsPosterior._factor, []
try:
    model.fit(X, y + rank, task, fabric=fabric)
except ValueError as error:
    print("refused:", error)
CellsPosterior._factor = lambda self, rows: sizes.append(len(rows)) or factor(self, rows)
tm.save(model.fit(X, y, task, fabric=fabric), f"{sys.argv[1]}/rank{rank}.pt")
print("solved", sum(sizes), flush=True)
if rank:
    CellsPosterior._factor = lambda *_: os._exit(3)
tm.save(model.fit(X, y, task, fabric=fabric), f"{sys.argv[1]}/partial.pt")
"""


def test_two_ranks_share_the_cells_and_a_death_ends_the_job(tmp_path):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = str(listener.getsockname()[1])
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": loopback}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT, tmp_path],
            env=os.environ | settings | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"},
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    for output in outputs:
        assert "refused: The ranks were given different rows" in output and "solved 900" in output, output
    assert all(process.returncode for process in ranks) and not (tmp_path / "partial.pt").exists()
    X, y, task = reference.related_tasks(600, 3)
    alone = tm.MultiTaskRegressor(solver="cells").fit(X, y, task).predict(X + 0.01, task)
    for rank in range(2):
        np.testing.assert_allclose(
            tm.load(tmp_path / f"rank{rank}.pt").predict(X + 0.01, task), alone, rtol=0, atol=1e-8
        )
