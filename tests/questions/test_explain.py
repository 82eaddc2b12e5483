from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse

import torchmtl as tm
from tests.questions.sites import NOISE, parts, table
from torchmtl.kernels.covariance import Points
from torchmtl.questions.explanation import Explainer, Owners

OLD, ASKED = table(300), table(60, 2).set_axis(range(100, 160))


@pytest.fixture(scope="module", params=["multitask", "transfer"])
def model(request):
    if request.param == "transfer":
        return tm.TransferRegressor().fit(OLD, "y", table(20, 1, "e"), "y", "site")
    return tm.MultiTaskRegressor().fit(OLD, "y", "site")


def test_it_sums_to_the_prediction_and_recovers_the_parts(model):
    found, ours = model.explain(ASKED), ["baseline", "task"][: 1 + isinstance(model, tm.MultiTaskRegressor)]
    assert list(found) == [*ours, "x", "z", "junk", "kind"] and found.index.equals(ASKED.index)
    assert_allclose(found.sum(axis=1), model.predict(ASKED), atol=1e-12)
    assert ((found[list(parts(ASKED))] - parts(ASKED)).std() < 0.08).all()
    assert found["junk"].abs().max() < 0.06 and found["baseline"].nunique() == 1
    assert_allclose(model.explain(ASKED[:1]), found[:1], atol=1e-9)
    if "task" in ours:
        assert (found["task"] - (ASKED["site"] == "b")).std() < 0.08


def test_importances_and_variation(model):
    true, found = parts(OLD), model.feature_importances_
    sizes = (true - true.mean()).abs().mean()
    assert_allclose(found, sizes / sizes.sum(), atol=0.08)
    assert found["junk"] < 0.02 and found.sum() == pytest.approx(1)
    report = model.report()
    assert report.importances == found.to_dict()
    own = 3 / 16 * isinstance(model, tm.MultiTaskRegressor)
    shares = np.array([true.sum(axis=1).var(), own, NOISE**2])
    assert_allclose(report.variation, shares / shares.sum(), atol=0.05)


def test_effects_are_shapley_values_where_columns_interact_in_pairs():
    def function(x, task=None):
        return x[:, 0] * x[:, 2] + (x[:, 1] * x[:, 3]).sin() + x[:, 1] ** 2

    x = torch.randn(30, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).round()
    rows = Points(x, torch.zeros(30, dtype=torch.long))
    explainer, wanted = Explainer.of(Owners(list("abcd"), [0, 1, 2, 3], []), rows, function), torch.zeros_like(x)
    for order in permutations(range(4)):
        mixed = x.median(0).values.repeat(30, 1)
        for column in order:
            before, mixed[:, column] = function(mixed), x[:, column]
            wanted[:, column] += (function(mixed) - before) / 24
    assert_allclose(explainer.effects(x, rows.task, wanted.sum(1)), wanted, atol=1e-12)


def test_the_weakest_of_many_numbers_share_a_step():
    x, calls = torch.randn(400, 60, dtype=torch.float64, generator=torch.Generator().manual_seed(0)), []

    def terms(x):
        return torch.cat([x[:, :50] * torch.linspace(0, 0.3, 50), (2 * x[:, 50:]).cos()], 1)

    def function(x, task):
        calls.append(len(x))
        return terms(x).sum(1)

    rows = Points(x, torch.zeros(400, dtype=torch.long))
    explainer = Explainer.of(Owners(list(map(str, range(60))), list(range(60)), []), rows, function)
    wanted = terms(x) - terms(x.median(0, keepdim=True).values)
    assert_allclose(explainer.effects(x, rows.task, wanted.sum(1)), wanted, atol=1e-9)
    assert sum(calls) < 400 * 60


def test_skewed_labels_dates_gaps_text_and_clashing_names():
    rng = np.random.default_rng(0)
    frame = table(200).assign(date=pd.date_range("2020-01-01", periods=200, freq="4D"), task=rng.normal(size=200))
    frame["post"] = [
        " ".join(rng.choice(["the", "sky", "is", "grey", "clear", "again", "today"], 6)) for _ in range(200)
    ]
    frame["y"] = np.exp(frame["y"] + frame["post"].str.count("grey"))
    frame.loc[::9, "z"] = np.nan
    model = tm.MultiTaskRegressor().fit(frame[:170], "y", "site")
    found = model.explain(frame[160:])
    assert list(found) == ["baseline", "(task)", "x", "z", "junk", "kind", "date", "task", "post"]
    assert_allclose(found.sum(axis=1), model.predict(frame[160:]), atol=1e-9)
    assert np.corrcoef(found["post"], frame["post"][160:].str.count("grey"))[0, 1] > 0.5
    with pytest.raises(ValueError, match="each row's task"):
        model.explain(frame.drop(columns="site"))


def test_arrays_and_sparse_matrices():
    X = OLD[["x", "z"]].to_numpy()[:40]
    y = np.sin(X[:, 0]) + X[:, 1]
    for model, rows, names in (
        (tm.MultiTaskRegressor().fit(X, y), X, ["task", "x0", "x1"]),
        (tm.MultiTaskRegressor().fit(sparse.csr_array(X), y), sparse.csr_array(X), ["task", "X"]),
    ):
        found = model.explain(rows)
        assert list(found) == ["baseline", *names]
        assert_allclose(found.sum(axis=1), model.predict(rows), atol=1e-9)


@pytest.mark.parametrize(
    ("features", "source", "part"),
    [
        (OLD[["x", "z"]].to_numpy(), lambda X: np.sin(9 * X[:, 0]), "x0"),
        (OLD["x"].to_numpy(), lambda x: np.sin(9 * x), "x0"),
        (torch.tensor(OLD[["x", "z"]].to_numpy()).float(), lambda X: (9 * X @ torch.tensor([1.0, 0])).sin(), "x0"),
        (OLD[["x", "z"]], lambda X: np.sin(9 * X["x"]), "x"),
        (OLD[["x", "kind"]], lambda X: np.sin(9 * X["x"]), "source"),
    ],
)
def test_a_source_of_the_users(features, source, part):
    wave = np.sin(9 * OLD["x"].to_numpy())
    model = tm.TransferRegressor(source).fit_target(features[:12], 2 * wave[:12] + 0.05 * OLD["junk"].to_numpy()[:12])
    found = model.explain(features)
    assert np.std(found[part] - 2 * wave) < 0.2 and model.feature_importances_.idxmax() == part
    assert_allclose(found.sum(axis=1), model.predict(features), atol=1e-9)
