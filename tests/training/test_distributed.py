"""Processes on loopback: two under gloo, on the CPU or sharing a card, and one under nccl."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import torchmtl as tm
from tests.solvers.large import episodes, small_cells, solver_of
from torchmtl.threads import limited

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SCRIPT = """
import os, sys, torch
from lightning import Fabric
import torchmtl as tm
from tests.solvers.large import episodes, small_cells
from torchmtl.solvers import local

folder, accelerator, device = sys.argv[1:]
fabric = Fabric(accelerator=accelerator, devices=int(os.environ["WORLD_SIZE"]), strategy="ddp")
fabric.launch()
print("backend", torch.distributed.get_backend())
rank, (X, y, task) = fabric.global_rank, episodes(200)
model, solve, sizes = tm.MultiTaskRegressor().to(device), local.cholesky_solve, []
with small_cells() as patch:
    patch.setitem(local.BATCH_ENTRIES, "cuda", local.BATCH_ENTRIES["cpu"])
    try:
        model.fit(X, y + rank, task, fabric=fabric)
    except ValueError as error:
        print("refused:", error)
    local.cholesky_solve = lambda factor, y: sizes.append(y.numel()) or solve(factor, y)
    model.fit(X, y, task, fabric=fabric)
    print("solved", sum(sizes), flush=True)
    tm.save(model, f"{folder}/rank{rank}.pt")
    if rank:
        local.cholesky_solve = lambda *_: os._exit(3)
    tm.save(model.fit(X, y, task, fabric=fabric), f"{folder}/last.pt")
"""


def launch(count, *arguments):
    """Each rank's output and exit status."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = str(listener.getsockname()[1])
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": str(count)}
    settings |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT, *arguments],
            env=os.environ | settings | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"},
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in map(str, range(count))
    ]
    try:
        return [(process.communicate(timeout=240)[0], process.returncode) for process in ranks]
    finally:
        for process in ranks:
            process.kill()


def assert_same_as_alone(paths, device):
    X, y, task = episodes(200)
    with small_cells(), limited(1):
        alone = tm.MultiTaskRegressor().to(device).fit(X, y, task)
    assert solver_of(alone).prior is not None and solver_of(alone)._state["fading"] is not None
    for path in paths:
        found = tm.load(path).predict(X + 0.01, task)
        np.testing.assert_allclose(found, alone.predict(X + 0.01, task).cpu(), rtol=0, atol=1e-8)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def test_two_ranks_share_the_cells_and_a_death_ends_the_job(tmp_path, device):
    for output, status in launch(2, tmp_path, "cpu", device):
        assert "refused: The ranks were given different rows" in output and "solved 1200" in output and status, output
    assert not (tmp_path / "last.pt").exists()
    assert_same_as_alone([tmp_path / "rank0.pt", tmp_path / "rank1.pt"], device)


@NEEDS_CUDA
def test_a_cuda_fabric_sends_through_nccl(tmp_path):
    ((output, status),) = launch(1, tmp_path, "cuda", "cuda")
    assert "backend nccl" in output and "solved 2400" in output and not status, output
    assert_same_as_alone([tmp_path / "last.pt"], "cuda")
