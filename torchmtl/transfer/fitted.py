"""A fit of `TransferRegressor`, apart from the `nn.Module` that holds it."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from torchmtl.transfer.sources import ForeignSource, OurSources
from torchmtl.transfer.target import Target


class FittedTransfer(NamedTuple):
    sources: OurSources | ForeignSource
    target: Target
    state: dict[str, Any]

    @property
    def outliers(self) -> Tensor:
        return self.state["index"][self.state["trust"][self.state["place"]] < 1]

    def source_weights(self) -> dict[str | int, float]:
        shares = self.target.source_shares().tolist()
        return dict(zip(self.sources.names(len(shares)), shares, strict=True))
