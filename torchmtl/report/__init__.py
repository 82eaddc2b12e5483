"""Tables and plots of a fitted model, made from plain records."""

from torchmtl.report.records import (
    Correlations,
    Curve,
    Curves,
    Forecast,
    Forecasts,
    HeldOut,
    Residuals,
    TaskRisk,
    UseRisk,
    Variation,
)
from torchmtl.report.report import Report
from torchmtl.report.theory import BoundsTable, StabilityTable

__all__ = [
    "BoundsTable",
    "Correlations",
    "Curve",
    "Curves",
    "Forecast",
    "Forecasts",
    "HeldOut",
    "Report",
    "Residuals",
    "StabilityTable",
    "TaskRisk",
    "UseRisk",
    "Variation",
]
