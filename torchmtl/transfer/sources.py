"""The sources of a `TransferRegressor`: our own fitted models, or any other."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchmtl.data.arrays import as_float64, comes_from, is_sparse
from torchmtl.data.schema import Schema
from torchmtl.estimator import Estimator, frozen, snapshot
from torchmtl.gp.warp import Warp
from torchmtl.kernels.blend import BlendKernel
from torchmtl.kernels.covariance import Covariance, TaskMatrix, Term
from torchmtl.kernels.inputs import Inputs, as_inputs, dense_part, inputs_from_state, inputs_state
from torchmtl.multitask.fitted import Fitted, Recipe
from torchmtl.solvers.dense import DensePosterior
from torchmtl.solvers.posterior import Problem
from torchmtl.transfer.domains import SOLE_SOURCE, points, thinned
from torchmtl.transfer.view import Profile, View

WEAK_SIGNAL = 0.15  # as a share of the variance of a source's labels
REFERENCE_ROWS = 200  # of the sources' inputs, which steady the scaling of a small target's features


class OurSources:
    """Sources as the tasks of a `MultiTaskRegressor` fit. A file of format 3 or less may have a fit for each."""

    def __init__(self, state: dict[str, Any], models: list[Fitted]) -> None:
        self.state, self.models, self.schema = state, models, Schema.from_state(state["schema"])
        self.reference = inputs_from_state(state["reference"])
        self.takes_encoded = all(_same(part["schema"], state["schema"]) for part in state["models"])

    @classmethod
    def restore(cls, recipe: Recipe, state: dict[str, Any]) -> OurSources:
        return cls(state, [Fitted.restore(recipe, part) for part in state["models"]])

    @classmethod
    def fit(cls, recipe: Recipe, X: Any, y: Any, source: Any, **options: Any) -> OurSources:
        """`options` are those of `Fitted.learn`."""
        return cls.adopt(Fitted.learn(recipe, X, y, SOLE_SOURCE if source is None else source, **options), named=True)

    @classmethod
    def adopt(cls, model: Fitted, *, named: bool = False) -> OurSources:
        names = [model.labels.names[at] for at in _present(model).tolist()]
        state = {
            "models": [model.state],
            "schema": model.schema.state(),
            "names": [SOLE_SOURCE] if names == [0] and not named else names,
            "labels": [_label_summary(model, None)],
            "reference": inputs_state(model.columns[thinned(len(model.columns), REFERENCE_ROWS, model.recipe.device)]),
        }
        return cls(state, [model])

    def saved(self) -> dict[str, Any]:
        """`state` with the models' calibrations."""
        return self.state | {"models": [model.saved() for model in self.models]}

    @property
    def joint(self) -> Fitted | None:
        """The one model of all the sources."""
        return self.models[0] if len(self.models) == 1 else None

    @property
    def power(self) -> float | None:
        return self.models[0].solution.tuned.warp.exponent

    def labels(self, target: View) -> Tensor:
        return torch.cat([model.solution.rows.y for model in self.models])

    def names(self, count: int) -> list[str | int]:
        return self.state["names"]

    def profile(self, target: View, y: Tensor, warp: Warp | None) -> Profile:
        """With the sources' labels under that warp."""
        if warp is None:
            return self._profile
        level, unit, noise = torch.cat([_label_summary(model, warp) for model in self.models], 1)
        return self._profile._replace(level=level, unit=unit, noise=noise)

    @cached_property
    def _profile(self) -> Profile:
        kernels = []
        for model, (_, _, noise) in zip(self.models, self.state["labels"], strict=True):
            if isinstance(kernel := model.solution.tuned.model.kernel("shared"), BlendKernel):
                # A source that explains next to nothing has weighted its features by chance.
                trust = ((1 - noise.min()) / WEAK_SIGNAL).clamp(0, 1) ** 2
                kernels.append(replace(kernel, scales=kernel.scales**trust, slopes=kernel.slopes**trust))
        level, unit, noise = torch.cat(self.state["labels"], 1)
        return Profile(level, unit, noise, kernels, self.reference)

    def view(self, X: Any) -> View:
        x = encode(self.schema, X, self.models[0].recipe.device)
        return self.view_encoded(x) if self.takes_encoded else self._view(x, [m.read(X) for m in self.models])

    def view_encoded(self, x: Inputs) -> View:
        """The same from encoded rows, if all models encode them alike: see `takes_encoded`."""
        return self._view(x, [x] * len(self.models))

    def _view(self, x: Inputs, raws: list[Inputs]) -> View:
        scaled = [model.encoding(raw) for model, raw in zip(self.models, raws, strict=True)]
        predictions = [
            model.solution.predictive(points(inputs, task)).mean()
            for model, inputs, tasks in zip(self.models, scaled, self._tasks, strict=True)
            for task in tasks
        ]
        scaled = scaled if self._profile.kernels else []
        doubts = [rough.variance(points(part)) for rough, part in zip(self._sketches, scaled, strict=False)]
        doubt = torch.stack(doubts, 1).clamp_min(1e-12).sqrt() if doubts else predictions[0].new_zeros(len(x), 0)
        return View(
            x,
            torch.stack(predictions, 1),
            [dense_part(part)[:, : m.encoding.layout.linear] for m, part in zip(self.models, scaled, strict=False)],
            doubt,
        )

    @cached_property
    @torch.inference_mode(False)
    def _sketches(self) -> list[DensePosterior]:
        """Each model on a few of its rows, which stand for all. Its variance costs little, however large the source."""
        sketches = []
        for model in self.models:
            solution = model.solution
            problem = solution.posterior.inner.problem
            rows = problem[thinned(len(problem), REFERENCE_ROWS, model.recipe.device)]
            covariance = Covariance((Term(solution.tuned.model.kernel("shared"), TaskMatrix(rows.y.new_ones(1, 1))),))
            noise = (rows.noise * len(rows) / len(problem)).clamp_min(1e-6)
            sketches.append(DensePosterior(Problem(covariance, points(rows.points.x), rows.y, noise)))
        return sketches

    @cached_property
    def _tasks(self) -> list[list[int]]:
        return [_present(model).tolist() for model in self.models]


