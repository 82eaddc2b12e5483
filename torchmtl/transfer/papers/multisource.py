"""Several sources: one transfer model for each, averaged by how well it explains the target labels."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from torchmtl.risk.bounds import Bound
from torchmtl.risk.transfer_bounds import multi_source_bound
from torchmtl.training.loggers import source_logger
from torchmtl.transfer.base import Function, State, Transfer, check_choice
from torchmtl.transfer.domains import Domains
from torchmtl.transfer.papers.cdm import CDMTransfer
from torchmtl.transfer.papers.offset import OffsetTransfer
from torchmtl.transfer.papers.ridge import Ridge
from torchmtl.transfer.papers.similarity import candidates

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger


class MultiSourceTransfer(Transfer):
    """Predicts Σ_s w_s·f_s(x), where f_s is `method` fitted on source s (Wang and Schneider, UAI 2015, section 6).

    Args:
        method: An `OffsetTransfer` (the default) or a `CDMTransfer`, whose settings every source uses.
        weighting: With n target labels,
            "leave_one_out": w = softmax(-(n/2)·log SSE_s) on held-out errors, with the fit to the target alone as one
            more candidate. It is free of the labels' units.
            "printed": the paper's w = softmax(-SSE_s - 1/(√n·λ_s)) on training errors, where λ_s is the penalty of
            the offset or the transform. It depends on the units, and rewards interpolation.
            "uniform": equal weights.
    """

    def __init__(self, method: OffsetTransfer | CDMTransfer | None = None, *, weighting: str = "leave_one_out") -> None:
        super().__init__()
        if not isinstance(method, OffsetTransfer | CDMTransfer | None):
            raise TypeError(f"method must be OffsetTransfer(...) or CDMTransfer(...), got {method!r}.")
        self.method = OffsetTransfer() if method is None else method
        self.weighting = check_choice(weighting, "weighting", "leave_one_out", "printed", "uniform")

    def _learn(self, data: Domains, logger: Logger | None) -> State:
        target, count = data.target, data.target.weight.sum()
        members = [self.method._learn(data.of(name), source_logger(logger, at)) for at, name in enumerate(data.sources)]
        state: State = {"names": list(data.sources), "members": members}
        scores = target.y.new_zeros(len(members))
        if self.weighting == "printed":
            errors = torch.stack([(target.y - f(target.x)).square() @ target.weight for f in self._members(state)])
            scores = -errors - 1 / (count.sqrt() * scores.new_tensor([member["penalty"] for member in members]))
        elif self.weighting == "leave_one_out":
            state["alone"] = Ridge.tuned(candidates(self.method.kernel, data.source + target), None, target).state
            errors = scores.new_tensor([member["error"] for member in (*members, state["alone"])])
            scores = -len(target) / 2 * (errors + 1e-12 * errors.max() + 1e-300).log()
        state["weights"] = scores.softmax(0)
        return state

    def _members(self, state: State) -> list[Function]:
        alone: list[Function] = [Ridge.restore(self.method.kernel, state["alone"])] if "alone" in state else []
        return [self.method._function(member) for member in state["members"]] + alone

    def _function(self, state: State) -> Function:
        members = self._members(state)
        return lambda x: state["weights"] @ torch.stack([member(x) for member in members])

    def bound(self, *, delta: float = 0.05, safe: bool = True, **options: float) -> Bound:
        """Σ_s w_s·bound_s on the target's mean squared error, with a term for each source. CDM needs `constant=`."""
        state = self._learned
        each: State = {"delta": delta / len(state["weights"]), "safe": safe}
        bounds = [self.method._bound(member, **each, **options) for member in state["members"]]
        bounds += [Ridge.restore(self.method.kernel, state["alone"]).bound(**each)] if "alone" in state else []
        total = multi_source_bound(bounds, state["weights"].tolist())
        names = [*(f"source {name}" for name in state["names"]), "target alone"]
        return Bound(dict(zip(names, total.terms.values(), strict=False)), total.largest_loss)

    @property
    def source_weights_(self) -> dict[str | int, float]:
        """Each source's weight, by name. With `target_only_weight_` they sum to 1."""
        return dict(zip(self._learned["names"], self._learned["weights"].tolist(), strict=False))

    @property
    def target_only_weight_(self) -> float:
        return self._learned["weights"][-1].item() if "alone" in self._learned else 0.0
