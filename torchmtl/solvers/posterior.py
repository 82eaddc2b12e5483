"""The contract between solvers and everything that uses them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from torchmtl.kernels.covariance import Covariance, Points


@dataclass(frozen=True)
class Problem:
    """Solve (G + diag(noise)) α = y, where G is the covariance of the points.

    `noise` is each row's ridge over its weight: in Gaussian-process terms, its noise variance.
    """

    covariance: Covariance
    points: Points
    y: Tensor
    noise: Tensor

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: Tensor | slice) -> Problem:
        return replace(self, points=self.points[index], y=self.y[index], noise=self.noise[index])


class LeaveOneOut(NamedTuple):
    """For each row, from the fit to all other rows at the same settings and ridge."""

    residual: Tensor  # the label minus that fit
    variance: Tensor  # of the residual under the model: that fit's variance plus the row's noise


class Posterior(ABC):
    """A solved `Problem`. A solver is a subclass, called as `Solver(problem, state=None)`.

    Given the `state()` of an earlier solve of the same problem, it predicts the same bits without solving again.

    Attributes:
        name: The value of `solver=` that selects it.
        exact: Which of "mean", "variance", "leave_one_out" and "log_evidence" equal the dense solver's.
        jitter: What had to be added to the diagonal for the factorisation to succeed.
        noise_factor: For each task, the noise that the solver found over the problem's; None if it is the same.
    """

    name: str
    exact: frozenset[str] = frozenset({"mean", "variance", "leave_one_out", "log_evidence"})
    jitter: float = 0.0
    noise_factor: Tensor | None = None

    def __init__(self, problem: Problem, state: dict[str, Any] | None = None) -> None:
        self.problem = problem

    @abstractmethod
    def mean(self, points: Points) -> Tensor:
        """The fitted function, differentiable in the inputs."""

    @abstractmethod
    def variance(self, points: Points) -> Tensor:
        """The variance of the function, without noise."""

    @abstractmethod
    def joint(self, points: Points, who: Tensor) -> Tensor:
        """The function's covariance matrix, whose diagonal is `variance`. For `who`, see `Covariance.among`."""

    @abstractmethod
    def leave_one_out(self) -> LeaveOneOut:
        """Held-out residuals of the problem's rows, in their order."""

    def residuals(self) -> Tensor:
        """The labels less the mean, at the problem's rows."""
        return self.problem.y - self.mean(self.problem.points)

    @abstractmethod
    def log_evidence(self) -> Tensor:
        """log N(y | 0, G + diag(noise))."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Tensors and plain values only, of size linear in the rows."""
