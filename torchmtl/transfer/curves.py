"""A target's predictions along one feature and ahead in time, for plotting."""

from __future__ import annotations

from dataclasses import replace

import torch

from torchmtl.kernels.inputs import dense_part
from torchmtl.multitask.curves import Tracer
from torchmtl.transfer.fitted import FittedTransfer


def target_tracer(fitted: FittedTransfer, name: str) -> Tracer | None:
    """None for sources that cannot be asked about encoded rows."""
    adapted, warped = fitted.adapted, fitted.adapted.warped
    if (sources := adapted.ours) is None:
        return None
    return Tracer(
        sources.models[0].encoding,
        replace(warped.rows, x=warped.view.x),
        torch.cat([dense_part(warped.view.x), dense_part(sources.reference)]),
        [name],
        fitted.setting.time,
        warped.warp,
        lambda x, _: adapted.distribution(sources.view_encoded(x)),
    )
