"""The methods that the papers compare with. All take the same `fit` arguments as the transfer methods."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchmtl.kernels.inputs import Inputs, dense_part, inputs_from_state, inputs_state
from torchmtl.risk.bounds import Bound
from torchmtl.rows import Rows
from torchmtl.training.loggers import source_logger
from torchmtl.transfer.base import Function, State, Transfer, check_positive
from torchmtl.transfer.domains import Domains, points
from torchmtl.transfer.papers import manifold
from torchmtl.transfer.papers.kmm import reweighted
from torchmtl.transfer.papers.offset import OffsetTransfer
from torchmtl.transfer.papers.ridge import Ridge, tune
from torchmtl.transfer.papers.similarity import KernelChoice, Similarity, candidates, check_kernel, squared_distances

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger

__all__ = ["KMM", "WDA", "OptDA", "Pooled", "SourceOnly", "TargetOnly"]


class _OneFit(Transfer):
    """One ridge regression on centred labels.

    Args:
        kernel: A name has its length-scale chosen by leave-one-out; a GPyTorch kernel is used as it is.
        ridge: ρ in (K + ρI)⁻¹. None chooses it by leave-one-out.
    """

    def __init__(self, *, kernel: KernelChoice = "rbf", ridge: float | None = None) -> None:
        super().__init__()
        self.kernel, self.ridge = check_kernel(kernel), check_positive(ridge, "ridge")

    def _rows(self, data: Domains) -> Rows:
        raise NotImplementedError

    def _learn(self, data: Domains, logger: Logger | None) -> State:
        rows = self._rows(data)
        return Ridge.tuned(candidates(self.kernel, rows), self.ridge, rows).state

    def _function(self, state: State) -> Function:
        return Ridge.restore(self.kernel, state)

    @property
    def ridge_(self) -> float:
        return self._learned["ridge"]


class TargetOnly(_OneFit):
    """Ridge regression on the target rows alone."""

    def _rows(self, data: Domains) -> Rows:
        return data.target

    def bound(self, *, delta: float = 0.05, safe: bool = True) -> Bound:
        """Theorem 1 of Wang and Schneider (UAI 2015) on the target's mean squared error. It is no error bar."""
        return Ridge.restore(self.kernel, self._learned).bound(delta=delta, safe=safe)


class SourceOnly(_OneFit):
    """Ridge regression on the source rows alone. It needs no target rows."""

    needs_labels = False

    def _rows(self, data: Domains) -> Rows:
        return data.source


class Pooled(_OneFit):
    """Ridge regression on the source and target rows as one sample."""

    def _rows(self, data: Domains) -> Rows:
        return data.source + data.target


class KMM(_OneFit):
    """Kernel mean matching (Huang et al. 2007): `Pooled`, with source rows weighted to resemble the target's inputs.

    It corrects a shift of the inputs only, and needs target inputs but no target labels.
    """

    needs_labels = False

    def _rows(self, data: Domains) -> Rows:
        return reweighted(self.kernel, data) + data.target

    def _learn(self, data: Domains, logger: Logger | None) -> State:
        state, (source, place) = super()._learn(data, logger), data.given.distinct()
        return {**state, "matching": (state["weight"][: len(source)] / source.weight)[place]}

    @property
    def weights_(self) -> Tensor:
        """β, for each source row that has a label and a positive weight."""
        return self._learned["matching"]


class WDA(Transfer):
    """The distribution-weighted rule (Mansour et al. 2008): Σ_s D_s(x)·h_s(x) / Σ_s D_s(x).

    D_s is a Gaussian kernel estimate of the density of source s's inputs, and h_s is `method` fitted on that source.

    Args:
        method: An `OffsetTransfer` by default.
        bandwidth: Of the density estimates, in the inputs' units. None uses Scott's rule on standardised inputs.
    """

    def __init__(self, method: Transfer | None = None, *, bandwidth: float | None = None) -> None:
        super().__init__()
        if not isinstance(method, Transfer | None):
            raise TypeError(f"method must be a transfer method such as OffsetTransfer(...), got {method!r}.")
        self.method = OffsetTransfer() if method is None else method
        self.bandwidth = check_positive(bandwidth, "bandwidth")

    def _learn(self, data: Domains, logger: Logger | None) -> State:
        (scaling,) = candidates("rbf", data.source, [1.0])
        features = max(dense_part(data.source.x).shape[1], 1)
        scott = (len(data.source) / len(data.sources)) ** (-1 / (features + 4))
        return {
            "members": [
                self.method._learn(data.of(name), source_logger(logger, at)) for at, name in enumerate(data.sources)
            ],
            "inputs": [inputs_state(rows.x) for rows in data.sources.values()],
            "shares": [rows.weight / rows.weight.sum() for rows in data.sources.values()],
            "scaling": scaling.state if self.bandwidth is None else None,
            "bandwidth": self.bandwidth or scott,
        }

    def _function(self, state: State) -> Function:
        members = [self.method._function(member) for member in state["members"]]
        scaled = (lambda x: x) if state["scaling"] is None else Similarity("rbf", state["scaling"]).scaled
        samples = [scaled(inputs_from_state(x)) for x in state["inputs"]]

        def log_density(sample: Inputs, share: Tensor, x: Inputs) -> Tensor:
            blocks = (squared_distances(sample, x[rows]).T for rows in points(x).blocks(len(sample)))
            return torch.cat([(share.log() - d / (2 * state["bandwidth"] ** 2)).logsumexp(1) for d in blocks])

        def function(x: Inputs) -> Tensor:
            logs = [log_density(*pair, scaled(x)) for pair in zip(samples, state["shares"], strict=True)]
            return (torch.stack(logs).softmax(0) * torch.stack([member(x) for member in members])).sum(0)

        return function


