"""The default model's likelihood on one block of rows, with what its gradient and curvature need, analytically.

With A the covariance of the labels, α = A⁻¹y and W = A⁻¹ - ααᵀ, the negative log-likelihood has the gradient
½ Σ W∘∂A, and the average information ½ (∂_i A α)ᵀ A⁻¹ (∂_j A α) stands in for its Hessian. So each hyperparameter
needs one vector, ∂A α, and one number, Σ W∘∂A. Both come from matrix products with the kernel's own values.
"""

from __future__ import annotations

import torch
from torch import Tensor

from torchmtl.gp.blocks import Block, Latent
from torchmtl.gp.model import NOISE_FLOOR, NOISE_SWING, Model, Values
from torchmtl.kernels.blend import BlendKernel, squared_distances
from torchmtl.kernels.inputs import dense_part
from torchmtl.solvers.linalg import cholesky_solve, inverse, try_cholesky

_PATCH_ROWS = 256  # few enough to follow the triangle and stay in cache


class _Patch:
    """Some rows of one part's matrix, from the diagonal rightwards, with the pieces that its derivatives reuse."""

    def __init__(self, part: _Part, rows: slice, stop: int) -> None:
        self.rows, self.columns, self.beyond = rows, slice(rows.start, stop), slice(rows.stop, stop)
        self.height, columns, kernel = rows.stop - rows.start, self.columns, part.kernel
        self.squared = squared_distances(part.z[rows], part.z[columns])
        self.sparse = None
        if (inner := part.block.sparse_inner) is not None:
            apart = inner.diagonal()[rows, None] + inner.diagonal()[columns] - 2 * inner[rows, columns]
            self.sparse = kernel.slopes[-1] * inner[rows, columns], kernel.scales[-1] ** 2 * apart
            self.squared += self.sparse[1]
        self.decay, self.rough, self.smooth = kernel.profiles(self.squared)
        self.values = (self.rough + self.smooth).addmm_(part.x[rows], part.x[columns].T)
        if self.sparse:
            self.values += self.sparse[0]
        self.pairs = part.dense[rows, None], part.dense[columns]
        for extra in kernel.extras:
            self.values += extra(*self.pairs)
        self.coupling = part.coupling(rows, columns)

    def multiply(self, out: Tensor, matrix: Tensor, vectors: Tensor) -> None:
        """Add to `out` this patch's share of a symmetric matrix times `vectors`, its mirror image included."""
        out[self.rows] += _product(matrix, vectors[self.columns])
        out[self.beyond] += matrix[:, self.height :].T @ vectors[self.rows]


