"""A score test for sharing that the model has missed, such as reversed tasks or clusters of tasks."""

from __future__ import annotations

import torch
from torch import Tensor

from torchmtl.gp.blocks import Block
from torchmtl.gp.model import Model
from torchmtl.gp.objective import Evidence
from torchmtl.kernels.inputs import as_inputs, dense_part
from torchmtl.solvers.blocks import task_blocks

MAX_NEW_RANK = 4
_DRAWS = 12


class _Scores:
    """One block's slope of the log-likelihood in each pair of tasks' correlation under the offset kernel."""

    def __init__(
        self, model: Model, block: Block, factor: Tensor, precision: Tensor, alpha: Tensor, members: Tensor
    ) -> None:
        task = block.points.task
        self.factor, self.alpha = factor, alpha
        self.gain = (members[task] * model.gain("own")[task, None]).to(alpha)
        x = as_inputs(dense_part(x := block.points.x).to(alpha), getattr(x, "sparse", None))
        self.gram = model.to(alpha.dtype).kernel("own").gram(x, x)
        whitened = torch.empty_like(self.gram)
        for run in task_blocks(task):
            whitened[run] = (precision[run, run] * (task[run, None] == task[run])) @ self.gram[run]
        self.variance = self.gain.square().T @ (whitened * whitened.T) @ self.gain.square()
        self.expected = self.gain.T @ (precision * self.gram) @ self.gain

    def at(self, alpha: Tensor) -> Tensor:
        weights = self.gain * alpha[:, None]
        return weights.T @ self.gram @ weights - self.expected

    def simulated(self, generator: torch.Generator) -> Tensor:
        """For labels drawn from the model itself."""
        noise = torch.randn(len(self.alpha), 1, generator=generator, dtype=torch.float64, device="cpu")
        return self.at(torch.linalg.solve_triangular(self.factor.T, noise.to(self.alpha), upper=True)[:, 0])


def missed_loadings(evidence: Evidence, members: Tensor) -> Tensor:
    """Columns of loadings worth trying for the member tasks, shape (members, r). Usually r is 0.

    The scores over their standard errors form a T × T matrix. Eigenvalues beyond those that the model itself would
    produce show structure, and their eigenvectors say where. `members` is one-hot, shape (tasks, members).
    """
    model, systems = evidence.model(), evidence.systems()
    scores = [_Scores(model, block, *system, members) for block, system in zip(evidence.blocks, systems, strict=True)]
    variance = torch.stack([score.variance for score in scores]).sum(0)
    weight = torch.where(variance > 0, variance.rsqrt(), 0).fill_diagonal_(0)
    values, vectors = torch.linalg.eigh(weight * sum(score.at(score.alpha) for score in scores))
    edge = 2 * (weight > 0).sum(1).max().to(values).sqrt() + 2  # of a matrix of independent standard normals
    if values[-1] > edge:
        generator = torch.Generator().manual_seed(0)
        draws = torch.stack([weight * sum(score.simulated(generator) for score in scores) for _ in range(_DRAWS)])
        chance = torch.linalg.eigvalsh(draws)[:, -1]
        edge = torch.maximum(edge, chance.mean() + 3 * chance.std())
    return vectors[:, values > edge][:, -MAX_NEW_RANK:].to(members) * len(values) ** 0.5