class ForeignSource:
    """Any other fitted model: a torch module, an object with `predict`, or a function. Each output is a source."""

    joint = power = None

    def __init__(self, model: Any, state: dict[str, Any], device: torch.device) -> None:
        self.state, self.schema, self.device = state, Schema.from_state(state["schema"]), device
        self.model = frozen(model, state["values"]) if isinstance(model, nn.Module) else model

    @classmethod
    def adopt(cls, model: Any, X: Any, device: torch.device) -> ForeignSource:
        """A copy of a module as it is now, in evaluation mode. The columns' meanings are read from `X`."""
        values = snapshot(model) if isinstance(model, nn.Module) else None
        schema = Schema.infer(X, keep_all=_takes_tensors(model))
        return cls(model, {"schema": schema.state(), "values": values, "container": _container(X, schema)}, device)

    def view(self, X: Any) -> View:
        x = encode(self.schema, X, self.device)
        if _takes_tensors(self.model):
            tensors = (*self.model.parameters(), *self.model.buffers(), dense_part(x))
            output = self.model(self._numbers(X, x).to(next(t for t in tensors if t.is_floating_point())))
        else:
            output = getattr(self.model, "predict", self.model)(X)
        try:
            predictions = as_float64(output, "the source's output").to(self.device)
        except TypeError:
            raise ValueError(f"source_model must return numbers, but gave a {type(output).__name__}.") from None
        if predictions.shape[:1] != (len(x),) or predictions.ndim > 2 or not predictions.isfinite().all():
            raise ValueError(
                f"source_model must return finite numbers of shape ({len(x)},) or ({len(x)}, sources), but gave shape "
                f"{tuple(predictions.shape)} with {int((~predictions.isfinite()).sum())} that are not finite."
            )
        return View(x, predictions.reshape(len(x), -1), [], predictions.new_zeros(len(x), 0))

    @property
    def takes_encoded(self) -> bool:
        """Whether encoded rows can be turned back into an X like the user's."""
        return self.state.get("container") is not None

    def view_encoded(self, x: Inputs) -> View:
        kind, dtypes = self.state["container"]
        if kind == "tensor":
            return self.view(dense_part(x).to(getattr(torch, dtypes)))
        if kind != "pandas":
            return self.view(dense_part(x).cpu().numpy().astype(dtypes).reshape(len(x), *[-1] * (kind == "matrix")))
        import pandas as pd

        return self.view(
            pd.DataFrame(dense_part(x).cpu().numpy(), columns=list(dtypes)).astype(dtypes, errors="ignore")
        )

    def _numbers(self, X: Any, x: Inputs) -> Tensor:
        if not isinstance(x, Tensor) or self.schema.ignored or not all(self.schema.numeric):
            if isinstance(X, Tensor):
                return X
            raise ValueError(
                "A torch module takes dense numbers. Pass a function that prepares X and calls the module."
            )
        return x

    def saved(self) -> dict[str, Any]:
        return self.state

    def labels(self, target: View) -> Tensor:
        """The source's rows are unknown, so its predictions at the target stand in for its labels."""
        return target.predictions.flatten()

    def names(self, count: int) -> list[str | int]:
        return [SOLE_SOURCE] if count == 1 else list(range(count))

    def profile(self, target: View, y: Tensor, warp: Warp | None) -> Profile:
        predictions = target.predictions
        spread, gap = (predictions - predictions[0]).std(0, correction=0), (predictions - y[:, None]).abs().mean(0)
        unit = torch.where(spread > 0, spread, torch.where(gap > 0, gap, 1))
        return Profile(predictions.mean(0), unit, torch.full_like(unit, 0.1), [], target.x[:0])


