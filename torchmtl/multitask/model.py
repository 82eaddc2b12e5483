"""The default multi-task model, as a function of its named hyperparameters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn

from torchmtl.estimator import frozen, snapshot
from torchmtl.kernels.blend import BlendKernel, ConstantKernel
from torchmtl.kernels.covariance import BaseKernel, Covariance, Points, TaskMatrix, Term
from torchmtl.kernels.inputs import Inputs
from torchmtl.kernels.module import ModuleKernel
from torchmtl.solvers.posterior import Problem, Refiner

Values = dict[str, Tensor]
Parts = Mapping[str, Any]

NOISE_FLOOR = 1e-8  # of a task's variance


@dataclass(frozen=True)
class Model:
    """For labels (y - centre_t)/scale_t, the covariance

        (w_s·w_t) k_shared(x, x') + [s=t](a_t² k_own(x, x') + b) + [same row] noise_t/weight.

    Attributes:
        values: Logarithms, but for "loadings". "shared.*" and "own.*" hold the fields of each `BlendKernel` and the
            tasks' "gain"; either part may be absent. w_t is loadings_t times the shared gain, a_t is the own gain,
            b is "level".
        parts: A user's kernels, which replace the blends ("shared", "own"), and "relation", which replaces w_s·w_t.
    """

    values: Values
    parts: Parts

    def has(self, part: str) -> bool:
        return f"{part}.gain" in self.values

    def kernel(self, part: str) -> BaseKernel:
        return ModuleKernel(self.parts[part]) if part in self.parts else self.blend(part)

    def blend(self, part: str) -> BlendKernel:
        return BlendKernel(*(self.values[f"{part}.{field.name}"].exp() for field in fields(BlendKernel)))

    def gain(self, part: str) -> Tensor:
        return self.values[f"{part}.gain"].exp()

    @property
    def rank(self) -> int:
        """The number of loadings per task."""
        return self.values["loadings"].shape[1] if "loadings" in self.values else 0

    @property
    def noise(self) -> Tensor:
        """The noise variance of each task, for a row of weight 1."""
        return self.values["noise"].exp() + NOISE_FLOOR

    def covariance(self) -> Covariance:
        terms = [Term(self.kernel("shared"), self._shared_tasks())] if self.has("shared") else []
        if self.has("own"):
            terms.append(Term(self.kernel("own"), TaskMatrix(own=self.gain("own").square())))
        level = self.values["level"].exp().expand_as(self.values["noise"])
        return Covariance((*terms, Term(ConstantKernel(), TaskMatrix(own=level))))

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

    def times(self, unit: Tensor) -> Model:
        """The same model for labels multiplied by `unit`."""
        powers = {"shared.gain": 1, "own.gain": 1, "level": 2, "noise": 2}
        return Model({name: v + powers.get(name, 0) * unit.log() for name, v in self.values.items()}, self.parts)

    def state(self) -> dict[str, Any]:
        return {"values": self.values, "parts": {name: snapshot(part) for name, part in self.parts.items()}}

    @classmethod
    def from_state(cls, state: dict[str, Any], templates: Mapping[str, nn.Module]) -> Model:
        return cls(state["values"], {name: frozen(templates[name], saved) for name, saved in state["parts"].items()})


@dataclass(frozen=True)
class Tuned:
    """A model with the centre and scale of each task's labels. The last task is the unseen one."""

    model: Model
    centre: Tensor
    scale: Tensor
    refiner: Refiner

    def problem(self, points: Points, y: Tensor, weight: Tensor) -> Problem:
        """The problem for labels in the user's units."""
        standard = (y - self.centre[points.task]) / self.scale[points.task]
        return Problem(self.model.covariance(), points, standard, self.model.noise[points.task] / weight, self.refiner)

    def state(self) -> dict[str, Any]:
        return {"model": self.model.state(), "centre": self.centre, "scale": self.scale}
