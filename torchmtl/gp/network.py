"""A small network that gives the large-data trend its prior mean.

With many rows, a low-rank radial kernel is held back by its fixed features. Learned ones follow what it misses: a few
oblique directions among many, and sharp changes in one or two columns.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from torchmtl.kernels.covariance import Points
from torchmtl.kernels.inputs import dense_part
from torchmtl.progress import stage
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
_MEMORY = (0.9, 0.99)  # Adam's
_MOST_TASKS = 2000  # the largest, since each has a level to learn
_PRECISION = 30.0  # of the Gaussian prior on every weight
_HEAD_GAIN = 0.3
_PLANE_ROWS = 2048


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


class Training:
    """Adam on the log posterior per row, with gradients by hand: autograd would double the time of so small a step.

    It is for the leading `columns` of a problem that is sorted by task.
    """

    def __init__(self, problem: Problem, columns: int, layout: _Layout) -> None:
        self.x, self.layout, task = dense_part(problem.points.x)[:, :columns], layout, problem.points.task
        self.count, self.tasks = len(layout.rows) * _COPIES, len(layout.heads)
        used, slot = task.unique_consecutive(return_inverse=True)
        self.used, self.slot = used, slot
        labels = [torch.ones_like(problem.y), problem.y, row_weights(problem.noise)]
        self.data = torch.column_stack([self.x, *labels]).float()
        generator, outputs, like = torch.Generator().manual_seed(0), layout.heads.shape[1], self.data

        def drawn(spread: float, *shape: int) -> Tensor:
            return (spread * torch.randn(shape, generator=generator, dtype=like.dtype, device="cpu")).to(like)

        sizes, batch = (columns, _WIDTH, _WIDTH, outputs), max(32, min(_BATCH, 16 * _BATCH // self.count))
        parts = [
            drawn(gain / math.sqrt(sizes[i]), self.count, sizes[i] + 1, sizes[i + 1]) for i, gain in enumerate(_GAINS)
        ]
        # A row of the table is a task's offsets from its starting head, then its level, which the trend fits again.
        parts.append(torch.nn.functional.pad(drawn(_HEAD_GAIN, _COPIES * len(used), outputs), (0, 1)))
        self.start = torch.nn.functional.pad(layout.heads[used], (0, 1)).repeat(_COPIES, 1)
        free = ((slot.bincount() >= HEAD_ROWS) & layout.heads[used].any(1)).repeat(_COPIES)[:, None].to(like)
        self.reach = torch.nn.functional.pad(free.expand(-1, outputs) * _HEAD_GAIN, (0, 1), value=1.0)
        self.values = torch.cat([part.flatten() for part in parts])
        self.gradient, self.first, self.second = (torch.zeros_like(self.values) for _ in range(3))
        total = int(layout.rows.sum())
        self.decay = torch.full_like(self.values, _PRECISION / total)
        self.parts, self.gradients, decays = (
            [piece.view_as(part) for piece, part in zip(flat.split([p.numel() for p in parts]), parts, strict=True)]
            for flat in (self.values, self.gradient, self.decay)
        )
        decays[-1][:, -1] = 0
        first, span = (values.repeat_interleave(_COPIES)[:, None] for values in (layout.first, layout.rows))
        draws = torch.randint(2**62, (STEPS, self.count, batch), generator=generator, device="cpu").to(task)
        self.draws, self.share = draws % span + first, span.to(like) / total / batch
        self.shift = torch.arange(self.count, device=task.device)[:, None] % _COPIES * len(used)
        steps = torch.arange(STEPS, device=task.device).to(like)
        rates = _RATE / STEPS * torch.minimum((steps + 1) / _WARM_UP, (STEPS - steps) / (1 - _WARM_UP))
        self.rates = rates * (1 - _MEMORY[1] ** (steps + 1)).sqrt() / (1 - _MEMORY[0] ** (steps + 1))
        self.at, self.done = task.new_zeros(1), 0

    @classmethod
    def of(cls, problem: Problem, columns: int) -> Training | None:
        """None if there is too little to use."""
        task, tasks = problem.points.task, problem.covariance.num_tasks
        largest = task.bincount(minlength=tasks).argsort(descending=True, stable=True)[:_MOST_TASKS]
        problem = problem[torch.isin(task, largest).nonzero()[:, 0]]
        layout = _layout(problem.covariance.terms[0].tasks.split()[0], problem.points.task.bincount(minlength=tasks))
        return cls(problem, columns, layout) if columns and len(layout.rows) else None

    @stage("training the network")
    def until(self, share: float) -> Network:
        """The network after that share of the steps."""
        steps, self.done = round(share * STEPS) - self.done, round(share * STEPS)
        x, layout = self.x, self.layout
        with limited(self.count), torch.autocast(x.device.type, enabled=False):
            _repeat(self._step, steps, x)
        *layers, table = (part.to(x, copy=True) for part in self.parts)
        layers = [layer.unflatten(0, (-1, _COPIES)) for layer in layers]
        heads = layout.heads.to(x).repeat(1, _COPIES)
        heads[self.used] += torch.cat((table * self.reach)[:, :-1].split(len(self.used)), 1)
        sample = x[
            layout.first[:, None] + torch.arange(_PLANE_ROWS, device=x.device) * layout.rows[:, None] // _PLANE_ROWS
        ]
        centred = sample - sample.mean(1, keepdim=True)
        ridge = torch.diag(x.new_full((x.shape[1],), 1e-3 * _PLANE_ROWS))
        outputs = torch.stack([_side_by_side(own, rows) for rows, *own in zip(sample, *layers, strict=True)])
        plane = torch.linalg.solve(centred.mT @ centred + ridge, centred.mT @ outputs)
        return Network(layers, heads / _COPIES, layout.member, x.amin(0), x.amax(0), plane)

    def _step(self) -> None:
        rows, (first, second, third, table) = self.draws.index_select(0, self.at)[0], self.parts
        batch, slots = torch.embedding(self.data, rows), self.slot.take(rows) + self.shift
        x, y, weight = batch[..., :-2], batch[..., -2], batch[..., -1]
        before = [torch.bmm(x, first)]
        hidden = [silu(before[0])]
        before.append(torch.baddbmm(second[:, -1:], hidden[0], second[:, :-1]))
        hidden.append(silu(before[1]))
        outputs = torch.nn.functional.pad(torch.baddbmm(third[:, -1:], hidden[1], third[:, :-1]), (0, 1), value=1.0)
        heads = torch.embedding(self.start.addcmul(table, self.reach), slots)
        error = (outputs * heads).sum(-1).sub_(y).mul_(weight).mul_(self.share)[..., None]
        self.gradients[3].zero_().index_add_(0, slots.flatten(), outputs.mul_(error).flatten(0, 1)).mul_(self.reach)
        slope = heads[..., :-1] * error
        for depth in (2, 1):
            torch.cat(
                [torch.bmm(hidden[depth - 1].mT, slope), slope.sum(1, keepdim=True)], 1, out=self.gradients[depth]
            )
            slope = torch.ops.aten.silu_backward(torch.bmm(slope, self.parts[depth][:, :-1].mT), before[depth - 1])
        torch.bmm(x.mT, slope, out=self.gradients[0])
        gradient = self.gradient.addcmul_(self.values, self.decay)
        self.first.lerp_(gradient, 1 - _MEMORY[0])
        self.second.lerp_(gradient.square_(), 1 - _MEMORY[1])
        move = self.second.add(1e-16).rsqrt_().mul_(self.first)
        self.values.addcmul_(move, self.rates.index_select(0, self.at), value=-1)
        self.at.add_(1)


def _layout(loadings: Tensor, counts: Tensor) -> _Layout:
    if loadings.shape[1]:
        heads = torch.nn.functional.pad(loadings.float(), (0, max(0, _OUTPUTS - loadings.shape[1])))
        return _Layout(heads, torch.zeros_like(counts), counts.new_zeros(1), counts.sum(0, keepdim=True))
    large = counts >= ALONE_ROWS
    member = (large.cumsum(0) - 1).clamp_min(0)
    return _Layout(large[:, None].float(), member, (counts.cumsum(0) - counts)[large], counts[large])


def _repeat(step: Callable[[], None], times: int, like: Tensor) -> None:
    """On CUDA, launching so small a step takes far longer than running it, so it is recorded once and replayed."""
    if not like.is_cuda:
        for _ in range(times):
            step()
        return
    with torch.cuda.device(like.device):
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
    x = x.expand(len(layers[0]), -1, -1)
    for depth, layer in enumerate(layers):
        x = torch.baddbmm(layer[:, -1:], silu(x) if depth else x, layer[:, :-1])
    return x.transpose(0, 1).flatten(1)
