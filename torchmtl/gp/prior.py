"""A Gaussian prior on named hyperparameters, each a sum of independent effects."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from torchmtl.gp.model import Values


class Effect(NamedTuple):
    """Adds `design @ coefficients` to each hyperparameter named in `designs`.

    Attributes:
        spread: The prior standard deviation of each coefficient.
        adapts: Whether `spread` is only a first guess, to be revised from the data.
        by_feature: Whether it has a coefficient for each feature.
    """

    designs: Values
    spread: float
    adapts: bool
    by_feature: bool = False

    @property
    def size(self) -> int:
        return next(iter(self.designs.values())).shape[1]


@dataclass
class Prior:
    """Maps one vector of coefficients to the hyperparameters. The loadings' columns are "loading.0", "loading.1"..."""

    means: Values = field(default_factory=dict)
    effects: list[Effect] = field(default_factory=list)

    def common(self, spread: float, *names: str, design: Tensor | None = None) -> None:
        """One coefficient for all entries of those named hyperparameters that exist, times `design` if given."""
        columns = {n: torch.ones_like(self.means[n]) if design is None else design for n in names if n in self.means}
        if columns:
            self.effects.append(Effect({name: column[:, None] for name, column in columns.items()}, spread, False))

    def each(self, spread: float, designs: Values, *, by_feature: bool = False) -> None:
        """A coefficient for each column of the designs: one per feature, or one per task."""
        effect = Effect(
            {name: design for name, design in designs.items() if name in self.means}, spread, True, by_feature
        )
        if effect.designs and effect.size:
            self.effects.append(effect)

    @property
    def sizes(self) -> list[int]:
        return [effect.size for effect in self.effects]

    def precision(self, *, tie_features: bool = False) -> Tensor:
        """Of each coefficient. `tie_features` makes that of the features' own so large that they stay at zero."""
        values = [1e8 if tie_features and e.by_feature else e.spread**-2 for e in self.effects]
        return torch.cat([self.means["level"].new_full((n,), v) for n, v in zip(self.sizes, values, strict=True)])

    def shifted(self, shifts: dict[str, float]) -> Tensor:
        """Coefficients that move each named hyperparameter from its mean by about that much, and no other."""
        left, parts = dict(shifts), []
        for effect in self.effects:
            (name, *others) = effect.designs
            shift = 0.0 if others or effect.adapts else left.pop(name, 0.0)
            parts.append(self.means["level"].new_full((effect.size,), shift))
        return torch.cat(parts)

    def values(self, coefficients: Tensor) -> Values:
        values = dict(self.means)
        for effect, part in zip(self.effects, coefficients.split(self.sizes), strict=True):
            for name, design in effect.designs.items():
                values[name] = torch.addmv(values[name], design, part)
        columns = [values.pop(name) for name in self.means if name.startswith("loading.")]
        return values | ({"loadings": torch.stack(columns, 1)} if columns else {})

    def pull(self, derivatives: Values) -> Tensor:
        """The chain rule: from derivatives by the hyperparameters, in columns, to those by the coefficients."""
        result = derivatives["noise"].new_zeros(len(derivatives["noise"]), sum(self.sizes))
        for effect, columns in zip(self.effects, result.split(self.sizes, 1), strict=True):
            for name, design in effect.designs.items():
                if name in derivatives:
                    columns += derivatives[name] @ design
        return result
