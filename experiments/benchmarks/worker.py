"""Runs one method on one input in a process of its own, so that its imports, time and memory are its alone."""

from __future__ import annotations

import json
import pickle
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from experiments.benchmarks.rows import Rows

WARM_BELOW = 8.0  # seconds: a quicker run is repeated, since first calls pay for imports made on demand


class Result(NamedTuple):
    """`seconds` leaves out the imports and `cold` counts them; neither counts reading the rows."""

    seconds: float
    cold: float
    gigabytes: float
    prediction: np.ndarray


def measure(method: str, imports: str, *parts: Any, **options: Any) -> Result:
    """Run `module:function` on the parts, after importing the space-separated `imports`."""
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder) / "job"
        job.write_bytes(pickle.dumps((method, imports, [tuple(part) for part in parts], options)))
        subprocess.run([sys.executable, "-B", "-m", __name__, job], check=True, cwd=Path(__file__).parents[2])
        return Result(*json.loads(job.with_suffix(".json").read_text()), np.load(job.with_suffix(".npy")))


def peak_gigabytes() -> float:
    """Of this program. On Linux, `ru_maxrss` would count the parent's memory at the time of the fork."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(line.split()[1]) * 1024 / 1e9 for line in lines if line.startswith("VmHWM")), float("nan"))


def _work(job: Path) -> None:
    method, imports, parts, options = pickle.loads(job.read_bytes())
    start = time.perf_counter()
    module, name = method.split(":")
    function = getattr(import_module(module), name)
    for needed in imports.split():
        import_module(needed)
    importing, times, peaks = time.perf_counter() - start, [], []
    while not times or (len(times) < 3 and sum(times) < WARM_BELOW):
        start = time.perf_counter()
        prediction = np.asarray(function(*(Rows(*part) for part in parts), **options))
        times.append(time.perf_counter() - start)
        peaks.append(peak_gigabytes())
    np.save(job.with_suffix(".npy"), prediction)
    job.with_suffix(".json").write_text(json.dumps([min(times), importing + times[0], peaks[0]]))


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
