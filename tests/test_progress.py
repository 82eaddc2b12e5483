"""The line that long calls show on a terminal."""

import io
import sys
import threading
import time

import pytest

import torchmtl as tm
from tests import reference
from torchmtl import progress
from torchmtl.gp.solution import Solution

X, Y, TASK = reference.related_tasks(10, 3)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(monkeypatch, stream, call, delay=0.0):
    monkeypatch.setattr(progress, "DELAY", delay)
    monkeypatch.setattr(progress, "_REFRESH", 0.005)
    monkeypatch.setattr(sys, "stderr", stream)
    call()
    return stream.getvalue()


def wait_for(stream, text):
    deadline = time.monotonic() + 10
    while text not in stream.getvalue() and time.monotonic() < deadline:
        time.sleep(0.005)


@pytest.mark.parametrize(("method", "text"), [("predict_interval", "intervals ["), ("report", "report: holding out")])
def test_intervals_and_the_report_say_what_they_are_doing(monkeypatch, method, text):
    model, stream, noise = tm.MultiTaskRegressor().fit(X, Y, TASK), Terminal(), Solution.noise
    monkeypatch.setattr(Solution, "noise", lambda *given: wait_for(stream, "[") or noise(*given))
    written = shown(monkeypatch, stream, lambda: getattr(model, method)(*(X, TASK) * (method != "report")))
    assert text.split(":")[0] in written and not written.rstrip("\r").rsplit("\r", 1)[-1].strip()  # it is cleared


def test_stages_nest_and_count(monkeypatch):
    stream = Terminal()

    def work():
        with progress.stage("fitting"), progress.stage("the cells"):
            for done in progress.counted(range(4), 4):
                wait_for(stream, f"fitting: the cells {25 * done}%")

    assert "fitting: the cells 75% [00:0" in shown(monkeypatch, stream, work)


def test_quick_calls_and_files_get_nothing_and_a_failure_ends_the_line(monkeypatch):
    def fit():
        tm.MultiTaskRegressor().fit(X, Y, TASK)

    assert not shown(monkeypatch, Terminal(), fit, delay=600) and not shown(monkeypatch, io.StringIO(), fit)
    with pytest.raises(ValueError):
        shown(monkeypatch, Terminal(), lambda: tm.MultiTaskRegressor().fit(X, Y[:3], TASK))
    assert not [thread for thread in threading.enumerate() if "_paint" in thread.name]
