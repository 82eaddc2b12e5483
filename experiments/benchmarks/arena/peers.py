"""What a careful analyst would run on a case."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor

from experiments.benchmarks.arena.encoding import feature_frame, frame_with_task, matrices
from experiments.benchmarks.arena.measuring import Prediction
from experiments.benchmarks.arena.splits import Case

NORMAL_REACH = 1.645  # of a 90% interval, in standard deviations
GPBOOST_RATES_AND_DEPTHS = ((0.1, 2), (0.1, 5), (0.01, 2), (0.01, 5), (0.001, 3))
PATIENCE = 30  # rounds of boosting without a gain


class Peer(NamedTuple):
    """`library` is what `predict` imports when it is called."""

    predict: Callable[[Case], Prediction]
    library: str | None = None
    takes_negative_labels: bool = True


def catboost(case: Case) -> Prediction:
    from catboost import CatBoostRegressor

    (frame, categorical), known = frame_with_task(case), len(case.y)
    model = CatBoostRegressor(verbose=0, cat_features=categorical, allow_writing_files=False, thread_count=1)
    return (model.fit(frame[:known], case.y).predict(frame[known:]),)


def lightgbm(case: Case) -> Prediction:
    """Stops early on a tenth of the rows."""
    from lightgbm import Dataset, early_stopping, train

    (frame, categorical), known = frame_with_task(case), len(case.y)
    frame, held = frame.astype(dict.fromkeys(categorical, "category")), _held_out(case, 0.1)
    rows, check = (Dataset(frame[:known][part], case.y[part]) for part in (~held, held))
    stopping = early_stopping(PATIENCE, verbose=False)
    model = train({"verbose": -1, "num_leaves": 63}, rows, 3000, [check], callbacks=[stopping])
    return (model.predict(frame[known:]),)


def extra_trees(case: Case) -> Prediction:
    """With the task as indicators, and an interval from the out-of-bag residuals."""
    (X, X_test), names = matrices(case), np.unique(case.task)
    model = ExtraTreesRegressor(200, bootstrap=True, oob_score=True, random_state=0)
    model.fit(np.c_[X, case.task[:, None] == names], case.y)
    prediction = model.predict(np.c_[X_test, case.task_test[:, None] == names])
    low, high = np.quantile(case.y - model.oob_prediction_, [0.05, 0.95])
    return prediction, prediction + low, prediction + high


def gpboost(case: Case) -> Prediction:
    """Boosted trees plus a random intercept; their number, depth and rate are chosen on a fifth of the rows."""
    from gpboost import Dataset, GPModel, train

    (X, X_test), y, held = matrices(case), _standard_labels(case), _held_out(case, 0.2)
    trials, stopping = [], {"early_stopping_rounds": PATIENCE, "verbose_eval": False}
    for rate, depth in GPBOOST_RATES_AND_DEPTHS:
        settings = {"learning_rate": rate, "max_depth": depth, "min_data_in_leaf": 10, "verbose": -1, "num_threads": 1}
        effects, rows = GPModel(group_data=case.task[~held]), Dataset(X[~held], y[~held])
        effects.set_prediction_data(group_data_pred=case.task[held])
        check = Dataset(X[held], y[held], reference=rows)
        trial = train(settings | {"metric": "l2"}, rows, 1000, effects, valid_sets=[check], **stopping)
        trials.append((trial.best_score["valid_0"]["l2"], max(trial.best_iteration, 1), settings))
    _, rounds, settings = min(trials, key=lambda trial: trial[0])
    model = train(settings, Dataset(X, y), rounds, GPModel(group_data=case.task))
    result = model.predict(X_test, group_data_pred=case.task_test, predict_var=True, pred_latent=False)
    return _in_label_units(case, result["response_mean"], result["response_var"])


def mixed_model(case: Case) -> Prediction:
    """Linear, on the logarithms of skewed features, with a random intercept and a random slope in time."""
    from gpboost import GPModel

    (X, X_test), known = matrices(case, log_skewed=True), len(case.y)
    _, spreads, directions = np.linalg.svd(X, full_matrices=False)
    independent = directions[spreads > 1e-3 * spreads[0]].T
    X, X_test = (np.c_[np.ones(len(part)), part @ independent] for part in (X, X_test))
    slope, test_slope = {}, {}
    if case.time:
        time = feature_frame(case)[0][[case.time]].to_numpy(float)
        time = (time - time[:known].mean()) / time[:known].std()
        slope = {"group_rand_coef_data": time[:known], "ind_effect_group_rand_coef": [1]}
        test_slope = {"group_rand_coef_data_pred": time[known:]}
    model = GPModel(group_data=case.task, matrix_inversion_method="cholesky", **slope)
    model.fit(_standard_labels(case), X)
    result = model.predict(X_pred=X_test, group_data_pred=case.task_test, predict_var=True, **test_slope)
    return _in_label_units(case, result["mu"], result["var"])


def last_value(case: Case) -> Prediction:
    """Each task's latest label, or its mean if there is no time."""
    order = np.argsort(case.X[case.time].to_numpy()) if case.time else slice(None)
    by_task = pd.Series(case.y[order]).groupby(case.task[order]).agg("last" if case.time else "mean")
    return (by_task[case.task_test].to_numpy(),)


def logged(peer: Peer) -> Peer:
    """The peer on the logarithm of the labels. If some are zero, the first decile of the others is added."""

    def predict(case: Case) -> Prediction:
        shift = 0 if case.y.min() > 0 else np.quantile(case.y[case.y > 0], 0.1)
        return tuple(np.exp(part) - shift for part in peer.predict(case._replace(y=np.log(case.y + shift))))

    return Peer(predict, peer.library, takes_negative_labels=False)


def _held_out(case: Case, share: float) -> np.ndarray:
    return np.random.default_rng(0).random(len(case.y)) < share


def _standard_labels(case: Case) -> np.ndarray:
    return (case.y - case.y.mean()) / case.y.std()


def _in_label_units(case: Case, mean: np.ndarray, variance: np.ndarray) -> Prediction:
    """The prediction and its interval, from a normal distribution of the standardised label."""
    centre, reach = mean * case.y.std() + case.y.mean(), NORMAL_REACH * np.sqrt(variance) * case.y.std()
    return centre, centre - reach, centre + reach


PEERS = {
    "catboost": Peer(catboost, "catboost"),
    "lightgbm": Peer(lightgbm, "lightgbm"),
    "extra_trees": Peer(extra_trees),
    "gpboost": Peer(gpboost, "gpboost"),
    "mixed_model": Peer(mixed_model, "gpboost"),
    "last_value": Peer(last_value),
}
PEERS |= {f"log_{name}": logged(PEERS[name]) for name in ("catboost", "lightgbm", "gpboost", "mixed_model")}

# Times are compared with that of the first in each list.
LARGE_PEERS = ("lightgbm", "log_lightgbm", "mixed_model", "log_mixed_model", "last_value")
STANDARD_PEERS = tuple(name for name in PEERS if "lightgbm" not in name)
