"""The default multi-task model, as a function of its named hyperparameters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchmtl.estimator import frozen, snapshot
from torchmtl.gp.warp import Warp
from torchmtl.kernels.blend import BlendKernel, ConstantKernel
from torchmtl.kernels.columns import ColumnKernel, Persistence, SameGroup, Season, Trend
from torchmtl.kernels.covariance import BaseKernel, Covariance, Points, TaskMatrix, Term
from torchmtl.kernels.inputs import Inputs, dense_part
from torchmtl.rows import Rows
from torchmtl.solvers.choose import Cells
from torchmtl.solvers.posterior import Problem

Values = dict[str, Tensor]
Parts = Mapping[str, Any]

BY_TASK = ("shared.gain", "own.gain", "noise", "loadings")  # the values that have an entry for each task
NOISE_FLOOR = 1e-8  # of a task's variance
NOISE_SWING = 0.5  # the most that the features' values change the log of the noise


class Layout(NamedTuple):
    """What the dense columns of the model's input are.

    Attributes:
        smooth, linear: How many leading columns the stationary kernels see, and how many the linear one does.
        flags: Those that mark a missing feature.
        time, seasons, group: The time, the sine of each of its cycles, and the group's id.
    """

    smooth: int
    linear: int
    flags: list[int] = []
    time: int | None = None
    seasons: list[int] = []
    group: int | None = None

    def is_wide(self, rows: int) -> bool:
        """Whether there are so many features that their relevances could fit noise."""
        return self.linear >= max(20, rows / 4)


@dataclass(frozen=True)
class Model:
    """For warped labels, the covariance

        m² + (w_s·w_t) k_shared(x, x') + [s=t](a_t² k_own(x, x') + b) + [same row] noise_t(x)/weight.

    Attributes:
        values: Logarithms, but for "loadings". "shared.*" and "own.*" hold the fields of each `BlendKernel` and the
            tasks' "gain"; either part may be absent. w_t is loadings_t times the shared gain, a_t is the own gain,
            b is "level" and m is "mean". "noise.slopes" and "noise.gaps" make the noise depend on x.
        parts: A user's kernels, which replace the blends ("shared", "own"), and "relation", which replaces w_s·w_t.
    """

    values: Values
    parts: Parts
    layout: Layout

    def has(self, part: str) -> bool:
        return f"{part}.gain" in self.values

    def kernel(self, part: str) -> BaseKernel:
        if part not in self.parts:
            return self.blend(part)
        from torchmtl.kernels.module import ModuleKernel

        return ModuleKernel(self.parts[part])

    def blend(self, part: str) -> BlendKernel:
        def of(*names: str) -> list[Tensor]:
            return [self.values[f"{part}.{name}"].exp() for name in names]

        layout, values = self.layout, self.values
        extras: list[ColumnKernel] = []
        if layout.time is not None:
            walk, drift, persistence, rate = of("walk", "drift", "persistence", "rate")
            extras += [Trend(layout.time, walk, drift, values[f"{part}.pivot"])]
            extras += [Persistence(layout.time, persistence, rate)]
        if layout.seasons:
            extras.append(Season(layout.seasons, *of("season", "detail")))
        if layout.group is not None:
            extras.append(SameGroup(layout.group, *of("group")))
        scales, slopes, rough, smooth, ratio = of("scales", "slopes", "rough", "smooth", "ratio")
        return BlendKernel(scales, slopes, rough, smooth, ratio, tuple(extras))

    def gain(self, part: str) -> Tensor:
        return self.values[f"{part}.gain"].exp()

    @property
    def rank(self) -> int:
        """The number of loadings per task."""
        return self.values["loadings"].shape[1] if "loadings" in self.values else 0

    @property
    def power(self) -> Tensor | None:
        """Of the warp, while it is tuned."""
        return self.values["power"][0] if "power" in self.values else None

    @property
    def noise(self) -> Tensor:
        """The noise variance of each task, for a row of weight 1."""
        return self.values["noise"].exp() + NOISE_FLOOR

    def noise_at(self, points: Points) -> Tensor:
        """The same for each point."""
        return (
            self.values["noise"][points.task] + self.noise_gaps(points.x) + self.noise_swing(points.x)
        ).exp() + NOISE_FLOOR

    def noise_gaps(self, x: Inputs) -> Tensor | float:
        """What missing features add to the log of the noise."""
        return dense_part(x)[:, self.layout.flags] @ self.values["noise.gaps"] if "noise.gaps" in self.values else 0.0

    def noise_swing(self, x: Inputs) -> Tensor:
        """What the features' values add to it. It is bounded, or rows where extremes recur would count for nothing."""
        slopes = self.values.get("noise.slopes", self.noise[:0])
        return NOISE_SWING * (dense_part(x)[:, : len(slopes)] @ slopes / NOISE_SWING).tanh()

    def covariance(self) -> Covariance:
        terms = [Term(self.kernel("shared"), self._shared_tasks())] if self.has("shared") else []
        if self.has("own"):
            terms.append(Term(self.kernel("own"), TaskMatrix(own=self.gain("own").square())))
        level = self.values["level"].exp().expand_as(self.values["noise"])
        mean = self.values["mean"].exp().expand_as(level)[:, None] if "mean" in self.values else None
        return Covariance((*terms, Term(ConstantKernel(), TaskMatrix(factor=mean, own=level))))

    def task_correlation(self, x: Inputs) -> Tensor:
        """Between the tasks' functions, levels aside, for the variation that each part has over rows like `x`."""
        x, tasks = x[:: len(x) // 500 + 1], torch.arange(len(self.noise), device=self.noise.device)
        total = self.noise.new_zeros(len(tasks), len(tasks))
        for kernel, matrix in self.covariance().terms[:-1]:
            gram = kernel.gram(x, x)
            total += (gram.diagonal().mean() - gram.mean()).clamp_min(1e-12) * matrix.cross(tasks, tasks)
        spread = total.diagonal().sqrt()
        return (total / spread / spread[:, None]).nan_to_num(0.0).clamp(-1, 1)

    def _shared_tasks(self) -> TaskMatrix:
        gain = self.gain("shared")
        if "relation" not in self.parts:
            return TaskMatrix(factor=self.values["loadings"] * gain[:, None])
        matrix = self.parts["relation"].task_matrix.to(gain)
        matrix = matrix / matrix.diagonal().mean()
        # The last task stands for any unseen one: the average of the others, with their usual variance.
        average = torch.cat([torch.diag(torch.ones_like(gain[1:])), torch.ones_like(gain[None, 1:]) / len(matrix)])
        matrix = average @ matrix @ average.T
        matrix[-1, -1] = 1
        return TaskMatrix(matrix * gain * gain[:, None])

    def to(self, dtype: torch.dtype) -> Model:
        return replace(self, values={name: value.to(dtype) for name, value in self.values.items()})

    def times(self, unit: Tensor) -> Model:
        """The same model for labels multiplied by `unit`."""
        powers = {"shared.gain": 1, "own.gain": 1, "mean": 1, "level": 2, "noise": 2}
        return replace(self, values={name: v + powers.get(name, 0) * unit.log() for name, v in self.values.items()})

    def of_tasks(self, tasks: Tensor) -> Model:
        """The model whose tasks are copies of those."""
        return replace(self, values={name: v[tasks] if name in BY_TASK else v for name, v in self.values.items()})

    def state(self) -> dict[str, Any]:
        return {"values": self.values, "parts": {name: snapshot(part) for name, part in self.parts.items()}}

    @classmethod
    def from_state(cls, state: dict[str, Any], templates: Mapping[str, nn.Module], layout: Layout) -> Model:
        parts = {name: frozen(templates[name], saved) for name, saved in state["parts"].items()}
        return cls(state["values"], parts, layout)


@dataclass(frozen=True)
class Tuned:
    """A model, and the warp of its labels. The last task is the unseen one.

    Attributes:
        widening: For each task, how much larger new residuals will be than those of the rows that it was tuned on.
        doubt: For each task, the latent variance that comes of not knowing its loadings, or its units.
        cells: Makes the large-data model of a problem.
    """

    model: Model
    warp: Warp
    widening: Tensor
    doubt: Tensor
    cells: Cells

    def problem(self, rows: Rows) -> Problem:
        noise = self.model.noise_at(rows.points) / rows.weight
        return Problem(self.model.covariance(), rows.points, self.warp(rows.y, rows.task), noise)

    def state(self) -> dict[str, Any]:
        return {"model": self.model.state(), "warp": self.warp.state(), "widening": self.widening, "doubt": self.doubt}
