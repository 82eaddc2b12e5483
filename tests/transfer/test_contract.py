"""What every transfer estimator must do."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse

import torchmtl as tm
from tests.transfer.problems import problem
from torchmtl.transfer import baselines

Xs, ys, Xt, yt, X, _ = problem(source=30, features=2)
EXTRA = {"source": np.tile(["a", "b"], 15), "X_unlabelled": X[:12]}
ADAPTING = {
    "offset": tm.OffsetTransfer,
    "four steps": lambda: tm.OffsetTransfer(combine="refit"),
    "cdm": lambda: tm.CDMTransfer(optimiser="closed_form"),
    "printed cdm": lambda: tm.CDMTransfer(objective="printed", optimiser="closed_form"),
    "series": tm.SeriesTransfer,
    "multi-source": tm.MultiSourceTransfer,
    "multi-source cdm": lambda: tm.MultiSourceTransfer(tm.CDMTransfer(optimiser="closed_form")),
    "wda": baselines.WDA,
    "target only": baselines.TargetOnly,
}
OTHERS = {
    "source only": baselines.SourceOnly,
    "pooled": baselines.Pooled,
    "kmm": baselines.KMM,
    "optda": baselines.OptDA,
}
every = pytest.mark.parametrize("make", (ADAPTING | OTHERS).values(), ids=ADAPTING | OTHERS)
adapting = pytest.mark.parametrize("make", ADAPTING.values(), ids=ADAPTING)


def predictions(make, *rows, **options):
    return make().fit(*rows, **EXTRA | options).predict(X).numpy()


@every
def test_units_of_the_labels(make):
    expected = 1000 * predictions(make, Xs, ys, Xt, yt) + 7
    assert_allclose(predictions(make, Xs, 1000 * ys + 7, Xt, 1000 * yt + 7), expected, atol=0.01)


@every
def test_units_and_origin_of_the_features(make):
    def moved(X):
        return X * [1000, 1] + [0, 1.7e9]

    model = make().fit(moved(Xs), ys, moved(Xt), yt, EXTRA["source"], moved(X[:12]))
    assert_allclose(model.predict(moved(X)), predictions(make, Xs, ys, Xt, yt), atol=1e-4)


@every
def test_weights_drop_and_repeat_rows(make):
    weight, index = np.r_[0, 2, np.ones(6)], [1, 7, 6, 5, 4, 3, 2, 1]
    weighted = predictions(make, Xs, ys, Xt, yt, sample_weight=weight, source_sample_weight=np.r_[2, np.ones(29)])
    twice = np.r_[np.arange(30)[::-1], 0]
    repeated = predictions(make, Xs[twice], ys[twice], Xt[index], yt[index], source=EXTRA["source"][twice])
    assert_allclose(weighted, repeated, atol=1e-6)


@every
def test_saves_copies_and_forgets(make, tmp_path):
    model = make().fit(Xs, ys, Xt, yt, **EXTRA)
    expected = model.predict(X)
    tm.save(model, tmp_path / "model")
    other = make().fit(Xs[:9], -ys[:9], Xt[:3], yt[:3], X_unlabelled=X)
    other.load_state_dict(model.state_dict())
    for twin in (tm.load(tmp_path / "model"), copy.deepcopy(model).to("cpu"), other):
        assert torch.equal(twin.predict(X), expected)
    assert_allclose(model.predict(np.r_[X[:1], [[1e6, 1e6]]])[0], expected[0], atol=1e-10)


@adapting
def test_one_label_and_constant_labels(make):
    assert np.abs(predictions(make, Xs, ys, Xt[:1], yt[:1]) - yt[0]).max() < 2 * np.ptp(ys)
    assert_allclose(predictions(make, Xs, np.full(30, 3.0), Xt, np.full(8, -5.0)), -5, atol=1e-6)


@adapting
def test_each_side_keeps_its_own_level(make):
    model = make().fit(Xs, ys + 1000, Xt, yt - 5, **EXTRA)
    assert (model.predict(np.r_[X, [[500, 500]]]) + 5).abs().max() < 8


@adapting
@pytest.mark.parametrize("target", [(None, None), (Xt[:0], yt[:0]), (Xt, yt * np.nan)])
def test_no_target_labels(make, target):
    with pytest.raises(ValueError, match="no target labels"):
        make().fit(Xs, ys, *target)


@pytest.mark.parametrize("make", [tm.OffsetTransfer, ADAPTING["cdm"], baselines.KMM, baselines.WDA, baselines.OptDA])
def test_frames_and_sparse_matrices(make):
    frames = [pd.DataFrame(rows, columns=["a", "b"]) for rows in (Xs, Xt, X)]
    model = make().fit(frames[0], ys, frames[1][["b", "a"]], yt, EXTRA["source"], frames[2][:12])
    assert_allclose(model.predict(frames[2]), predictions(make, Xs, ys, Xt, yt), atol=1e-8)
    dense = make().fit(Xs[:, :1], ys, Xt[:, :1], yt, X_unlabelled=X[:, :1]).predict(X[:, :1])
    source, target, new = (sparse.csr_array(rows[:, :1]) for rows in (Xs, Xt, X))
    assert_allclose(make().fit(source, ys, target, yt, X_unlabelled=new).predict(new), dense, atol=1e-3)


def test_errors_name_the_side():
    with pytest.raises(ValueError, match="target rows: X has 1 columns"):
        tm.OffsetTransfer().fit(Xs, ys, Xt[:, :1], yt)
    with pytest.raises(ValueError, match="source rows: y has 5 values"):
        tm.OffsetTransfer().fit(Xs, ys[:5], Xt, yt)
    with pytest.raises(ValueError, match="offset_ridge"):
        tm.OffsetTransfer(offset_ridge=0)
