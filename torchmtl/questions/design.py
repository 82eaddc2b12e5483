"""The rows whose labels would most reduce the squared error over all the candidates."""

from __future__ import annotations

import torch
from torch import Tensor

from torchmtl.questions.asked import Asked, check_count
from torchmtl.solvers.ragged import places, shuffled

MOST_CHOSEN = 1000
CONSIDERED = 3000  # rows of a larger pool


@torch.no_grad()
def most_telling(asked: Asked, count: int) -> Tensor:
    """Their positions, each the best given the ones before it. What a label would tell does not depend on its value."""
    size = len(asked.one_each("suggest").who)
    count = check_count(check_count(count, size, "the pool's rows are only"), MOST_CHOSEN, "a batch has at most")
    rows, weight = _considered(asked.who)
    distribution, left = asked.joint(rows)
    weight, noise = weight * distribution.std().square(), (1 - left.diagonal()).clamp_min(1e-9)
    gains, chosen = weight @ left.square(), rows.new_empty(count)
    for step in range(count):
        variance = left.diagonal().clamp_min(0) + noise
        chosen[step] = best = (gains / variance).index_fill(0, chosen[:step], -torch.inf).argmax()
        told = left[best] / variance[best].sqrt()
        gains += told * (told * (weight @ told.square()) - 2 * (weight * told) @ left)
        left.addr_(told, told, alpha=-1)
    return rows[chosen]


def _considered(who: Tensor) -> tuple[Tensor, Tensor]:
    """A sample that takes from each task in turn, so that small ones are in it; and how many rows each stands for."""
    order = shuffled(len(who), who)
    by_task = who[order].argsort(stable=True)
    turn = places(who[order[by_task]])
    rows = order[turn[by_task.argsort()].argsort(stable=True)[:CONSIDERED]].sort().values
    return rows, who.bincount()[who[rows]].double() / who[rows].bincount()[who[rows]]
