import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose

import torchmtl as tm
from tests.solvers.large import rmse


def crossed(count, first, second, seed=0, noise=0.3):
    """Each of two columns adds a level. `truth` is without the noise."""
    rng, levels = np.random.default_rng(seed), np.random.default_rng(99).normal(size=(2, max(first, second)))
    frame = pd.DataFrame({"x": rng.normal(size=count), "shop": rng.integers(first, size=count)})
    frame["product"] = rng.integers(second, size=count)
    truth = frame["x"] + levels[0, frame["shop"]] + levels[1, frame["product"]]
    return frame.assign(y=truth + rng.normal(0, noise, count)), truth


def mixed_model(known, new, noise=0.3):
    """The best linear prediction, with the true variances."""

    def gram(a, b):
        return sum((a[c].to_numpy()[:, None] == b[c].to_numpy() for c in ("shop", "product")), np.outer(a["x"], b["x"]))

    return gram(new, known) @ np.linalg.solve(gram(known, known) + noise**2 * np.eye(len(known)), known["y"])


def test_a_new_combination_gets_the_effects_of_its_parts(tmp_path):
    frame, truth = crossed(400, 5, 6)
    held = frame["shop"] == frame["product"]
    model = tm.MultiTaskRegressor().fit(frame[~held], "y", ["shop", "product"])
    assert (
        model.task_columns_ == ["shop", "product"]
        and model.tasks_[:2] == ["0 / 1", "0 / 2"]
        and len(model.tasks_) == 25
    )
    assert rmse(model, frame[held], truth[held], None) < 0.15
    tm.save(model, tmp_path / "m.pt")
    typed = pl.from_pandas(frame.astype({"shop": str, "product": float}))
    assert torch.equal(tm.load(tmp_path / "m.pt").predict(typed, ["product", "shop"]), model.predict(frame))
    assert_allclose(model.explain(frame).sum(axis=1), model.predict(frame))
    assert len(model.evaluate(frame[held], "y").tasks) == 5
    assert len(model.update(frame[held], "y").tasks_) == 30


@pytest.mark.parametrize(("count", "first", "second"), [(500, 70, 30), (3600, 500, 400)], ids=["exact", "large"])
def test_crossed_columns_that_repeat_no_combination_match_a_mixed_model(count, first, second):
    (known, _), (new, _) = crossed(count, first, second), crossed(500, first, second, seed=1)
    model = tm.MultiTaskRegressor(unknown_task="shared").fit(known, "y", ["product", "shop"])
    assert model.tasks_ == sorted(set(known["shop"])) and list(model.schema_.record) == ["x", "product"]
    assert rmse(model, new, new["y"], None) < 1.03 * np.sqrt(np.mean((mixed_model(known, new) - new["y"]) ** 2))


def test_a_new_pupil_starts_from_the_school():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"age": np.tile(range(3), 100), "pupil_id": np.arange(300) // 3, "school_id": np.arange(300) // 30}
    )
    level = rng.normal(0, 2, 10)[frame["school_id"]]
    frame["y"] = level + rng.normal(0, 0.5, 100)[frame["pupil_id"]] + rng.normal(0, 0.2, 300)
    new = frame["pupil_id"] % 10 == 0
    model = tm.MultiTaskRegressor().fit(frame[~new], "y", ["school_id", "pupil_id"])
    assert list(model.schema_.record) == ["age", "school_id"]
    with pytest.raises(ValueError, match="In column 'pupil_id': The label 0 was not seen"):
        model.predict(frame[new])
    model.unknown_task = "shared"
    assert rmse(model, frame[new], level[new], None) < 0.4


def test_labels_stay_distinct_and_a_list_of_one_is_that_column():
    frame = pd.DataFrame({"x": range(12), "a": ["p / q", "p"] * 6, "b": ["r", "q / r"] * 6, "y": np.sin(range(12))})
    assert len(tm.MultiTaskRegressor().fit(frame, "y", ["a", "b"]).tasks_) == 2
    model = tm.MultiTaskRegressor().fit(frame, "y", ["a"])
    assert model.task_columns_ == ["a"] and torch.equal(model.predict(frame, ["a"]), model.predict(frame))


def test_bad_columns():
    frame, names = crossed(40, 2, 3)[0], ["shop", "product"]
    for rows, task, message in (
        (frame, ["shop", "prodct"], "no column 'prodct'"),
        (frame, ["shop", "shop"], "twice"),
        (frame.round(), ["shop", "y"], "different columns"),
        (frame.assign(shop=frame["shop"].mask(frame.index == 3)), names, "In column 'shop'.*missing at row 3"),
    ):
        with pytest.raises(ValueError, match=message):
            tm.MultiTaskRegressor().fit(rows, "y", task)
    model = tm.MultiTaskRegressor().fit(frame, "y", names)
    for rows, task, message in (
        (frame.drop(columns="shop"), None, "no column 'shop'"),
        (frame.to_numpy(), None, "must be a frame"),
        (frame, ["shop", "x"], "task columns are 'shop', 'product'"),
    ):
        with pytest.raises(ValueError, match=message):
            model.predict(rows, task)
