"""From the user's columns to the model's input: scaled features, then the group."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchmtl.data.features.scaling import FeatureScaler
from torchmtl.data.schema import Columns, Schema
from torchmtl.gp.model import Layout
from torchmtl.kernels.inputs import Inputs, as_inputs

NEW_GROUP = -1


@dataclass(frozen=True)
class Encoding:
    """Of one fit.

    Attributes:
        time: The time's position among the schema's dense columns, if there is one.
        grouped: Whether the model has a term for groups.
        plain: Whether the kernel is a user's, which takes the standardised columns and nothing else.
    """

    schema: Schema
    scaler: FeatureScaler
    time: int | None
    grouped: bool
    plain: bool

    def __call__(self, raw: Inputs, groups: Tensor | None = None) -> Inputs:
        """From rows as the schema encodes them. Without `groups`, they belong to none that the model has seen."""
        dense, sparse = self.scaler(Columns.of(raw))
        if self.grouped:
            dense = torch.column_stack([dense, dense.new_full((len(dense),), NEW_GROUP) if groups is None else groups])
        return as_inputs(dense, sparse)

    @cached_property
    def layout(self) -> Layout:
        source, smooth = self.scaler.source.tolist(), self.scaler.smooth
        flags, group = self.scaler.flag.nonzero()[:, 0].tolist(), len(source) if self.grouped else None
        if self.time is None or self.plain:
            return Layout(smooth, len(source), flags, group=group)
        sines = [at for at, origin in enumerate(self.schema.groups) if origin == self.schema.groups[self.time]][1::2]
        seasons = [source.index(sine) for sine in sines if sine in source and sine + 1 in source]
        return Layout(smooth, len(source), flags, smooth - 1, seasons, group)