class _Part:
    """The shared or the own term of A."""

    def __init__(self, model: Model, name: str, block: Block) -> None:
        self.model, self.name, self.block, self.task = model, name, block, block.points.task
        self.kernel: BlendKernel = model.blend(name)
        self.z, self.x = self.kernel.stretch(block.points.x), self.kernel.tilt(block.points.x)
        self.dense, self.factor = dense_part(block.points.x), model.gain(name)[self.task, None]
        if name == "shared":
            self.factor = self.factor * model.values["loadings"][self.task]
        step = _PATCH_ROWS if self.task.is_cpu else len(block)
        self.patches = [
            _Patch(self, slice(start, min(start + step, run.stop)), run.stop)
            for run in ([slice(0, len(block))] if name == "shared" else block.task_runs)
            for start in range(run.start, run.stop, step)
        ]

    def coupling(self, rows: slice, columns: slice) -> Tensor:
        """The task matrix, for each pair of rows."""
        if self.name == "shared":
            return self.factor[rows] @ self.factor[columns].T
        return torch.where(self.task[rows, None] == self.task[columns], self.factor[rows].square(), 0)

    def kernel_derivatives(self, w: Tensor, alpha: Tensor) -> Values:
        kernel, z, x, size = self.kernel, self.z, self.x, len(alpha)
        named = {name.partition(".")[2]: v for name, v in self.model.values.items() if name.startswith(self.name)}
        out = {field: alpha.new_zeros(size + 1, len(values)) for field, values in named.items() if field != "gain"}
        scales, slopes = out["scales"][:, : z.shape[1]], out["slopes"][:, : x.shape[1]]
        powers = torch.cat([z, z.square(), torch.ones_like(alpha)[:, None]], 1)
        powers_alpha, x_alpha, products = powers * alpha[:, None], x * alpha[:, None], torch.zeros_like(powers)
        for patch in self.patches:
            rows, columns = patch.rows, patch.columns
            twice = w[rows, columns] * 2  # entries off the diagonal square stand for their mirror images too
            twice[:, : patch.height] /= 2
            smooth = patch.smooth * patch.coupling
            slope = (patch.decay * patch.coupling).addcmul_(smooth, kernel.ratio)  # -k'(r)/r
            changes = {"rough": patch.rough * patch.coupling, "smooth": smooth, "ratio": smooth * patch.squared}
            if patch.sparse:
                changes |= {"slopes": patch.sparse[0] * patch.coupling, "scales": -slope * patch.sparse[1]}
            for extra in kernel.extras:
                changes |= {field: change * patch.coupling for field, change in extra.derivatives(*patch.pairs).items()}
            for field, change in changes.items():
                patch.multiply(out[field][:, -1], change, alpha)
                out[field][-1, -1] += change.flatten() @ twice.flatten()
            patch.multiply(products, slope, powers_alpha)
            patch.multiply(slopes, patch.coupling, x_alpha)
            scales[-1] -= _spread(z[rows], _product(slope.mul_(twice), powers[columns])).sum(0)
            slopes[-1] += (x[rows] * _product(twice.mul_(patch.coupling), x[columns])).sum(0)
        scales[:-1] = -_spread(z, products)
        slopes[:-1] *= x
        out["ratio"] *= kernel.ratio / -2
        return {f"{self.name}.{field}": table for field, table in out.items()}

    def task_derivatives(self, w: Tensor, alpha: Tensor) -> Values:
        gain, task, shared = self.model.gain(self.name), self.task, self.name == "shared"
        factor = self.factor if shared else torch.ones_like(self.factor)
        products, traces = torch.zeros_like(factor), torch.zeros_like(factor)
        by_task = alpha.new_zeros(len(alpha), len(gain) if shared else 0)  # K α, summed over each task's columns
        for patch in self.patches:
            rows, columns = patch.rows, patch.columns
            values = patch.values if shared else patch.values * patch.coupling
            patch.multiply(products, values, factor * alpha[:, None])
            patch.multiply(traces, values * w[rows, columns], 2 * factor)
            if shared:
                by_task[rows].scatter_add_(1, task[columns].expand_as(values), values * alpha[columns])
                mirror = values[:, patch.height :] * alpha[rows, None]
                by_task[patch.beyond] += (
                    mirror.new_zeros(len(gain), mirror.shape[1]).index_add_(0, task[rows], mirror).T
                )
        if not shared:
            return {"own.gain": _by_task(2 * products[:, 0], traces[:, 0], task, len(gain))}
        out = {"shared.gain": alpha.new_zeros(len(alpha) + 1, len(gain))}
        for rank, loading in enumerate(self.model.values["loadings"].T):
            table = _by_task(products[:, rank], traces[:, rank], task, len(gain))
            table[:-1].addcmul_(factor[:, rank, None], by_task)
            out[f"loading.{rank}"] = table.mul_(gain)
            out["shared.gain"].addcmul_(table, loading)
        return out


def _product(matrix: Tensor, vectors: Tensor) -> Tensor:
    """matrix @ vectors, in the orientation in which BLAS is twice as quick for few columns."""
    return matrix @ vectors if vectors.ndim == 1 else (vectors.T @ matrix.T).T


def _spread(z: Tensor, products: Tensor) -> Tensor:
    """Σ_j G_ij (z_i - z_j)² for each feature, from G @ [z, z², 1]."""
    width = z.shape[1]
    return z.square() * products[:, -1:] - 2 * z * products[:, :width] + products[:, width:-1]


