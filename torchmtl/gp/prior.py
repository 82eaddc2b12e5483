"""A Gaussian prior on named hyperparameters, each a sum of independent effects."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchmtl.gp.model import Values

HELD = 1e8  # a precision that keeps a coefficient at zero


class Effect(NamedTuple):
    """Adds `design @ coefficients` to each hyperparameter named in `designs`.

    Attributes:
        spread: The prior standard deviation of each coefficient.
        adapts: Whether `spread` is only a first guess, to be revised from the data.
        by_feature: Whether it has a coefficient for each feature.
        negative: Whether it is held at 0, when the prior is revised, if it has come out above that.
    """

    designs: Values
    spread: float
    adapts: bool = False
    by_feature: bool = False
    negative: bool = False

    @property
    def size(self) -> int:
        return next(iter(self.designs.values())).shape[1]


class Derivatives(NamedTuple):
    """By hyperparameter, as `gp.derivatives` finds them.

    Attributes:
        tables: A row for each point, then one of totals; a column for each entry.
        of_task: Where a task's entry touches that task's points alone: each point's value and its part of the total.
    """

    tables: Values
    of_task: Values


@dataclass
class Prior:
    """Maps one vector of coefficients to the hyperparameters. The loadings' columns are "loading.0", "loading.1"..."""

    means: Values = field(default_factory=dict)
    effects: list[Effect] = field(default_factory=list)

    def common(self, spread: float, *names: str, design: Tensor | None = None) -> None:
        """One coefficient for all entries of those named hyperparameters that exist, times `design` if given."""
        columns = {n: torch.ones_like(self.means[n]) if design is None else design for n in names if n in self.means}
        if columns:
            self.effects.append(Effect({name: column[:, None] for name, column in columns.items()}, spread))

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
        values = [HELD if tie_features and e.by_feature else e.spread**-2 for e in self.effects]
        return torch.cat([self.means["level"].new_full((n,), v) for n, v in zip(self.sizes, values, strict=True)])

    def shifted(self, shifts: dict[str, float]) -> Tensor:
        """Coefficients that move each named hyperparameter from its mean by about that much, and no other."""
        left, parts = dict(shifts), []
        for effect in self.effects:
            (name, *others) = effect.designs
            shift = 0.0 if others or effect.adapts else left.pop(name, 0.0)
            parts.append(self.means["level"].new_full((effect.size,), shift))
        return torch.cat(parts)

    @cached_property
    def _matrix(self) -> Tensor:
        """From the coefficients to every entry of every hyperparameter. Add no effect once it has been made."""
        matrix = self.means["level"].new_zeros(sum(map(len, self.means.values())), sum(self.sizes))
        for effect, columns in zip(self.effects, matrix.split(self.sizes, 1), strict=True):
            named = self._named(columns)
            for name, design in effect.designs.items():
                named[name].copy_(design)
        return matrix

    def _named(self, entries: Tensor) -> Values:
        return dict(zip(self.means, entries.split([mean.shape[0] for mean in self.means.values()]), strict=True))

    def moves(self, name: str) -> bool:
        return any(name in effect.designs for effect in self.effects)

    def values(self, coefficients: Tensor) -> Values:
        values = self._named(torch.addmv(torch.cat(list(self.means.values())), self._matrix, coefficients))
        columns = [values.pop(name) for name in self.means if name.startswith("loading.")]
        return values | ({"loadings": torch.stack(columns, 1)} if columns else {})

    def pull(self, derivatives: Derivatives, task: Tensor, dtype: torch.dtype) -> Tensor:
        """The chain rule: one table for the coefficients. `task` is that of each point."""
        designs, (tables, of_task) = self._named(self._matrix.to(dtype)), derivatives
        result = task.new_zeros(len(task) + 1, self._matrix.shape[1], dtype=dtype)
        if tables:
            joined = torch.cat([table.to(dtype) for table in tables.values()], 1)
            result.addmm_(joined, torch.cat([designs[name] for name in tables]))
        for name, pairs in of_task.items():
            design, (products, traces) = designs[name].index_select(0, task), pairs.to(dtype).T
            result[:-1].addcmul_(design, products[:, None])
            result[-1] += traces @ design
        return result
