"""The cells solver's state of format 4 or less, as today's. The mean is the same function; the rest is worked out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchmtl.kernels.covariance import BaseKernel
from torchmtl.kernels.inputs import Inputs
from torchmtl.solvers.posterior import Problem
from torchmtl.solvers.trend import Trend


def upgraded(problem: Problem, old: dict[str, Any]) -> dict[str, Any]:
    """Every task had the first landmarks as its anchors, with weights on them for each term."""
    planned, base, tasks = old["trend"], old["base"], problem.covariance.num_tasks
    landmarks, mixings = planned["ranks"]["landmarks"], planned["ranks"]["mixing"]
    x, shared, own = problem.points.x[landmarks], [], []
    rest, own_rest = base["shared"], base["own"]
    for (kernel, _), (factor, size), mixing in zip(problem.covariance.terms, base["splits"], mixings, strict=True):
        mixing, width = _from_features(kernel, x) if mixing is None else (mixing, len(mixing))
        if factor.shape[1]:
            weights, rest = rest.tensor_split([factor.shape[1] * width])
            shared.append(weights.view(-1, width).clone())
        if size.any():
            weights, own_rest = own_rest.tensor_split([mixing.shape[1]], 1)
            own.append((weights @ mixing.T * size.rsqrt()[:, None]).where(size[:, None] > 0, 0))
    own = own or [rest.new_zeros(tasks, 1)]
    count, every = max(part.shape[1] for part in own), torch.arange(len(problem), device=landmarks.device)
    padded = [torch.nn.functional.pad(part, (0, count - part.shape[1])).flatten() for part in own]
    owners = torch.arange(tasks, device=every.device).repeat_interleave(count)
    basis = {"splits": base["splits"], "landmarks": landmarks, "mixing": mixings}
    basis |= {"anchors": landmarks[:count].repeat(tasks), "owners": owners}
    trend = Trend(problem, {"rows": every, "basis": basis, "inflation": planned["effect"]})
    trend.solve(problem.y)
    growth, variance, missed = trend.left_out()
    state = trend.state | {"weights": [shared, torch.stack(padded, 1)]}
    if old.get("fading") is not None:  # the blend of the cells then reads their noise, which had no part of the trend's
        growth, variance = torch.ones_like(growth), torch.zeros_like(variance)
    plan = {name: planned[name] for name in ("network", "flattery", "unseen") if name in planned}
    kept = {name: value for name, value in old.items() if name not in ("trend", "base", "residual")}
    return kept | {"plan": plan | {"trend": state, "left": [old["residual"], growth, variance, missed]}}


def _from_features(kernel: BaseKernel, x: Inputs) -> tuple[Tensor, int]:
    """For a kernel with finite features: from weights on them to weights on the first landmarks; and their number."""
    features = kernel.features(x)
    assert features is not None
    return torch.linalg.pinv(features[: 4 * features.shape[1]].T), features.shape[1]
