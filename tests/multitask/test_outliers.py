"""Isolated gross errors are set aside and real extremes are kept, by both regressors."""

import numpy as np
import pytest

import torchmtl as tm

ROWS = 90


def truth(X):
    return 20 + 3 * np.sin(X[:, 0])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def table(rng):
    X = rng.uniform(0, 6, (ROWS, 2))
    return X, truth(X) + 0.3 * rng.normal(size=ROWS)


@pytest.fixture(params=["multitask", "transfer"])
def fit(request):
    """Gives the positions set aside, and the predictions at the rows."""

    def fit(X, y, **options):
        if request.param == "transfer":
            model = tm.TransferRegressor(lambda X: truth(np.asarray(X)) - 2, **options).fit_target(X, y)
            return model.outliers_.tolist(), model.predict(X).numpy()
        task = np.arange(len(y)) % 3
        model = tm.MultiTaskRegressor(**options).fit(X, y, task)
        return model.outliers_.tolist(), model.predict(X, task).numpy()

    return fit


@pytest.mark.parametrize("factor", [10, 0.01, -1])
def test_a_typo_gives_the_fit_without_its_row(fit, table, factor):
    (X, y), typo = table, np.arange(ROWS) == 17
    aside, predicted = fit(X, np.where(typo, factor * y, y))
    assert aside == [17]
    np.testing.assert_allclose(predicted, fit(X, np.where(typo, np.nan, y))[1], atol=0.15)


def test_a_repeated_code_for_no_reading_is_set_aside(fit, table):
    X, y = table
    y[[4, 30, 56, 71]] = -999
    aside, predicted = fit(X, y)
    assert aside == [4, 30, 56, 71]
    assert np.sqrt(np.mean((predicted - truth(X)) ** 2)) < 0.3


def test_positions_count_the_rows_without_a_label(fit, table):
    X, y = table
    y[:5], y[40] = np.nan, -999
    assert fit(X, y)[0] == [40]


def test_keep_outliers_uses_every_label(fit, table):
    X, y = table
    y[17] = -999
    aside, predicted = fit(X, y, keep_outliers=True)
    assert aside == []
    assert predicted.mean() < truth(X).mean() - 1


def test_an_event_that_recurs_in_one_region_is_learned(fit, table, rng):
    X, y = table
    event = X[:, 1].argsort()[-10:]
    y[event] += rng.normal(30, 3, 10)
    aside, predicted = fit(X, y)
    assert aside == []
    assert np.mean((predicted - truth(X))[event]) > 15


def test_a_lognormal_tail_is_kept(fit, table, rng):
    X, y = table
    assert fit(X, y * rng.lognormal(0, 1.5, ROWS))[0] == []


@pytest.mark.parametrize(("rows", "code"), [(np.arange(0, 15, 3), -999), (np.arange(22), 9999), (np.arange(15), 0)])
def test_many_codes_are_found_even_in_one_task(rows, code):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 6, 150)
    y = 20 + 3 * np.sin(x) + 0.3 * rng.normal(size=150)
    y[rows] = code
    assert tm.MultiTaskRegressor().fit(x, y, np.arange(150) % 3).outliers_.tolist() == rows.tolist()


def test_a_typo_among_mostly_zeros():
    rng = np.random.default_rng(0)
    x = rng.normal(size=150)
    y = np.where(np.arange(150) == 4, 9999, rng.poisson(np.exp(0.7 * x - 0.7)))
    model = tm.MultiTaskRegressor().fit(x, y, np.arange(150) % 3)
    assert model.outliers_.tolist() == [4] and model.predict([0.0]).max() < 1
