"""The target's labelled rows, as a user gives them to a `TransferRegressor`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmtl.data.arguments import resolve
from torchmtl.data.rows import Observed, count_rows, take
from torchmtl.gp.warp import WarpChoice, check_labels
from torchmtl.rows import Rows
from torchmtl.transfer.domains import blaming, target_rows
from torchmtl.transfer.sources import ForeignSource, OurSources
from torchmtl.transfer.view import View
from torchmtl.validation.groups import grouping


class Labelled(NamedTuple):
    """The arguments, checked: the features, the usable rows, the groups, the columns named, and `time`."""

    X: Any
    seen: Observed
    grouping: dict[str, Any]
    named: list[str]
    time: Any
    weighted: bool

    @classmethod
    def of(cls, X: Any, y: Any, groups: Any, weight: Any, time: Any, warp: WarpChoice) -> Labelled:
        with blaming("target"):
            given = resolve(X, {"y": y, "groups": groups, "sample_weight": weight}, kept=[time])
        seen = target_rows(given.X, given.values["y"], given.values["sample_weight"], "TransferRegressor")
        with blaming("target"):
            check_labels(warp, seen.y)
            named = [name for name in given.columns.values() if name != time]
            return cls(given.X, seen, grouping(given, count_rows(X)), named, time, weight is not None)

    def read(self, sources: OurSources | ForeignSource, device: torch.device) -> tuple[View, Rows, Tensor | None]:
        """The usable rows, and their groups if they have any."""
        (index, y, weight, _), ids = self.seen, self.grouping["ids"]
        with blaming("target"):
            view = sources.view(self.X if len(index) == count_rows(self.X) else take(self.X, index))
        rows = Rows.of_one_task(view.x, y.to(device), weight.to(device))
        return view, rows, None if ids is None else ids.to(device)[index.to(device)]