class OptDA(Transfer):
    """Conditional-probability multi-source adaptation (Chattopadhyay et al. 2011). It needs `X_unlabelled`.

    It labels the unlabelled rows with the mixture of source models that is smoothest on their neighbour graph. Then it
    minimises (f - y)ᵀJ(f - y)/tr J + γ_A‖f‖² + γ_I·fᵀLf/N² over all N target rows, where J is 1 at the labelled rows
    and θ at the others, and L is the normalised Laplacian I - D^(-1/2)·W·D^(-1/2) of the neighbour graph W.

    Args:
        kernel: A name has its length-scale chosen by leave-one-out; a GPyTorch kernel is used as it is.
        ridge: Of the source models. None chooses it by leave-one-out.
        theta: θ. None chooses among 0.1, ..., 0.9 by leave-one-out on the labelled rows.
        ambient_penalty: γ_A.
        graph_penalty: γ_I.
        neighbours: Of each row in the graph.
    """

    def __init__(
        self,
        *,
        kernel: KernelChoice = "rbf",
        ridge: float | None = None,
        theta: float | None = None,
        ambient_penalty: float = 0.014,
        graph_penalty: float = 0.01,
        neighbours: int = 10,
    ) -> None:
        super().__init__()
        self.kernel, self.ridge = check_kernel(kernel), check_positive(ridge, "ridge")
        self.theta, self.neighbours = check_positive(theta, "theta"), int(check_positive(neighbours, "neighbours"))
        self.ambient_penalty = check_positive(ambient_penalty, "ambient_penalty")
        self.graph_penalty = check_positive(graph_penalty, "graph_penalty")

    def _learn(self, data: Domains, logger: Logger | None) -> State:
        others, size = data.unlabelled, len(data.unlabelled) + len(data.target)
        if len(others) < 2 or size > manifold.LARGEST_GRAPH:
            raise ValueError(
                f"OptDA needs 2 or more unlabelled target rows and at most {manifold.LARGEST_GRAPH:,} target rows in "
                f"all, but has {len(others)} and {size}. Pass such a sample as X_unlabelled."
            )
        kernels = candidates(self.kernel, data.source)
        models = [Ridge.tuned(kernels, self.ridge, rows) for rows in data.sources.values()]
        guesses = torch.stack([model(others) for model in models], 1)
        kernel = tune([model.kernel for model in models], self.ridge, data.source)[0]
        mixture = manifold.smoothest_mixture(guesses, manifold.laplacian(kernel.scaled(others), self.neighbours))
        rows = data.target + Rows.of_one_task(others, guesses @ mixture, torch.ones_like(guesses[:, 0]))
        graph = manifold.laplacian(kernel.scaled(rows.x), self.neighbours) * self.graph_penalty / size**2
        thetas = [step / 10 for step in range(1, 10)] if self.theta is None else [self.theta]
        fit = manifold.fit(kernel.gram(rows.x, rows.x), graph, self.ambient_penalty, rows, len(data.target), thetas)
        weights = {"names": list(data.sources), "mixture": mixture}
        return {**fit, **weights, "kernel": kernel.state, "x": inputs_state(rows.x)}

    def _function(self, state: State) -> Function:
        kernel, seen = Similarity(self.kernel, state["kernel"]), inputs_from_state(state["x"])
        return lambda x: (
            state["mean"]
            + torch.cat([state["alpha"] @ kernel.gram(seen, x[rows]) for rows in points(x).blocks(len(seen))])
        )

    @property
    def source_weights_(self) -> dict[str | int, float]:
        """The mixture of source models, by name."""
        return dict(zip(self._learned["names"], self._learned["mixture"].tolist(), strict=True))

    @property
    def theta_(self) -> float:
        return self._learned["theta"]
