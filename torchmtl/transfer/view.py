"""What the target's model knows of its sources: their predictions, their units, and which features mattered."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmtl.gp.warp import Warp
from torchmtl.kernels.blend import BlendKernel
from torchmtl.kernels.inputs import Inputs, inputs_from_state, inputs_state, stack

_NEAR_ZERO = 1e-6  # of a typical label


@dataclass(frozen=True)
class View:
    """Rows as the target's model sees them.

    Attributes:
        x: The encoded features, in the user's units.
        predictions: Each source's, shape (rows, sources).
        scaled: For each source model with length-scales, the dense features as that model scales them.
        doubt: For each such model, about the standard error of its prediction, in deviations of its labels.
    """

    x: Inputs
    predictions: Tensor
    scaled: list[Tensor]
    doubt: Tensor

    def __len__(self) -> int:
        return len(self.predictions)

    def __getitem__(self, index: Tensor | slice) -> View:
        return View(self.x[index], self.predictions[index], [part[index] for part in self.scaled], self.doubt[index])

    def __add__(self, other: View) -> View:
        predictions, doubt = torch.cat([self.predictions, other.predictions]), torch.cat([self.doubt, other.doubt])
        scaled = [torch.cat(pair) for pair in zip(self.scaled, other.scaled, strict=True)]
        return View(stack(self.x, other.x), predictions, scaled, doubt)

    def bent(self, warp: Warp) -> View:
        """With the predictions on the scale of a warp of one task, which takes none below 0."""
        assert warp.unit is not None
        predictions = self.predictions.maximum(_NEAR_ZERO * warp.unit)
        return replace(self, predictions=warp.bend(predictions, self.predictions.new_zeros(1).long()))

    def state(self) -> dict[str, Any]:
        return {**vars(self), "x": inputs_state(self.x)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> View:
        return cls(**{**state, "x": inputs_from_state(state["x"])})


class Profile(NamedTuple):
    """What is known of the sources from their own rows.

    Attributes:
        level, unit: The mean and the standard deviation of each source's labels.
        noise: Each source's noise variance, as a share of unit².
        kernels: The tuned kernel of each source model: none, one for all sources, or one for each.
        reference: Some of the sources' encoded inputs.
    """

    level: Tensor
    unit: Tensor
    noise: Tensor
    kernels: list[BlendKernel]
    reference: Inputs

    def standardised(self, rows: View) -> Tensor:
        return (rows.predictions - self.level) / self.unit
