"""Tables of shops' sales, for the commands that use a saved model."""

import numpy as np
import pandas as pd

SHOPS = ["Lyon", "Paris", "=Nice"]


def sales(rows, seed, shops=SHOPS):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"shop": np.resize(shops, rows), "price": rng.uniform(1, 5, rows).round(3)})
    frame["kind"], frame["w"] = rng.choice(["a", "b"], rows), rng.integers(1, 4, rows)
    frame["lot_id"] = 100 * seed + np.arange(rows) // 6
    level = 50 + 3 * frame["shop"].str.len() + 4 * (frame["kind"] == "b") + np.sin(frame["lot_id"])
    return frame.assign(y=(level - 5 * frame["price"] + rng.normal(0, 0.5, rows)).round(3))


def arguments(model, frame):
    """For the Python API: the rows that the model predicts, and their tasks if it takes any."""
    own = frame if hasattr(model, "tasks_") else frame[frame["shop"] == "Lyon"]
    return own, {"task": own["shop"]} if own is frame else {}


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
