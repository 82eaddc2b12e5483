"""IJCAI 2016, figure 3: transfer with cosine series, for offsets of several smoothnesses."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from numpy.polynomial.chebyshev import chebval

import torchmtl as tm
from experiments.claims import Claim, beats, lower, scores
from experiments.study import Panel, Result, Study, check_noise, check_sizes, squared_error
from torchmtl.risk.rates import series_exponent, transfer_exponent

RISK = Panel("Risk on the target", "target rows", "squared risk")
ALONE = "target only"


@dataclass(kw_only=True)
class SeriesRates(Study):
    """A function of smoothness γ has cosine coefficients ±U(0.5, 1)·k^-(γ+½). All offsets share their random draws."""

    title = "IJCAI 2016, figure 3: transfer with cosine series"
    logarithmic = True

    target_rows: list[int]
    source_smoothness: float
    offset_smoothness: list[float]
    offset_norm: float
    terms: int
    noise: float

    def __post_init__(self) -> None:
        check_noise(self.noise)
        check_sizes("target_rows", self.target_rows, 2)
        check_sizes("terms", [self.terms], 1)
        if len(self.target_rows) < 2 or not self.offset_smoothness:
            raise ValueError("a rate needs two or more target_rows, and one or more offset_smoothness.")

    def repeat(self, generator: np.random.Generator) -> Iterator[Result]:
        draws = generator.uniform(0.5, 1, (2, self.terms)) * generator.choice([-1, 1], (2, self.terms))
        source = _coefficients(draws[0], self.source_smoothness)
        offsets = [self.offset_norm * _coefficients(draws[1], gamma) for gamma in self.offset_smoothness]
        targets = source[:, None] + np.stack(offsets, 1)
        grid = torch.tensor(np.arange(0.5, 2 * self.terms)[:, None] / (2 * self.terms))  # keeps cosines orthonormal
        truths = _evaluate(targets, grid.numpy())
        series = partial(tm.SeriesTransfer, smoothness=self.source_smoothness, domain=(0, 1))
        for rows in self.target_rows:
            u_source, u = generator.random((rows**2, 1)), generator.random((rows, 1))
            y_source = generator.normal(_evaluate(source, u_source), self.noise)
            labels = _evaluate(targets, u) + generator.normal(0, self.noise, rows)
            cutoff, alone = None, []  # the source's cut-off is tuned once
            for gamma, y, truth in zip(self.offset_smoothness, labels, truths, strict=True):
                model = series(cutoff=cutoff, offset_smoothness=gamma).fit(u_source, y_source, u, y)
                cutoff, risk = model.source_series_.cutoff, squared_error(model.predict(grid), truth)
                yield Result(RISK, rows, _name(gamma), risk, rows ** -self._exponent(gamma))
                alone.append(squared_error(series(offset_cutoff=0).fit(u, y, u, y).source_series_(grid), truth))
            yield Result(RISK, rows, ALONE, float(np.mean(alone)), rows ** -series_exponent(self.source_smoothness))

    def _exponent(self, gamma: float) -> float:
        return transfer_exponent(self.source_smoothness, gamma, growth=2)

    def claims(self, results: pd.DataFrame) -> Iterator[Claim]:
        ordered = sorted(self.offset_smoothness)
        for gamma in ordered:
            yield beats(results, RISK.title, _name(gamma), ALONE)
        for rough, smooth in pairwise(ordered):
            yield beats(results, RISK.title, _name(smooth), _name(rough))
        for gamma in ordered:
            curve = results[results["method"] == _name(gamma)].groupby("x")["value"].mean()
            fitted, theory = -np.polyfit(np.log(curve.index.astype(float)), np.log(curve), 1)[0], self._exponent(gamma)
            says = f"The risk of {_name(gamma)} falls at least as fast as theorem 4.3 says"
            yield Claim.of(says, fitted >= theory, f"fitted exponent {fitted:.2f} against {theory:.2f}")
        fewest = results[results["x"] == self.target_rows[0]]
        ends = (scores(fewest, RISK.title, method) for method in (ALONE, _name(ordered[0])))
        yield lower("With the roughest offset and the fewest rows, target only beats transfer", *ends)


def _name(gamma: float) -> str:
    return f"transfer, γ = {gamma:g}"


def _coefficients(draws: np.ndarray, smoothness: float) -> np.ndarray:
    values = draws * np.arange(1, len(draws) + 1) ** -(smoothness + 0.5)
    return np.append(0, values / np.linalg.norm(values))


def _evaluate(coefficients: np.ndarray, u: np.ndarray) -> np.ndarray:
    """Σ_k θ_k √2 cos(πku), for each column of coefficients: cos(πku) is the Chebyshev polynomial T_k at cos(πu)."""
    return np.sqrt(2) * chebval(np.cos(np.pi * u[:, 0]), coefficients)
