"""The demo, and the examples of use inside other torch models."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchmtl as tm

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def load():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield lambda name: SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


@pytest.mark.filterwarnings("ignore")
def test_deep_kernel_trains_and_resumes(load, tmp_path):
    example = load("deep_kernel")
    straight = example.train(tmp_path / "straight", 30)
    halfway = example.error(example.train(tmp_path / "resumed", 1))
    resumed = example.train(tmp_path / "resumed", 30)
    assert example.error(straight) < 0.5 * halfway
    assert example.error(resumed) == pytest.approx(example.error(straight), rel=1e-9)
    loaded = example.DeepKRR.load_from_checkpoint(tmp_path / "resumed/last.ckpt", map_location="cpu", weights_only=True)
    assert example.error(loaded) == example.error(resumed)
    assert resumed.head.kernel.relation.lambda_p != example.DeepKRR().head.kernel.relation.lambda_p


@pytest.mark.filterwarnings("ignore")
def test_the_logged_risk_is_the_true_one_while_a_network_learns_noise(load, tmp_path):
    example, true = load("deep_kernel"), {}

    def noise(count, seed):
        x, _, task = example.make_rows(count, seed)
        return x, torch.from_numpy(np.random.default_rng(seed).normal(size=count)), task

    class Truth(Callback):
        @torch.no_grad()
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch % 5 == 0:
                x, y, task = noise(5000, seed=9)
                true[trainer.current_epoch] = (module(x, task) - y).square().mean().sqrt().item()

        on_fit_end = on_train_epoch_start

    model = example.train(tmp_path, 60, noise, [Truth()])
    logged = {
        point.step: point.value for point in EventAccumulator(str(tmp_path)).Reload().Scalars("risk/estimated_rmse")
    }
    assert list(logged) == list(range(0, 61, 5)) and logged == pytest.approx(true, rel=0.15)
    assert model.head.leave_one_out().square().mean().sqrt() < 0.85 * true[60]  # the training rows would fail this


def test_the_demo_shows_that_sharing_helps_new_cities(load, tmp_path):
    report = load("demo").main(tmp_path)
    assert report.measured and report.overall.gain_low > 0.2 and (tmp_path / "plots/forecasts.png").exists()


def test_exact_gp_learns_the_relation_and_equals_krr(load):
    example = load("gpytorch_models")
    (x, y), (new, _) = example.make_rows(90, seed=0), example.make_rows(20, seed=2)
    model = example.fit_exact(x, y)
    matrix = model.covar_module.relation.task_matrix.detach()
    correlation = matrix[0] / (matrix[0, 0] * matrix.diagonal()).sqrt()
    assert correlation[1] > 0.9 > -0.9 > correlation[2]
    assert example.error(model) < 0.13
    krr = tm.MultiTaskKRR(model.covar_module, model.likelihood.noise.item()).fit(x[:, :1], y, x[:, 1])
    with torch.no_grad():
        np.testing.assert_allclose(model(new).mean, krr.predict(new[:, :1], new[:, 1]), atol=1e-8)
        np.testing.assert_allclose(model(new).variance, krr.posterior_.variance(new[:, :1], new[:, 1]), atol=1e-8)


def test_variational_gp_reaches_the_noise(load):
    example = load("gpytorch_models")
    assert example.error(example.fit_variational(*example.make_rows(1000, seed=0))) < 0.13


def test_botorch_proposes_the_peak_that_only_the_other_task_saw():
    # In a process of its own, because importing BoTorch changes GPyTorch's global settings.
    result = subprocess.run([sys.executable, EXAMPLES / "botorch_acquisition.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert [float(line.split("=")[-1]) for line in result.stdout.splitlines()] == pytest.approx([7.2, 7.2], abs=0.4)


def test_transfer_from_a_frozen_network_helps_and_leaves_it_alone(load):
    example = load("frozen_network")
    network = example.pretrain()
    before = torch.nn.utils.parameters_to_vector(network.parameters()).clone()
    with_network, alone = example.compare(network)
    assert with_network < alone / 3
    assert torch.equal(torch.nn.utils.parameters_to_vector(network.parameters()), before)
    assert network.training and network[0].weight.requires_grad and network[0].weight.dtype == torch.float32
