"""Kernel ridge regression on centred labels, tuned by leave-one-out: the step that the papers' methods repeat."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Covariance, TaskMatrix, Term
from torchmtl.kernels.inputs import Inputs, inputs_from_state, inputs_state
from torchmtl.risk.bounds import Bound
from torchmtl.risk.transfer_bounds import no_transfer_bound
from torchmtl.rows import Rows
from torchmtl.solvers.choose import restore, solution_state, solve
from torchmtl.solvers.posterior import Posterior, Problem
from torchmtl.transfer.domains import points, thinned
from torchmtl.transfer.papers.similarity import KernelChoice, Similarity

RIDGES = (1e2, 1e1, 1.0, 0.3, 0.1, 0.03, 1e-2, 3e-3, 1e-3, 1e-4, 1e-5, 1e-6)  # strongest first
TUNING_ROWS = 600  # leave-one-out compares settings on at most this many rows


def held_out(gram: Tensor, rows: Rows, ridges: Sequence[float]) -> Tensor:
    """Leave-one-out residuals, shape (ridges, rows), of the fit ȳ + kᵀ(K + ρ/w)⁻¹(y - ȳ). Each fold has its own ȳ."""
    root = rows.weight.sqrt()
    values, vectors = torch.linalg.eigh(gram * root * root[:, None])
    inverse = 1 / (values.clamp_min(0) + values.new_tensor(ridges)[:, None])
    y = rows.y - rows.mean(rows.y)
    of_labels, of_ones = ((inverse * (vectors.T @ (root * v))) @ vectors.T for v in (y, torch.ones_like(y)))
    return (of_labels - rows.others_mean(y) * of_ones) / (inverse @ vectors.square().T) / root


def least(errors: Tensor) -> list[int]:
    """The position of the first error that ties with the smallest, so that rounding decides nothing."""
    return (errors <= errors.min() * (1 + 1e-7)).nonzero()[0].tolist()


def for_tuning(rows: Rows) -> Rows:
    return rows[thinned(len(rows), TUNING_ROWS, rows.y.device)]


def tune(kernels: Sequence[Similarity], ridge: float | None, rows: Rows) -> tuple[Similarity, float, float]:
    """The kernel and the ridge, if none is given, of least leave-one-out error; and that mean squared error."""
    rows, ridges = for_tuning(rows), RIDGES if ridge is None else (ridge,)
    errors = torch.stack([rows.mean(held_out(k.gram(rows.x, rows.x), rows, ridges).square()) for k in kernels])
    kernel, position = least(errors)
    return kernels[kernel], ridges[position], errors[kernel, position].item()


def ridge_problem(kernel: Similarity, ridge: float, rows: Rows) -> Problem:
    covariance = Covariance((Term(kernel, TaskMatrix(rows.y.new_ones(1, 1))),))
    return Problem(covariance, points(rows.x), rows.y - rows.mean(rows.y), ridge / rows.weight)


@dataclass(frozen=True)
class Ridge:
    """f(x) = ȳ + k(x, X)(K + ρ·diag(1/w))⁻¹(y - ȳ), with the plain `state` that `restore` takes."""

    kernel: Similarity
    posterior: Posterior
    state: dict[str, Any]

    @classmethod
    def fit(cls, kernel: Similarity, ridge: float, rows: Rows, error: float | None = None) -> Ridge:
        posterior = solve(ridge_problem(kernel, ridge, rows))
        state = {
            "kernel": kernel.state,
            "ridge": ridge,
            "x": inputs_state(rows.x),
            "y": rows.y.clone(),
            "weight": rows.weight.clone(),
            "mean": rows.mean(rows.y),
            "solution": solution_state(posterior),
            "error": error,
        }
        return cls(kernel, posterior, state)

    @classmethod
    def tuned(cls, kernels: Sequence[Similarity], ridge: float | None, rows: Rows) -> Ridge:
        kernel, ridge, error = tune(kernels, ridge, rows)
        return cls.fit(kernel, ridge, rows, error)

    @classmethod
    def restore(cls, choice: KernelChoice, state: dict[str, Any]) -> Ridge:
        kernel = Similarity(choice, state["kernel"])
        return cls(kernel, restore(ridge_problem(kernel, state["ridge"], _rows(state)), state["solution"]), state)

    def __call__(self, x: Inputs) -> Tensor:
        return self.state["mean"] + self.posterior.mean(points(x))

    @property
    def rows(self) -> Rows:
        return _rows(self.state)

    @property
    def penalty(self) -> float:
        """λ = ρ/n, the penalty as the bounds count it."""
        return self.state["ridge"] / self.count

    @property
    def count(self) -> int:
        """n, the rows' total weight."""
        return max(round(self.state["weight"].sum().item()), 1)

    @property
    def label_bound(self) -> float:
        """B, the largest centred label."""
        return (self.state["y"] - self.state["mean"]).abs().max().item()

    @property
    def kappa(self) -> float:
        """κ, the root of the largest k(x, x) over the rows."""
        return self.kernel.diagonal(self.rows.x).max().sqrt().item()

    def risk(self, rows: Rows) -> float:
        """The mean squared error on `rows`."""
        return rows.mean((rows.y - self(rows.x)).square()).item()

    def bound(self, **options: Any) -> Bound:
        """The empirical risk plus the stability bound on the gap."""
        options |= {"label_bound": self.label_bound, "kappa": self.kappa}
        return no_transfer_bound(self.risk(self.rows), self.penalty, self.count, **options)


def _rows(state: dict[str, Any]) -> Rows:
    return Rows.of_one_task(inputs_from_state(state["x"]), state["y"], state["weight"])
