"""Offset transfer: the target is the source plus a smooth difference."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchmtl.risk.bounds import Bound
from torchmtl.risk.transfer_bounds import offset_bound
from torchmtl.transfer.base import Function, State, Transfer, check_choice, check_positive
from torchmtl.transfer.domains import Domains
from torchmtl.transfer.papers.kmm import reweighted
from torchmtl.transfer.papers.ridge import Ridge
from torchmtl.transfer.papers.similarity import KernelChoice, candidates, check_kernel

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger


class OffsetTransfer(Transfer):
    """Fits f_s to the source and f_o to the target's residuals y_t - f_s(X_t), both by ridge regression.

    Wang and Schneider (UAI 2015), section 3. It assumes that the source has the target's units and sign; if that is
    in doubt, use `TransferRegressor`. Every fit centres its labels, and a ridge is ρ in (K + ρI)⁻¹.

    Args:
        kernel: Of the source. A name has its length-scale chosen by leave-one-out; a GPyTorch kernel is used as it is.
        ridge: Of the source. None, here and below, chooses it by leave-one-out.
        offset_kernel: Of f_o.
        offset_ridge: Of f_o.
        combine: "sum" predicts f_s + f_o, which the paper's bounds cover. "refit" follows its four steps: it moves
            the source labels to y_s + f_o(X_s), and fits `kernel` to them and the target rows together.
        final_ridge: Of that last fit.
        kmm: Weight the source rows by kernel mean matching, for when the inputs shift too.
    """

    def __init__(
        self,
        *,
        kernel: KernelChoice = "rbf",
        ridge: float | None = None,
        offset_kernel: KernelChoice = "rbf",
        offset_ridge: float | None = None,
        combine: str = "sum",
        final_ridge: float | None = None,
        kmm: bool = False,
    ) -> None:
        super().__init__()
        self.kernel, self.ridge = check_kernel(kernel), check_positive(ridge, "ridge")
        self.offset_kernel = check_kernel(offset_kernel)
        self.offset_ridge = check_positive(offset_ridge, "offset_ridge")
        self.combine, self.kmm = check_choice(combine, "combine", "sum", "refit"), kmm
        self.final_ridge = check_positive(final_ridge, "final_ridge")
        if final_ridge is not None and combine == "sum":
            raise ValueError("final_ridge belongs to the last of the four steps. Pass combine='refit' with it.")

    def _learn(self, data: Domains, logger: Logger | None) -> State:
        source, target = reweighted(self.kernel, data) if self.kmm else data.source, data.target
        kernels = candidates(self.kernel, source)
        base = Ridge.tuned(kernels, self.ridge, source)
        residuals = target.labelled(target.y - base(target.x))
        offset = Ridge.tuned(candidates(self.offset_kernel, source + target), self.offset_ridge, residuals)
        state = {
            "source": base.state,
            "offset": offset.state,
            "error": offset.state["error"],
            "penalty": offset.penalty,
        }
        if self.combine == "refit":
            moved = source.labelled(source.y + offset(source.x))
            state["final"] = Ridge.tuned(kernels, self.final_ridge, moved + target).state
        return state

    def _function(self, state: State) -> Function:
        if "final" in state:
            return Ridge.restore(self.kernel, state["final"])
        base, offset = self._parts(state)
        return lambda x: base(x) + offset(x)

    def _parts(self, state: State) -> tuple[Ridge, Ridge]:
        return Ridge.restore(self.kernel, state["source"]), Ridge.restore(self.offset_kernel, state["offset"])

    def predict_source(self, X: Any) -> Tensor:
        """f_s(X)."""
        return self._parts(self._learned)[0](self._encode(self._fitted.schema, X))

    def predict_offset(self, X: Any) -> Tensor:
        """f_o(X)."""
        return self._parts(self._learned)[1](self._encode(self._fitted.schema, X))

    def bound(self, *, delta: float = 0.05, safe: bool = True) -> Bound:
        """Equations 16 to 18 on the mean squared error of f_s + f_o, term by term. It is no error bar.

        The source's leave-one-out RMSE stands for its error at the target's inputs, which cannot be observed.
        """
        return self._bound(self._learned, delta=delta, safe=safe)

    def residual_bound(self, *, delta: float = 0.05, safe: bool = True) -> Bound:
        """A simpler bound on the same error: given f_s, the offset is one ridge regression on independent residuals."""
        return self._parts(self._learned)[1].bound(delta=delta, safe=safe)

    def _bound(self, state: State, **options: Any) -> Bound:
        base, offset = self._parts(state)
        return offset_bound(
            source_risk=base.risk(base.rows),
            source_penalty=base.penalty,
            source_rows=base.count,
            offset_risk=offset.risk(offset.rows),
            offset_penalty=offset.penalty,
            target_rows=offset.count,
            offset_error=base.state["error"] ** 0.5,
            label_bound=max(base.label_bound, offset.label_bound),
            kappa=max(base.kappa, offset.kappa),
            **options,
        )

    @property
    def ridge_(self) -> float:
        return self._learned["source"]["ridge"]

    @property
    def offset_ridge_(self) -> float:
        return self._learned["offset"]["ridge"]
