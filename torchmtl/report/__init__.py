"""Tables and plots of a fitted model, made from plain records."""

from torchmtl.report.records import Correlations, Curve, Curves, HeldOut, Residuals, TaskRisk, UseRisk
from torchmtl.report.report import Report
from torchmtl.report.theory import BoundsTable, StabilityTable

__all__ = [
    "BoundsTable",
    "Correlations",
    "Curve",
    "Curves",
    "HeldOut",
    "Report",
    "Residuals",
    "StabilityTable",
    "TaskRisk",
    "UseRisk",
]
