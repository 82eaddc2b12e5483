"""The sources of a `TransferRegressor`: our own fitted models, or any other."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from torchmtl.data.arrays import as_float64
from torchmtl.data.labels import Labels
from torchmtl.data.rows import count_rows, observed, take
from torchmtl.data.schema import Columns, Schema
from torchmtl.estimator import Estimator, frozen, snapshot
from torchmtl.kernels.blend import BlendKernel
from torchmtl.kernels.covariance import Covariance, TaskMatrix, Term
from torchmtl.kernels.inputs import Inputs, as_inputs, dense_part, inputs_from_state, inputs_state
from torchmtl.multitask.fitted import Fitted, Recipe
from torchmtl.solvers.dense import DensePosterior
from torchmtl.solvers.posterior import Problem
from torchmtl.training.loggers import source_logger
from torchmtl.transfer.domains import SOLE_SOURCE, Sample, points, thinned
from torchmtl.transfer.view import Profile, View

MOST_APART = 12  # more sources than this are fitted as one multi-task model
FEWEST_APART = 20  # and so are all sources if one has fewer rows than this
WEAK_SIGNAL = 0.15  # as a share of the variance of a source's labels
REFERENCE_ROWS = 200  # of the sources' inputs, which steady the scaling of a small target's features


class OurSources:
    """Sources fitted as `MultiTaskRegressor` fits: one model for each, or one for all."""

    def __init__(self, state: dict[str, Any], models: list[Fitted]) -> None:
        self.state, self.models, self.schema = state, models, Schema.from_state(state["schema"])
        self.reference = inputs_from_state(state["reference"])
        self.share_schema = all(_same(part["schema"], state["schema"]) for part in state["models"])

    @classmethod
    def restore(cls, recipe: Recipe, state: dict[str, Any]) -> OurSources:
        return cls(state, [Fitted.restore(recipe, part) for part in state["models"]])

    @classmethod
    def fit(cls, recipe: Recipe, X: Any, y: Any, source: Any, weight: Any, logger: Any, fabric: Any) -> OurSources:
        count, source = count_rows(X), SOLE_SOURCE if source is None else source
        schema, labels = Schema.infer(X, keep_all=recipe.keep_columns), Labels.infer(source)
        rows = observed(y, weight, count)
        index = rows.index.cpu()
        ids = labels.encode(source, count).cpu()[index]
        present, sizes = ids.unique(return_counts=True)
        apart = len(present) <= MOST_APART and sizes.min() >= FEWEST_APART
        parts = [(ids == at).nonzero()[:, 0] for at in present] if apart else [torch.arange(len(ids), device="cpu")]
        models = [
            Fitted.learn(
                recipe,
                take(X, index[part]),
                rows.y[part],
                ids[part],
                sample_weight=rows.weight[part],
                logger=logger if len(parts) == 1 else source_logger(logger, position),
                fabric=fabric,
            )
            for position, part in enumerate(parts)
        ]
        reference = encode(schema, take(X, index[thinned(len(index), REFERENCE_ROWS, index.device)]), recipe.device)
        return cls._of(models, schema, [labels.names[at] for at in present], reference)

    @classmethod
    def adopt(cls, model: Fitted) -> OurSources:
        names = [model.labels.names[at] for at in _present(model).tolist()]
        reference = model.columns[thinned(len(model.columns), REFERENCE_ROWS, model.recipe.device)]
        return cls._of([model], model.schema, [SOLE_SOURCE] if names == [0] else names, reference)

    @classmethod
    def _of(cls, models: list[Fitted], schema: Schema, names: Any, x: Inputs) -> OurSources:
        state = {
            "models": [model.state for model in models],
            "schema": schema.state(),
            "names": names,
            "labels": [_label_summary(model) for model in models],
            "reference": inputs_state(x),
        }
        return cls(state, models)

    def names(self, count: int) -> list[str | int]:
        return self.state["names"]

    def profile(self, target: View, y: Tensor) -> Profile:
        return self._profile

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
        return self.view_encoded(x) if self.share_schema else self._view(x, [m.inputs(X) for m in self.models])

    def view_encoded(self, x: Inputs) -> View:
        """The same from encoded rows, if all models encode them alike: see `share_schema`."""
        return self._view(x, [model.scaled(Columns.of(x)) for model in self.models])

    def _view(self, x: Inputs, scaled: list[Inputs]) -> View:
        predictions = [
            model.solution.mean(points(inputs, task))
            for model, inputs, tasks in zip(self.models, scaled, self._tasks, strict=True)
            for task in tasks
        ]
        scaled = scaled if self._profile.kernels else []
        doubts = [rough.variance(points(part)) for rough, part in zip(self._sketches, scaled, strict=False)]
        doubt = torch.stack(doubts, 1).clamp_min(1e-12).sqrt() if doubts else predictions[0].new_zeros(len(x), 0)
        return View(x, torch.stack(predictions, 1), [dense_part(part) for part in scaled], doubt)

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

    def __init__(self, model: Any, state: dict[str, Any], device: torch.device) -> None:
        self.state, self.schema, self.device = state, Schema.from_state(state["schema"]), device
        self.model = frozen(model, state["values"]) if isinstance(model, nn.Module) else model

    @classmethod
    def adopt(cls, model: Any, X: Any, device: torch.device) -> ForeignSource:
        """A copy of a module as it is now, in evaluation mode. The columns' meanings are read from `X`."""
        values = snapshot(model) if isinstance(model, nn.Module) else None
        schema = Schema.infer(X, keep_all=_takes_tensors(model))
        return cls(model, {"schema": schema.state(), "values": values}, device)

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

    def _numbers(self, X: Any, x: Inputs) -> Tensor:
        if not isinstance(x, Tensor) or self.schema.ignored or not all(self.schema.numeric):
            if isinstance(X, Tensor):
                return X
            raise ValueError(
                "A torch module takes dense numbers. Pass a function that prepares X and calls the module."
            )
        return x

    def names(self, count: int) -> list[str | int]:
        return [SOLE_SOURCE] if count == 1 else list(range(count))

    def profile(self, target: View, y: Tensor) -> Profile:
        """The source's rows are unknown, so its predictions at the target stand in for its labels."""
        predictions = target.predictions
        spread, gap = (predictions - predictions[0]).std(0, correction=0), (predictions - y[:, None]).abs().mean(0)
        unit = torch.where(spread > 0, spread, torch.where(gap > 0, gap, 1))
        return Profile(predictions.mean(0), unit, torch.full_like(unit, 0.1), [], target.x[:0])


def _label_summary(model: Fitted) -> Tensor:
    """`Profile.level`, `unit` and `noise` for each task that has rows, shape (3, tasks)."""
    solution = model.solution
    sample, columns = solution.sample, []
    noise = (solution.noise * solution.tuned.scale.square())[sample.points.task]
    if "mean" not in solution.posterior.exact:  # local models explain most noise as detail that no target shares
        noise = solution.leave_one_out().residual.square()
    for task in _present(model).tolist():
        mine = sample.points.task == task
        rows = Sample(sample.y[mine], sample.y[mine], (sample.weight * solution.trust)[mine])
        variance = rows.mean(noise[mine])
        unit = torch.maximum(rows.deviation(), variance.sqrt()).clamp_min(1e-100)
        columns.append(torch.stack([rows.mean(rows.y), unit, variance / unit**2]))
    return torch.stack(columns, 1)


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
    return model.solution.sample.points.task.unique()


def encode(schema: Schema, X: Any, device: torch.device) -> Inputs:
    dense, sparse = schema.encode(X)
    return as_inputs(dense.to(device), sparse)
