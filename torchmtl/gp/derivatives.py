"""The default model's likelihood on a batch of blocks, with what its gradient and curvature need, analytically.

With A the covariance of the labels, α = A⁻¹y and W = A⁻¹ - ααᵀ, the negative log-likelihood has the gradient
½ Σ W∘∂A, and the average information ½ (∂_i A α)ᵀ A⁻¹ (∂_j A α) stands in for its Hessian. So each hyperparameter
needs one vector, ∂A α, and one number, Σ W∘∂A. Both come from matrix products with the kernel's own values.
A *table* has a column for each entry of a hyperparameter, which holds that vector and then that number.
"""

from __future__ import annotations

import torch
from torch import Tensor

from torchmtl.gp.batch import Batch, Tiles
from torchmtl.gp.blocks import Latent
from torchmtl.gp.model import NOISE_FLOOR, NOISE_SWING, Model, Values
from torchmtl.gp.prior import Derivatives
from torchmtl.kernels.blend import squared_distances
from torchmtl.kernels.inputs import Inputs, dense_part
from torchmtl.solvers.linalg import cholesky_or_nan, cholesky_solve, inverse


class _Part:
    """The shared or the own term of A, with the pieces that its derivatives reuse."""

    def __init__(self, model: Model, name: str, tiles: Tiles) -> None:
        self.model, self.name, self.tiles = model, name, tiles
        self.kernel = kernel = model.blend(name)
        sparse = tiles.inner is not None
        z = tiles.x[..., : len(kernel.scales) - sparse]
        self.z = (z - z.mean(1, keepdim=True)) * kernel.scales[: z.shape[-1]]
        x = tiles.x[..., : len(kernel.slopes) - sparse]
        self.x = x * kernel.slopes[: x.shape[-1]].sqrt()
        self.squared, self.sparse = squared_distances(self.z, self.z), None
        if tiles.inner is not None:
            norms = tiles.inner.diagonal(0, 1, 2)
            apart = (norms[:, :, None] + norms[:, None]).sub_(tiles.inner, alpha=2)
            self.sparse = kernel.slopes[-1] * tiles.inner, apart.mul_(kernel.scales[-1] ** 2)
            self.squared += self.sparse[1]
        self.decay, self.rough, self.smooth = kernel.profiles(self.squared)
        self.values = (self.rough + self.smooth).baddbmm_(self.x, self.x.mT)
        if self.sparse:
            self.values += self.sparse[0]
        self.pairs = tiles.x[:, :, None], tiles.x[:, None]
        for extra in kernel.extras:
            self.values += extra(*self.pairs)
        self.factor = model.gain(name)[tiles.task, None]
        if name == "shared":
            self.factor = self.factor * model.values["loadings"][tiles.task]
        self.coupling = (self.factor @ self.factor.mT).mul_(tiles.mask)

    def rounding(self) -> Tensor:
        """The size of the numbers that cancel in its distances, as it shows in A."""
        kernel = self.kernel
        reach = (self.z.square().sum(-1) * self.factor.square().sum(-1)).max()
        return (reach * (kernel.rough + kernel.smooth * kernel.ratio))[0]

    def kernel_tables(self, w: Tensor, alpha: Tensor) -> Values:
        """For the tiles of W, and α in shape (tiles, rows, 1)."""
        kernel, z, x, coupling = self.kernel, self.z, self.x, self.coupling
        smooth, coupled = self.smooth * coupling, w * coupling
        slope = (self.decay * coupling).addcmul_(smooth, kernel.ratio)  # -k'(r)/r
        columns = {"rough": _column(self.rough * coupling, w, alpha), "smooth": _column(smooth, w, alpha)}
        columns["ratio"] = _column(smooth.mul_(self.squared).mul_(kernel.ratio / -2), w, alpha)
        for extra in kernel.extras:
            for field, change in extra.derivatives(*self.pairs).items():
                columns[field] = _column(change * coupling, w, alpha)
        powers = torch.cat([z, z.square(), torch.ones_like(alpha)], -1)
        columns["scales"] = (
            -_spread(z, _product(slope, powers * alpha)),
            -_spread(z, _product(slope * w, powers)).sum((0, 1)),
        )
        columns["slopes"] = x * _product(coupling, x * alpha), (x * _product(coupled, x)).sum((0, 1))
        if self.sparse:
            for field, change in {"slopes": self.sparse[0] * coupling, "scales": -slope * self.sparse[1]}.items():
                (products, traces), (last, trace) = columns[field], _column(change, w, alpha)
                columns[field] = torch.cat([products, last], -1), torch.cat([traces, trace])
        return {f"{self.name}.{field}": _table(self.tiles, *column) for field, column in columns.items()}

    def gain_rows(self, w: Tensor, alpha: Tensor) -> Tensor:
        """The own gain's derivative: see `Derivatives.of_task`."""
        term = self.values * self.coupling
        return 2 * self.tiles.by_point(torch.cat([_product(term, alpha), term.mul_(w).sum(-1, keepdim=True)], -1))

    def loading_tables(self, w: Tensor, alpha: Tensor) -> Values:
        tiles, gain, values = self.tiles, self.model.gain(self.name), self.values * self.tiles.mask
        products = tiles.by_point(_product(values, self.factor * alpha))
        traces = tiles.by_point(_product(values * w, 2 * self.factor))
        slot = tiles.task + len(gain) * torch.arange(len(values), device=w.device)[:, None]
        by_task = values.new_zeros(len(values) * len(gain), values.shape[1])  # K α, summed over each task's columns
        by_task.index_add_(0, slot.flatten(), values.mul_(alpha).flatten(0, 1))
        by_task = tiles.by_point(by_task.unflatten(0, (len(values), -1)).mT)
        task, out = tiles.by_point(tiles.task), {}
        for rank, factor in enumerate(tiles.by_point(self.factor).T):
            rows = (by_task * factor[:, None]).scatter_add_(1, task[:, None], products[:, rank, None])
            total = torch.zeros_like(gain).index_add_(0, task, traces[:, rank])
            out[f"loading.{rank}"] = torch.cat([rows, total[None]]).mul_(gain)
        return out


