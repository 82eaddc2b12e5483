"""What every experiment is: its settings, one repeat of its protocol, and the claims that it tests."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from experiments.claims import Claim
from torchmtl.data.datasets.modules import RepeatsDataModule


class Panel(NamedTuple):
    """One plot of a figure, with the names of its axes."""

    title: str
    x: str
    y: str


class Result(NamedTuple):
    """One measurement. A number `x` is a point on a curve, and text is a category. `theory` is a bound or a rate."""

    panel: Panel
    x: int | str
    method: str
    value: float
    theory: float = math.nan


@dataclass(kw_only=True)
class Study:
    """The fields are the keys of its config."""

    title: ClassVar[str]
    logarithmic: ClassVar[bool] = False

    experiment: str
    repeats: int
    seed: int = 0

    @property
    def origin(self) -> str:
        """What the data is. It is written wherever results are."""
        return "synthetic"

    def datamodule(self) -> RepeatsDataModule:
        return RepeatsDataModule(repeats=self.repeats, seed=self.seed)

    def repeat(self, batch: Any) -> Iterator[Result]:
        raise NotImplementedError

    def claims(self, results: pd.DataFrame) -> Iterator[Claim]:
        raise NotImplementedError


def check_sizes(name: str, sizes: list[int], least: int, most: float = math.inf) -> None:
    if not sizes or sizes != sorted(set(sizes)) or sizes[0] < least or sizes[-1] > most:
        limit = f"at least {least}" if math.isinf(most) else f"from {least} to {most}"
        raise ValueError(f"{name} must be increasing numbers, each {limit}; got {sizes}.")


def check_noise(noise: float) -> None:
    if not 0 <= noise < math.inf:
        raise ValueError(f"noise is a standard deviation, so it must be 0 or more; got {noise}.")


def squared_error(predicted: Any, y: Any) -> float:
    return float(np.mean((np.asarray(predicted) - np.asarray(y)) ** 2))
