"""A small network that gives the large-data trend its prior mean.

With many rows, a low-rank radial kernel is held back by its fixed features. Learned ones follow what it misses: a few
oblique directions among many, and sharp changes in one or two columns.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmtl.kernels.covariance import Points
from torchmtl.kernels.inputs import dense_part
from torchmtl.solvers.local import row_weights
from torchmtl.solvers.posterior import Problem
from torchmtl.threads import limited

STEPS = 1000
HEAD_ROWS = 200  # a task with fewer follows its loadings alone
ALONE_ROWS = 2000  # where tasks share nothing, a task with fewer has no network
_COPIES = 4  # trained from different starts, and averaged
_WIDTH, _OUTPUTS, _BATCH = 64, 8, 256
_GAINS = (2.0, 1.0, 0.1)  # of each layer's first weights
_RATE, _WARM_UP = 0.02, 0.05
_PRECISION = 30.0  # of the Gaussian prior on every weight
_HEAD_GAIN = 0.3
_PLANE_ROWS = 4096


@dataclass(frozen=True)
class Network:
    """Each task's weighted sum of the outputs of two hidden layers. Tasks that share nothing have a network each.

    Attributes:
        layers: Each of shape (networks, copies, inputs + 1, outputs), with the bias last.
        heads: Each task's weights, shape (tasks, copies × outputs).
        member: Each task's network.
        low, high: The box around the training rows. The layers see the nearest point in it.
        plane: The outputs' least-squares slopes, which carry them on beyond the box.
    """

    layers: list[Tensor]
    heads: Tensor
    member: Tensor
    low: Tensor
    high: Tensor
    plane: Tensor

    def __call__(self, points: Points) -> Tensor:
        return torch.cat([self._routed(points[rows]) for rows in points.blocks(3 * _COPIES * _WIDTH)])

    def _routed(self, points: Points) -> Tensor:
        if len(self.plane) == 1:
            return self._values(points, 0)
        member, result = self.member[points.task], self.heads.new_zeros(len(points))
        for index in member.unique().tolist():
            rows = (member == index).nonzero()[:, 0]
            result[rows] = self._values(points[rows], index)
        return result

    def _values(self, points: Points, index: int) -> Tensor:
        x = dense_part(points.x)[:, : len(self.low)]
        inside = x.clamp(self.low, self.high)
        outputs = _side_by_side([layer[index] for layer in self.layers], inside)
        return (outputs.addmm(x - inside, self.plane[index]) * self.heads[points.task]).sum(1)

    def times(self, factor: Tensor) -> Network:
        return replace(self, heads=self.heads * factor)


class _Layout(NamedTuple):
    """For each task, its starting head and its network; for each network, its first row and its number of rows."""

    heads: Tensor
    member: Tensor
    first: Tensor
    rows: Tensor


def train(problem: Problem, columns: int) -> Network | None:
    """On the leading `columns` of a dense problem that is sorted by task. None if there is too little to use."""
    x, y, task = dense_part(problem.points.x)[:, :columns], problem.y, problem.points.task
    counts = task.bincount(minlength=problem.covariance.num_tasks)
    layout = _layout(problem.covariance.terms[0].tasks.split()[0], counts)
    if not columns or not len(layout.rows):
        return None
    single = (values.float().contiguous() for values in (x, y, row_weights(problem.noise)))
    with limited(_COPIES * len(layout.rows)), torch.inference_mode(False), torch.autocast(y.device.type, enabled=False):
        *layers, heads = (values.detach().to(y) for values in _descend(layout, counts >= HEAD_ROWS, task, *single))
    sample = x[layout.first[:, None] + torch.arange(_PLANE_ROWS, device=y.device) * layout.rows[:, None] // _PLANE_ROWS]
    centred = sample - sample.mean(1, keepdim=True)
    ridge = torch.diag(x.new_full((columns,), 1e-3 * _PLANE_ROWS))
    outputs = torch.stack([_side_by_side(own, rows) for rows, *own in zip(sample, *layers, strict=True)])
    plane = torch.linalg.solve(centred.mT @ centred + ridge, centred.mT @ outputs)
    return Network(layers, heads, layout.member, x.amin(0), x.amax(0), plane)


def _layout(loadings: Tensor, counts: Tensor) -> _Layout:
    if loadings.shape[1]:
        heads = torch.nn.functional.pad(loadings.float(), (0, max(0, _OUTPUTS - loadings.shape[1])))
        return _Layout(heads, torch.zeros_like(counts), counts.new_zeros(1), counts.sum(0, keepdim=True))
    large = counts >= ALONE_ROWS
    member = (large.cumsum(0) - 1).clamp_min(0)
    return _Layout(large[:, None].float(), member, (counts.cumsum(0) - counts)[large], counts[large])


@torch.enable_grad()
def _descend(layout: _Layout, free: Tensor, task: Tensor, x: Tensor, y: Tensor, weight: Tensor) -> list[Tensor]:
    """The layers and then the heads, by Adam on the log posterior per row. Only the `free` tasks' heads move."""
    generator, count, tasks = torch.Generator().manual_seed(0), len(layout.rows) * _COPIES, len(free)
    sizes, batch = (x.shape[1], _WIDTH, _WIDTH, layout.heads.shape[1]), max(32, min(_BATCH, 16 * _BATCH // count))

    def drawn(spread: float, *shape: int) -> Tensor:
        return (spread * torch.randn(shape, generator=generator, dtype=x.dtype, device="cpu")).to(x).requires_grad_()

    layers = [drawn(gain / math.sqrt(sizes[i]), count, sizes[i] + 1, sizes[i + 1]) for i, gain in enumerate(_GAINS)]
    start = layout.heads.repeat(_COPIES, 1)
    offsets, level = drawn(_HEAD_GAIN, *start.shape), drawn(0, len(start), 1)  # the trend fits the levels again
    reach = (free.repeat(_COPIES) & start.any(1))[:, None].to(x) * _HEAD_GAIN
    first, span = (values.repeat_interleave(_COPIES)[:, None] for values in (layout.first, layout.rows))
    draws = torch.randint(2**62, (STEPS, count, batch), generator=generator, device="cpu").to(task) % span + first
    total, steps = int(layout.rows.sum()), torch.arange(STEPS, device=x.device).to(x)
    share, shift = span.to(x) / total / batch, torch.arange(count, device=x.device)[:, None] % _COPIES * tasks
    rates = _RATE / STEPS * torch.minimum((steps + 1) / _WARM_UP, (STEPS - steps) / (1 - _WARM_UP))
    at, rate = task.new_zeros(1), x.new_zeros(())
    groups: list[dict[str, Any]] = [{"params": [*layers, offsets], "weight_decay": _PRECISION / total}]
    adam = torch.optim.Adam([*groups, {"params": [level]}], rate, (0.9, 0.99), fused=True, capturable=x.is_cuda)

    def step() -> None:
        rows = draws.index_select(0, at)[0]
        table = torch.cat([start.addcmul(offsets, reach), level], 1)
        heads, levels = torch.embedding(table, task.take(rows) + shift).split([sizes[-1], 1], -1)
        fitted = (_outputs(layers, torch.embedding(x, rows)) * heads).sum(-1) + levels.squeeze(-1)
        adam.zero_grad()
        fitted.backward(share * weight.take(rows) * (fitted.detach() - y.take(rows)))
        rate.copy_(rates.index_select(0, at)[0])
        adam.step()
        at.add_(1)

    _repeat(step, STEPS, x)
    heads = torch.cat(start.addcmul(offsets, reach).split(tasks), 1) / _COPIES
    return [*(layer.unflatten(0, (-1, _COPIES)) for layer in layers), heads]


def _repeat(step: Callable[[], None], times: int, like: Tensor) -> None:
    """On CUDA, launching so small a step takes far longer than running it, so it is recorded once and replayed."""
    if not like.is_cuda:
        for _ in range(times):
            step()
        return
    with torch.cuda.device(like.device), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*capturable")  # about the first step, which makes Adam's state
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
        for _ in range(times - 1):
            graph.replay()
        torch.cuda.synchronize()


def _side_by_side(layers: list[Tensor], x: Tensor) -> Tensor:
    """The outputs of all copies of one network, shape (rows, copies × outputs)."""
    return _outputs(layers, x.expand(len(layers[0]), -1, -1)).transpose(0, 1).flatten(1)


def _outputs(layers: list[Tensor], x: Tensor) -> Tensor:
    """For rows of shape (networks, rows, inputs)."""
    for depth, layer in enumerate(layers):
        weights, bias = layer.split([layer.shape[1] - 1, 1], 1)
        x = torch.baddbmm(bias, torch.nn.functional.silu(x) if depth else x, weights)
    return x