def _by_task(products: Tensor, traces: Tensor, task: Tensor, num_tasks: int) -> Tensor:
    """The table for a hyperparameter of each task that touches that task's rows alone."""
    table = products.new_zeros(len(task) + 1, num_tasks).scatter_(1, task[:, None], products[:, None])
    table[-1].index_add_(0, task, traces)
    return table


class BlockLikelihood:
    """`loss` is the negative log-likelihood of a block, up to a constant; infinite if A does not factorise."""

    def __init__(self, model: Model, block: Block, latent: Latent) -> None:
        self.model, self.block, self.latent, self.noise = model, block, latent, model.noise_at(block.points)
        self.parts = [_Part(model, name, block) for name in ("shared", "own") if model.has(name)]
        mean = model.values["mean"].mul(2).exp() if "mean" in model.values else latent.y.new_zeros(1)
        system = mean.repeat(len(block), len(block))
        system.diagonal().add_(self.noise / block.weight)
        for part in self.parts:
            for patch in part.patches:
                system[patch.rows, patch.columns].addcmul_(patch.values, patch.coupling)
        for run in block.task_runs:
            system[run, run] += self._level(run)
        self._precision: Tensor | None = None
        self.loss = latent.y.new_full((), torch.inf)
        if (factor := try_cholesky(system)) is not None:
            self.factor, self.alpha = factor, cholesky_solve(factor, latent.y)
            self.loss = latent.y @ self.alpha / 2 + factor.diagonal().log().sum() + block.side_loss(latent, self.noise)

    def _level(self, run: slice) -> Tensor:
        task = self.block.points.task[run]
        return torch.where(task[:, None] == task, self.model.values["level"].exp(), 0)

    @property
    def precision(self) -> Tensor:  # not a cached_property, whose lock would make the blocks wait for each other
        if self._precision is None:
            self._precision = inverse(self.factor)
        return self._precision

    def derivatives(self, bending: Latent | None) -> Values:
        """For each entry of each hyperparameter, a column that holds ∂A α and then Σ W∘∂A.

        `bending` is the derivative of the labels by the warp's power. A change ∂y acts as ∂A α = -2 ∂y would.
        """
        block, alpha = self.block, self.alpha
        w = torch.addr(self.precision, alpha, alpha, alpha=-1)
        out = {"level": alpha.new_zeros(len(block) + 1, 1)}
        for run in block.task_runs:
            level = self._level(run)
            out["level"][run, 0] = level @ alpha[run]
            out["level"][-1] += (level * w[run, run]).sum()
        for part in self.parts:
            out |= part.kernel_derivatives(w, alpha) | part.task_derivatives(w, alpha)
        if bending is not None:
            gradient = alpha @ bending.y + (bending.scatter / self.noise).sum() / 2 - bending.log_jacobian
            out["power"] = 2 * torch.cat([-bending.y, gradient[None]])[:, None]
        noise, free = self.noise, self.noise - NOISE_FLOOR
        traces = w.diagonal() / block.weight + (block.repeats - self.latent.scatter / noise) / noise
        return out | self._by_noise(free * alpha / block.weight, free * traces)

    def repeat_derivatives(self, bending: Latent | None) -> Values:
        """Rows whose inner products are the curvature that comes from the scatter of twins."""
        repeated, scatter = self.block.repeats > 0, self.latent.scatter
        root = (self.block.repeats + scatter / self.noise).sqrt() / 2
        out = {name: table[:-1][repeated] for name, table in self._by_noise(root, root).items()}
        if bending is not None:
            out["power"] = (-root * bending.scatter / scatter)[repeated, None]
        return out

    def _by_noise(self, products: Tensor, traces: Tensor) -> Values:
        out = {"noise": _by_task(products, traces, self.block.points.task, len(self.model.noise))}
        x = dense_part(self.block.points.x)
        slope = 1 - (self.model.noise_swing(x) / NOISE_SWING).square()
        layout = self.model.layout
        for name, columns in {"slopes": x[:, : layout.smooth] * slope[:, None], "gaps": x[:, layout.flags]}.items():
            if f"noise.{name}" in self.model.values:
                out[f"noise.{name}"] = torch.cat([products[:, None] * columns, traces[None] @ columns])
        return out
