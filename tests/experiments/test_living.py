import numpy as np

from experiments.benchmarks.arena import living
from experiments.benchmarks.arena.splits import Case
from tests.questions.sites import table


def test_each_job_scores_a_newcomer(monkeypatch):
    monkeypatch.setattr(living, "RANDOM_PICKS", 2)
    known, asked = table(100, 0, "abcd" * 12 + "ef"), table(60, 1, "ef")
    columns = [(rows[["x", "z"]], rows["y"].to_numpy(), rows["site"].to_numpy(str)) for rows in (known, asked)]
    found = {name: job(Case(*columns[0], *columns[1], None)) for name, job in living.JOBS.items()}
    assert 0.8 < found["update"]["RMSE ratio"] < 1.2 and not found["update"]["refused"]
    assert abs(found["totals"]["draws inside"] - 0.9) < 0.01 and "by period" not in found["totals"]
    assert 0.5 < found["suggest"]["RMSE ratio"] < 1.5 and np.isfinite(found["explain"]["time ratio"])
