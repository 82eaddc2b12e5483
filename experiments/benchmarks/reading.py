"""The time to read a million rows of ten columns, checks included, beside pandas' bare read."""

from __future__ import annotations

import tempfile
import timeit
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchmtl.data.tables import parse
from torchmtl.data.tables.header import read_table
from torchmtl.data.tables.record import Conventions

ROWS = 10**6


def tables() -> Iterator[tuple[str, pd.DataFrame, dict[str, Any]]]:
    """Each with the options that pandas needs to write and read it as CSV."""
    rng = np.random.default_rng(0)

    def columns(count: int, draw: Any, prefix: str = "x") -> dict[str, np.ndarray]:
        return {f"{prefix}{at}": draw() for at in range(count)}

    def sites() -> np.ndarray:
        return rng.choice([f"site {at}" for at in range(30)], ROWS)

    times = pd.date_range("2020", periods=ROWS, freq="min")
    usual = pd.DataFrame(columns(8, lambda: rng.normal(50, 20, ROWS).round(2)) | {"site": sites(), "time": times})
    yield "8 decimals, a label, a time", usual, {}
    yield "the same, 5% missing", usual.mask(rng.random(usual.shape) < 0.05), {}
    yield "the same, decimal commas", usual, {"sep": ";", "decimal": ","}
    yield "the same, day-first text", usual.assign(time=times.strftime("%d/%m/%Y %H:%M")), {}
    yield "9 doubles, a label", pd.DataFrame(columns(9, lambda: rng.normal(size=ROWS)) | {"site": sites()}), {}
    counts = columns(5, lambda: rng.integers(0, 1000, ROWS))
    yield "5 counts, 5 labels", pd.DataFrame(counts | columns(5, sites, "label")), {}


def read(path: Path) -> parse.Parsed:
    table = read_table(path)
    return parse.infer([table], dict.fromkeys(table.cells, "feature"), Conventions(), keep_all=False)


def records() -> Iterator[dict[str, Any]]:
    for name, frame, options in tables():
        with tempfile.TemporaryDirectory() as folder:
            frame.to_csv(csv := Path(folder, "table.csv"), index=False, **options)
            frame.to_parquet(parquet := Path(folder, "table.parquet"))
            for path, peer in ((csv, partial(pd.read_csv, **options)), (parquet, pd.read_parquet)):
                ours, theirs = (min(timeit.repeat(partial(how, path), number=1, repeat=7)) for how in (read, peer))
                yield {
                    "case": name,
                    "format": path.suffix[1:],
                    "seconds": ours,
                    "pandas": theirs,
                    "ratio": ours / theirs,
                }
