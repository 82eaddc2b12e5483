"""A fit takes nothing from the program around it, and ends as that program would."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import Logger

import torchmtl as tm

x = np.linspace(0, 6, 60)


def cdm(logger=None):
    return tm.CDMTransfer().fit(x, np.sin(x), x[::6], x[::6] * np.sin(x[::6]), logger=logger).predict(x)


def regressor(logger=None):
    return tm.MultiTaskRegressor().fit(x, np.sin(x) + np.cos(40 * x) / 9, np.arange(60) % 2, logger=logger).predict(x)


class Terminating(Logger):
    name = version = "stop"

    def log_hyperparams(self, *arguments, **options):
        pass

    def log_metrics(self, metrics, step=None):
        os.kill(os.getpid(), signal.SIGTERM)


def test_a_terminated_fit_dies_of_the_signal():
    code = "from tests.training.test_guest import *; cdm(Terminating())"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGTERM


@pytest.mark.parametrize("fit", [cdm, regressor])
def test_the_programs_own_handler_decides_what_sigterm_does(fit):
    caught = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: caught.append(number))
    try:
        assert torch.equal(fit(Terminating()), fit())
    finally:
        signal.signal(signal.SIGTERM, before)
    assert caught


@pytest.mark.parametrize("fit", [cdm, regressor])
def test_the_users_checkpoints_and_variables_are_not_read(fit, tmp_path, monkeypatch):
    clean = fit()
    monkeypatch.chdir(tmp_path)
    torch.save({"state_dict": {"theirs": torch.ones(1)}, "pytorch-lightning_version": "2.6.0"}, "hpc_ckpt_1.ckpt")
    variables = {"SLURM_NTASKS": 4, "SLURM_JOB_NAME": "train", "PL_TRAINER_FAST_DEV_RUN": 1, "PL_TRAINER_PRECISION": 16}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert torch.equal(fit(), clean)
    assert os.environ["PL_TRAINER_FAST_DEV_RUN"] == "1"
