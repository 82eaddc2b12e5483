"""UAI 2015, figures 3 to 6: four changes of the function between source and target."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

import torchmtl as tm
from experiments.claims import Claim, beats
from experiments.study import Panel, Result, Study, check_noise, check_sizes, squared_error
from torchmtl.transfer.baselines import TargetOnly


def _waves(x: np.ndarray) -> np.ndarray:
    return np.sin(2 * x) + np.sin(3 * x)


SCALED, LINEAR, WAVY, ROUGH = (
    Panel(title, "target labels", "test mean squared error")
    for title in (
        "Figure 3, scale and shift",
        "Figure 4, linear offset",
        "Figure 5, sine offset",
        "Figure 6, rough offset",
    )
)
FUNCTIONS: dict[Panel, tuple[Callable[..., np.ndarray], Callable[..., np.ndarray]]] = {  # source, target
    SCALED: (_waves, lambda x: (1 + 0.2 * x) * _waves(x) + 0.5 * x),
    LINEAR: (_waves, lambda x: _waves(x) + 1 + 0.5 * x),
    WAVY: (_waves, lambda x: _waves(x) + np.sin(2.5 * x + 1)),
    ROUGH: (np.sin, _waves),
}


@dataclass(kw_only=True)
class ModelShifts(Study):
    """Inputs are uniform on [0, 4]. In figure 3, CDM and target only share one kernel and ridge; all else is tuned."""

    title = "UAI 2015, figures 3 to 6: transfer under model shift"
    logarithmic = True

    labels: list[int]
    source_rows: int
    test_rows: int
    noise: float
    lengthscale: float
    ridge: float

    def __post_init__(self) -> None:
        check_noise(self.noise)
        check_sizes("labels", self.labels, 2)
        for name in ("source_rows", "test_rows"):
            check_sizes(name, [getattr(self, name)], 2)

    def _methods(self, panel: Panel) -> dict[str, Any]:
        same: dict[str, Any] = {}
        if panel == SCALED:
            same = {"kernel": tm.base_kernel("rbf", self.lengthscale), "ridge": self.ridge}
        methods: dict[str, Any] = {"target only": TargetOnly(**same)}
        if panel != SCALED:
            methods["Offset"] = tm.OffsetTransfer()
        if panel in (SCALED, ROUGH):
            methods["printed CDM"] = tm.CDMTransfer(objective="printed", optimiser="closed_form", **same)
            methods["pointwise CDM"] = tm.CDMTransfer(**same)
        return methods

    def repeat(self, generator: np.random.Generator) -> Iterator[Result]:
        def sample(function: Callable[..., np.ndarray], size: int) -> tuple[np.ndarray, np.ndarray]:
            x = generator.uniform(0, 4, size)
            return x[:, None], generator.normal(function(x), self.noise)

        for panel, (before, after) in FUNCTIONS.items():
            source, (X, y) = sample(before, self.source_rows), sample(after, self.labels[-1])
            X_test, y_test = sample(after, self.test_rows)
            default = tm.TransferRegressor(source_model=tm.MultiTaskRegressor().fit(*source))
            for n in self.labels:
                models = {name: model.fit(*source, X[:n], y[:n]) for name, model in self._methods(panel).items()}
                for name, model in (models | {"TransferRegressor": default.fit_target(X[:n], y[:n])}).items():
                    yield Result(panel, n, name, squared_error(model.predict(X_test), y_test))

    def claims(self, results: pd.DataFrame) -> Iterator[Claim]:
        for panel in FUNCTIONS:
            for method in [*self._methods(panel), "TransferRegressor"][1:]:
                claim = beats(results, panel.title, method, "target only")
                if (panel, method) == (ROUGH, "Offset"):
                    claim = Claim.of(f"{panel.title}: Offset gains nothing", claim.verdict != "held", claim.evidence)
                yield claim
