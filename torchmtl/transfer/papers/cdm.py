"""Conditional distribution matching: move the source labels by a smooth scale and shift, then fit both sides."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from torchmtl.data.schema import Schema
from torchmtl.risk.bounds import Bound
from torchmtl.risk.transfer_bounds import cdm_bound
from torchmtl.solvers.dense import DensePosterior
from torchmtl.transfer.base import Function, State, Transfer, check_choice, check_positive
from torchmtl.transfer.domains import Domains
from torchmtl.transfer.papers.cdm_setup import Setup, Sides, Smooth
from torchmtl.transfer.papers.kmm import reweighted
from torchmtl.transfer.papers.matching import MatchingObjective
from torchmtl.transfer.papers.ridge import Ridge, ridge_problem, tune
from torchmtl.transfer.papers.similarity import WIDTHS, KernelChoice, candidates, check_kernel

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger

    from torchmtl.training.cdm import CDMModule


@dataclass(frozen=True)
class Pending:
    """A fit that waits for its transform to be optimised."""

    data: Domains
    sides: Sides
    setup: Setup


class CDMTransfer(Transfer):
    """Learns z = w(x)·y_s + b(x), then fits ridge regression to (X_s, z) and the target rows together.

    Wang and Schneider (UAI 2015), section 3, but **the default objective is not the paper's**. The printed one,
    L + λ(‖w - 1‖² + ‖b‖²), makes the fit to z equal the fit to the target rows alone everywhere, so at its optimum
    nothing is transferred. "pointwise" compares the two sides only at the labelled target inputs,
    ‖K_ts(K_ss + ρI)⁻¹ψ(z) - ψ(y_t)‖² + λ(‖g‖² + ‖h‖²), with w = 1 + Rg, b = Rh and R = K(K + λ_R I)⁻¹ from a wider
    kernel. Labels are centred and divided by the source's deviation first.

    Args:
        kernel: Of the source and the final fit. A name has its length-scale chosen by leave-one-out; a GPyTorch
            kernel is used as it is.
        ridge: ρ. None, here and for `penalty`, chooses it by leave-one-out.
        objective: "pointwise" or "printed".
        transform_kernel: Of R. Under "printed", R only extends w and b from the source rows to other inputs.
        transform_ridge: λ_R.
        penalty: λ. It is tuned in the closed form for a linear output kernel.
        output_kernel: "linear" or "rbf", the kernel with features ψ.
        output_width: Of the RBF output kernel, in deviations of the labels.
        optimiser: "lbfgs" or "adam" under Lightning, or "closed_form" for a linear output kernel.
        max_steps: The optimiser stops earlier on convergence.
        kmm: Weight the source rows by kernel mean matching, for when the inputs shift too.
    """

    def __init__(
        self,
        *,
        kernel: KernelChoice = "rbf",
        ridge: float | None = None,
        objective: str = "pointwise",
        transform_kernel: KernelChoice = "rbf",
        transform_ridge: float = 1.0,
        penalty: float | None = None,
        output_kernel: str = "linear",
        output_width: float = 1.0,
        optimiser: str = "lbfgs",
        max_steps: int = 1000,
        kmm: bool = False,
    ) -> None:
        super().__init__()
        self.kernel, self.ridge = check_kernel(kernel), check_positive(ridge, "ridge")
        self.objective = check_choice(objective, "objective", "pointwise", "printed")
        self.transform_kernel = check_kernel(transform_kernel)
        self.transform_ridge = check_positive(transform_ridge, "transform_ridge")
        self.penalty, self.kmm = check_positive(penalty, "penalty"), kmm
        self.output_kernel = check_choice(output_kernel, "output_kernel", "linear", "rbf")
        self.output_width = check_positive(output_width, "output_width")
        self.optimiser = check_choice(optimiser, "optimiser", "lbfgs", "adam", "closed_form")
        self.max_steps = int(check_positive(max_steps, "max_steps"))
        if optimiser == "closed_form" and output_kernel != "linear":
            raise ValueError("Only the linear output kernel has a closed form. Use optimiser='lbfgs'.")

    def module(self, *rows: Any, **options: Any) -> CDMModule:
        """The first half of `fit`, with its arguments but `logger`: a LightningModule for your own Trainer.

        Train it, then call `finish(module)`.
        """
        from torchmtl.training.cdm import CDMModule

        schema, data = self._read(*rows, **options)
        with torch.inference_mode(False), torch.no_grad():
            pending = self._prepare(data)
            optimiser = "adam" if self.optimiser == "adam" else "lbfgs"
            return CDMModule(self._objective(pending.setup), optimiser=optimiser, context=(schema, pending))

    @torch.inference_mode(False)
    @torch.no_grad()
    def finish(self, module: CDMModule) -> Self:
        """The second half of `fit`: the final fit, under the transform that `module` now holds."""
        schema: Schema = module.context[0]
        return self._keep(schema, self._conclude(module.context[1], module.to(self.device).objective, module.losses))

    def _learn(self, data: Domains, logger: Logger | None) -> State:
        pending = self._prepare(data)
        objective = self._objective(pending.setup)
        if self.optimiser == "closed_form":
            objective.start_at(pending.setup.matching.closed_form(pending.setup.penalty))
            return self._conclude(pending, objective, [])
        from torchmtl.training.cdm import CDMModule
        from torchmtl.training.driver import minimise

        module = CDMModule(objective, optimiser=self.optimiser)
        with torch.enable_grad():
            losses = minimise(module, max_steps=self.max_steps, logger=logger)
        if not module.converged:
            warnings.warn(
                f"The transform had not converged after {self.max_steps} steps. Raise max_steps.", stacklevel=3
            )
        return self._conclude(pending, objective, losses)

    def _prepare(self, data: Domains) -> Pending:
        source = reweighted(self.kernel, data) if self.kmm else data.source
        kernel, ridge, _ = tune(candidates(self.kernel, source), self.ridge, source)
        sides = Sides(kernel, ridge, source, data.target)
        if self.objective == "printed":
            (wide,) = candidates(self.transform_kernel, source, [kernel.state.get("width", 1.0)])
            return Pending(data, sides, sides.printed(Smooth.on(wide, source, self.transform_ridge), self.penalty))
        kernels = candidates(self.transform_kernel, source, WIDTHS[:4])
        smooths = [Smooth.on(wide, source, self.transform_ridge) for wide in kernels]
        return Pending(data, sides, sides.pointwise(smooths, self.penalty))

    def _objective(self, setup: Setup) -> MatchingObjective:
        width = self.output_width if self.output_kernel == "rbf" else None
        return MatchingObjective(setup.matching, setup.penalty, width, setup.unit)

    def _conclude(self, pending: Pending, objective: Any, losses: list[float]) -> State:
        sides, setup, coefficients = pending.sides, pending.setup, objective.coefficients()
        source, place = sides.source, pending.data.given.distinct()[1]
        w, b = setup.matching.moved(coefficients)
        z = setup.centre + setup.unit * (w * setup.matching.u + b)
        if setup.matching.basis is None:  # the smooth functions nearest to the free w and b
            basis = setup.smooth(source.x)
            gram = basis.T @ basis + 1e-8 * torch.eye(basis.shape[1], dtype=z.dtype, device=z.device)
            coefficients = torch.linalg.solve(gram, basis.T @ torch.stack([w - 1, b], 1)).T.flatten()
        return {
            "final": Ridge.fit(sides.kernel, sides.ridge, source.labelled(z) + sides.target).state,
            "labels": z[place],
            "target_rows": len(sides.target),
            "smooth": setup.smooth.state(),
            "coefficients": coefficients,
            "units": [source.mean(source.y), sides.source_unit, setup.centre, setup.unit],
            "losses": list(losses),
            "penalty": setup.penalty,
            "error": setup.error,
        }

    def _function(self, state: State) -> Function:
        return Ridge.restore(self.kernel, state["final"])

    def scale_and_shift(self, X: Any) -> tuple[Tensor, Tensor]:
        """w(X) and b(X) in the labels' own units: a source label y at x stands for w(x)·y + b(x) on the target."""
        state = self._learned
        basis = Smooth.restore(self.transform_kernel, state["smooth"])(self._encode(self._fitted.schema, X))
        g, h = (basis @ part for part in state["coefficients"].chunk(2))
        source_centre, source_unit, centre, unit = state["units"]
        w = (1 + g) * unit / source_unit
        return w, centre + unit * h - w * source_centre

    def bound(self, *, constant: float, delta: float = 0.05, safe: bool = True) -> Bound:
        """Theorem 2 on the target's mean squared error, term by term. It is neither an error bar nor a certificate.

        `constant` is the theorem's C, which has no known value. The mismatch is always the printed L under a linear
        output kernel, whichever objective was minimised.
        """
        return self._bound(self._learned, constant=constant, delta=delta, safe=safe)

    def _bound(self, state: State, **options: Any) -> Bound:
        final, labels = Ridge.restore(self.kernel, state["final"]), state["target_rows"]
        source, target = final.rows[:-labels], final.rows[-labels:]
        alone = [ridge_problem(final.kernel, final.state["ridge"], rows) for rows in (source, target)]
        centred = [
            replace(side, y=rows.y - state["units"][2]) for side, rows in zip(alone, (source, target), strict=True)
        ]
        dual = torch.cat([DensePosterior(centred[0]).alpha, -DensePosterior(centred[1]).alpha])
        rows = final.posterior.problem.points
        count = max(round(target.weight.sum().item()), 1)
        gap = cdm_bound(
            mismatch=(dual @ alone[0].covariance.times(rows, dual, rows)).clamp_min(0).item(),
            embedding_penalty=final.state["ridge"] / count,
            penalty=final.penalty,
            source_rows=max(final.count - count, 1),
            target_rows=count,
            label_bound=final.label_bound,
            kappa=final.kappa,
            **options,
        )
        return Bound({"empirical risk": final.risk(final.rows), **gap.terms}, gap.largest_loss)

    @property
    def transformed_labels_(self) -> Tensor:
        """z, for each source row that has a label and a positive weight."""
        return self._learned["labels"]

    @property
    def penalty_(self) -> float:
        return self._learned["penalty"]

    @property
    def losses_(self) -> list[float]:
        """The objective after each step of the optimiser."""
        return self._learned["losses"]