def _product(symmetric: Tensor, vectors: Tensor) -> Tensor:
    """symmetric @ vectors, in the orientation in which BLAS is quicker for few columns."""
    return (vectors.mT @ symmetric).mT


def _column(change: Tensor, w: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    return _product(change, alpha), (change.flatten() @ w.flatten())[None]


def _table(tiles: Tiles, products: Tensor, traces: Tensor) -> Tensor:
    return torch.cat([tiles.by_point(products), traces[None]])


def _spread(z: Tensor, products: Tensor) -> Tensor:
    """Σ_j G_ij (z_i - z_j)² for each feature, from G @ [z, z², 1]."""
    width = z.shape[-1]
    return z.square() * products[..., -1:] - 2 * z * products[..., :width] + products[..., width:-1]


class Likelihood:
    """The matrices have the precision of the batch, and the sums that of the labels.

    Attributes:
        loss: The negative log-likelihood, up to a constant; infinite if A does not factorise.
        condition: Roughly how many times rounding is magnified; NaN if A does not factorise.
        factor, alpha: For each block, the Cholesky factor of A, and α as a column.
        precision: A⁻¹, once `derivatives` has been called.
    """

    def __init__(self, model: Model, batch: Batch, latent: Latent) -> None:
        rows, own = batch.joined, batch.own
        self.model, self.batch, self.latent, self.noise = model, batch, latent, model.noise_at(rows.points)
        model = model.to(batch.dtype)
        names = {"shared": batch.whole, "own": own}
        self.parts = {name: _Part(model, name, tiles) for name, tiles in names.items() if model.has(name)}
        if shared := self.parts.get("shared"):
            system = (batch.whole.mask * model.values["mean"].mul(2).exp()).addcmul_(shared.values, shared.coupling)
        else:
            system = torch.zeros_like(batch.whole.mask)
        self.level = own.mask * model.values["level"].exp()
        within = self.level.addcmul(part.values, part.coupling) if (part := self.parts.get("own")) else self.level
        system.view(-1).index_add_(0, own.entries, within.flatten())  # type: ignore[arg-type]
        noise, y = batch.padded(torch.stack([self.noise / rows.weight, latent.y], 1).to(system)).split(1, -1)
        largest = system.diagonal(0, 1, 2).add_(noise[..., 0] + (1 - batch.real)).max()
        self.factor = cholesky_or_nan(system)
        self.alpha = cholesky_solve(self.factor, y)
        loss = (y * self.alpha / 2 + self.factor.diagonal(0, 1, 2).log()[..., None]).sum(dtype=latent.y.dtype)
        self.loss = (loss + rows.side_loss(latent, self.noise)).nan_to_num(torch.inf, torch.inf, torch.inf)
        largest = sum((part.rounding() for part in self.parts.values()), largest)
        self.condition = float(largest / self.factor.diagonal(0, 1, 2).min().square())

    def derivatives(self, bending: Latent | None, *, loadings: bool) -> Derivatives:
        """`bending` is the derivative of the labels by the warp's power. A change ∂y acts as ∂A α = -2 ∂y would."""
        batch, rows = self.batch, self.batch.joined
        self.precision = inverse(self.factor)
        w = torch.baddbmm(self.precision, self.alpha, self.alpha.mT, alpha=-1)
        alpha = batch.whole.by_point(self.alpha)
        given = {"shared": (w, self.alpha), "own": (batch.own.cut_from(w), alpha[batch.own.point])}
        alpha, noise, free = alpha[:, 0].to(self.noise), self.noise, self.noise - NOISE_FLOOR
        traces = batch.whole.by_point(w.diagonal(0, 1, 2)) / rows.weight
        traces = traces + (rows.repeats - self.latent.scatter / noise) / noise
        tables, of_task = self._by_noise(free * alpha / rows.weight, free * traces, rows.points.x)
        tables["level"] = _table(batch.own, *_column(self.level, *given["own"]))
        for name, part in self.parts.items():
            tables |= part.kernel_tables(*given[name])
        if "own" in self.parts:
            of_task["own.gain"] = self.parts["own"].gain_rows(*given["own"])
        if loadings:
            tables |= self.parts["shared"].loading_tables(*given["shared"])
        if bending is not None:
            gradient = alpha @ bending.y + (bending.scatter / noise).sum() / 2 - bending.log_jacobian
            tables["power"] = 2 * torch.cat([-bending.y, gradient[None]])[:, None]
        return Derivatives(tables, of_task)

    def repeat_derivatives(self, bending: Latent | None, repeated: Tensor) -> Derivatives:
        """For those points, rows whose inner products are the curvature that comes from the scatter of twins."""
        rows, scatter = self.batch.joined, self.latent.scatter[repeated]
        root = (rows.repeats[repeated] + scatter / self.noise[repeated]).sqrt() / 2
        found = self._by_noise(root, root, dense_part(rows.points.x)[repeated])
        if bending is not None:
            found.tables["power"] = torch.cat([-root * bending.scatter[repeated] / scatter, root[:1]])[:, None]
        return found

    def _by_noise(self, products: Tensor, traces: Tensor, x: Inputs) -> Derivatives:
        x, layout, tables = dense_part(x), self.model.layout, {}
        slope = 1 - (self.model.noise_swing(x) / NOISE_SWING).square()
        for name, columns in {"slopes": x[:, : layout.smooth] * slope[:, None], "gaps": x[:, layout.flags]}.items():
            if f"noise.{name}" in self.model.values:
                tables[f"noise.{name}"] = torch.cat([products[:, None] * columns, traces[None] @ columns])
        return Derivatives(tables, {"noise": torch.stack([products, traces], 1)})