def _label_summary(model: Fitted, warp: Warp | None) -> Tensor:
    """`Profile.level`, `unit` and `noise` for each task that has rows, shape (3, tasks)."""
    solution, rows = model.solution, model.solution.rows
    present, task = rows.task.unique(return_inverse=True)

    def means(values: Tensor) -> Tensor:
        return rows.task_means(values, len(model.labels))[present]

    def variances(values: Tensor) -> Tensor:
        return means((values - means(values)[task]).square())

    exact = "mean" in solution.posterior.exact  # local models explain most noise as detail that no target shares
    noise = means(solution.noise(rows.points) if exact else solution.left_out.residual.square())
    y, first = rows.y if warp is None else warp.bend(rows.y, 0 * rows.task), 0 * rows.task
    slope = solution.tuned.warp.log_slope(rows.y, rows.task) - (0 if warp is None else warp.log_slope(rows.y, first))
    latent = variances(solution.posterior.problem.y).maximum(noise)
    unit = variances(y).maximum(noise / means(2 * slope).exp()).sqrt().clamp_min(1e-100)
    return torch.stack([means(y), unit, noise / latent])


def _container(X: Any, schema: Schema) -> list[Any] | None:
    """The kind of X and its types, if it is a dense table of numbers of which every column is used."""
    if isinstance(X, Tensor) and not is_sparse(X) and X.ndim == 2:
        return ["tensor", str(X.dtype).removeprefix("torch.")]
    if isinstance(X, np.ndarray) and X.dtype.kind in "iuf":
        return ["matrix" if X.ndim == 2 else "vector", "float32" if X.dtype == np.float32 else "float64"]
    if not (comes_from(X, "pandas") and X.ndim == 2 and list(X) == schema.names and all(schema.numeric)):
        return None
    return ["pandas", X.dtypes.astype(str).to_dict()] if all(dtype.kind in "biuf" for dtype in X.dtypes) else None


def _takes_tensors(model: Any) -> bool:
    return isinstance(model, nn.Module) and not isinstance(model, Estimator)


def _same(a: Any, b: Any) -> bool:
    """Whether two plain states are equal."""
    if isinstance(a, dict) and isinstance(b, dict):
        return _same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return type(a) is type(b) and (torch.equal(a, b) if isinstance(a, Tensor) else a == b)


def _present(model: Fitted) -> Tensor:
    return model.solution.rows.task.unique()


def encode(schema: Schema, X: Any, device: torch.device) -> Inputs:
    dense, sparse = schema.encode(X)
    return as_inputs(dense.to(device), sparse)
