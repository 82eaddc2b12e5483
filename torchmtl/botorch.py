"""A fitted regressor as a BoTorch model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from torchmtl.multitask.regressor import MultiTaskRegressor
from torchmtl.questions.asked import Asked
from torchmtl.transfer.regressor import TransferRegressor

_JOINT_ROWS = 256  # of several batches at once: more would waste more than they save in calls


def as_model(model: MultiTaskRegressor | TransferRegressor, task: Any = None) -> Model:
    """One task's function without noise, as a BoTorch model of one output. It follows later updates of `model`.

    Its inputs are the model's features, which must all be numbers, in the user's units and in the order of the fit.
    Its posterior is the normal one with the mean of `predict`, so values such as `best_f` are in y's units.

    Args:
        task: The task's label. A `TransferRegressor` takes none, and a model of one task needs none.
    """
    if not isinstance(model, MultiTaskRegressor | TransferRegressor):
        raise TypeError(f"as_model takes a MultiTaskRegressor or a TransferRegressor, got {type(model).__name__}.")
    if isinstance(model, TransferRegressor) and task is not None:
        raise ValueError("A TransferRegressor predicts its target alone. Leave task out.")
    schema = model.schema_
    if not all(schema.numeric) or not schema.names or any(sparse for _, sparse in schema.widths):
        raise ValueError("BoTorch searches among numbers, but this model has other features. Fit it on numbers alone.")
    ask = partial(model.asked, task=task) if isinstance(model, MultiTaskRegressor) else model.asked
    found = _Function(lambda x: ask(schema.spread_out(x)).one_each("as_model"))
    found.ask(torch.zeros(1, len(schema.names), device=model.device))  # refuses a bad task now
    return found


class _Function(Model):
    def __init__(self, ask: Callable[[Tensor], Asked]) -> None:
        super().__init__()
        self.ask = ask

    @property
    def num_outputs(self) -> int:
        return 1

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
        """Joint over the last but one dimension of `X`, and differentiable in it."""
        *batch, size, width = X.shape
        parts = [self._moments(part) for part in X.reshape(-1, size, width).split(max(1, _JOINT_ROWS // size))]
        mean, covariance, variance = (torch.cat(column).to(X) for column in zip(*parts, strict=True))
        mean, covariance = mean.reshape(*batch, size), covariance.reshape(*batch, size, size)
        if isinstance(observation_noise, Tensor):
            covariance = covariance + torch.diag_embed(observation_noise[..., 0].expand_as(mean))
        elif observation_noise:
            covariance = covariance.diagonal_scatter(variance.view_as(mean), 0, -2, -1)
        posterior = GPyTorchPosterior(MultivariateNormal(mean, DenseLinearOperator(covariance)))
        return posterior if posterior_transform is None else posterior_transform(posterior=posterior, X=X)

    def _moments(self, X: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each batch: the means, the function's covariance, and the labels' variances."""
        asked, (batches, size, _) = self.ask(X.flatten(0, 1)), X.shape
        joint = asked.joint(torch.arange(batches * size, device=asked.who.device))
        within = joint.covariance().view(batches, size, batches, size).diagonal(0, 0, 2).permute(2, 0, 1)
        return joint.distribution.mean().view(batches, size), within, joint.distribution.std().square().view(-1, size)
