"""The benchmarks' scores, and the cache that keeps the peers'."""

from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

from experiments.benchmarks import cache, scores
from experiments.benchmarks.cache import ScoreCache


@pytest.fixture
def code(tmp_path, monkeypatch):
    """A peer's module, with an empty cache."""
    monkeypatch.setenv("TORCHMTL_CACHE", str(tmp_path / "cache"))
    module = ModuleType("peer")
    module.__file__ = tmp_path / "peer.py"
    module.__file__.write_text("TREES = 100")
    return module


def inputs(cell=1.0, column="x", label=1.0, task="a", word=1.0):
    frame = pd.DataFrame({column: [cell, np.nan], "kind": ["p", "q"]})
    return frame, np.array([label, 2]), np.array([task, "b"], dtype=object), sparse.csr_matrix([[0, word]]), None


def computes(code, rows, name="peer"):
    calls = []
    result = ScoreCache(name, [code], ["scikit-learn"]).get(rows, lambda: calls.append(1) or {"rmse": 1 / 3})
    assert result == {"rmse": 1 / 3}
    return bool(calls)


def test_scores_by_hand():
    y, prediction = np.array([0.0, 1, 5, -3]), torch.tensor([[0.0], [0], [2], [-1]])
    lower, upper = np.full(4, -1.0), np.array([1.0, 1, 3, 1])
    assert scores.rmse(y, prediction) == pytest.approx((14 / 4) ** 0.5)
    assert scores.mae(y, prediction) == 1.5
    assert scores.coverage(y, lower, upper) == 0.5
    assert scores.interval_score(y, lower, upper) == pytest.approx((2 + 2 + 4 + 2 + 20 * (2 + 2)) / 4)
    assert scores.geometric_mean([2, np.nan, 8]) == pytest.approx(4)


@pytest.mark.parametrize("change", [{"cell": 1 + 1e-15}, {"column": "z"}, {"label": 3}, {"task": "c"}, {"word": 2.0}])
def test_scores_are_kept_for_equal_rows_only(code, change):
    assert computes(code, inputs()) and not computes(code, inputs())
    assert computes(code, inputs(**change))


def test_another_peer_its_code_or_its_library_computes_again(code, monkeypatch):
    assert computes(code, inputs()) and computes(code, inputs(), name="other")
    code.__file__.write_text("TREES = 200")
    assert computes(code, inputs())
    installed = cache.version
    monkeypatch.setattr(cache, "version", lambda name: "99" if name == "scikit-learn" else installed(name))
    assert computes(code, inputs()) and not computes(code, inputs())


def test_neither_a_failure_nor_a_damaged_file_is_kept(code, tmp_path):
    with pytest.raises(ZeroDivisionError):
        ScoreCache("peer", [code], ["scikit-learn"]).get(inputs(), lambda: {"rmse": 1 / 0})
    assert computes(code, inputs())
    (path,) = (tmp_path / "cache" / "peer_scores" / "peer").iterdir()
    path.write_bytes(b'{"rm\xff')
    assert computes(code, inputs()) and not computes(code, inputs())
