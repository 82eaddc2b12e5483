"""The commands as whole processes, in multiples of the time that importing torch takes."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from experiments.benchmarks.hard_data import smooth_case

ROWS, TASKS, FEATURES = 1500, 12, 8


def records() -> Iterator[dict[str, Any]]:
    (X, y, task), _ = smooth_case(ROWS, TASKS, FEATURES)
    table = pd.DataFrame(X).add_prefix("x").assign(y=y, task=task)
    with tempfile.TemporaryDirectory() as folder:
        rows, one, run = (str(Path(folder) / name) for name in ("rows.csv", "one.csv", "run"))
        table.to_csv(rows, index=False)
        table[:1].to_csv(one, index=False)
        commands = {
            "import torch": ["-c", "import torch"],
            f"fit, {ROWS:,} rows": ["-m", "torchmtl", "fit", rows, "--target", "y", "--task", "task", "--out", run],
            "predict, one row": ["-m", "torchmtl", "predict", run, one],
        }
        seconds = {name: min(_seconds(words) for _ in range(3)) for name, words in commands.items()}
    for name, taken in seconds.items():
        yield {"command": name, "seconds": taken, "times": taken / seconds["import torch"]}


def _seconds(words: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *words], check=True, capture_output=True)
    return time.perf_counter() - start
