import signal

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchmtl.training.driver import ObjectiveModule, minimise
from torchmtl.training.loggers import as_logger


class Rosenbrock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.p = torch.nn.Parameter(torch.tensor([-1.2, 1.0], dtype=torch.float64))
        self.calls = 0

    def forward(self):
        self.calls += 1
        return (1 - self.p[0]) ** 2 + 100 * (self.p[1] - self.p[0] ** 2) ** 2


def test_equals_a_hand_written_loop_and_logs_each_step_once(tmp_path):
    objective, plain = Rosenbrock(), Rosenbrock()
    module = ObjectiveModule(objective)
    losses = minimise(module, max_steps=100, logger=as_logger(tmp_path, for_trainer=True))
    optimiser = torch.optim.LBFGS(
        plain.parameters(),
        max_iter=1,
        max_eval=25,
        tolerance_grad=1e-14,
        tolerance_change=1e-18,
        line_search_fn="strong_wolfe",
    )

    def closure():
        optimiser.zero_grad()
        (loss := plain()).backward()
        return loss

    for loss in losses:
        optimiser.step(closure)
        assert plain().item() == loss
    assert module.converged and losses[-1] < 1e-9
    assert objective.calls < 1.6 * len(losses)
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("tuning/objective")
    assert [event.step for event in events] == list(range(len(losses)))
    assert [event.value for event in events] == pytest.approx(losses, rel=1e-6, abs=1e-30)


def test_silent_and_leaves_no_trace(tmp_path, monkeypatch, capfd, recwarn):
    monkeypatch.chdir(tmp_path)
    random = torch.get_rng_state()
    with torch.no_grad():
        losses = minimise(ObjectiveModule(Rosenbrock(), optimiser="adam"), max_steps=20)
    assert losses[-1] < losses[0]
    assert capfd.readouterr() == ("", "") and not recwarn.list and not list(tmp_path.iterdir())
    assert torch.equal(random, torch.get_rng_state())


def test_recovers_from_a_region_that_is_not_finite():
    class Cliff(Rosenbrock):
        def forward(self):
            return -(self.p.sum() + 0.5).log() * 1e-3 + self.p.sum()

    objective = Cliff()
    minimise(ObjectiveModule(objective), max_steps=50)
    assert objective.p.sum().item() == pytest.approx(-0.499, abs=1e-4)


def test_ctrl_c_is_raised_and_still_works_afterwards():
    class Interrupted(Rosenbrock):
        def forward(self):
            raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        minimise(ObjectiveModule(Interrupted()), max_steps=5)
    assert signal.getsignal(signal.SIGINT) is handler
