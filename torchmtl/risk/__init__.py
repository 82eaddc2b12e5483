"""Risk as functions of tensors and numbers: intervals, verdicts, stability and the papers' bounds.

[IJCAI16] is Wang, Oliva, Schneider and Póczos, *Nonparametric Risk and Stability Analysis for Multi-Task Learning
Problems*. [UAI15] is Wang and Schneider, *Generalization Bounds for Transfer Learning under Model Shift*.
"""

from torchmtl.risk.bounds import Bound, generalisation_gap, krr_gap, lipschitz, task_factors, uniform_stability
from torchmtl.risk.intervals import check_coverage, interval_multiplier, interval_score, std_multiplier
from torchmtl.risk.rates import series_exponent, source_growth_needed, transfer_exponent, transfer_wins
from torchmtl.risk.stability import Stability, measured_stability
from torchmtl.risk.transfer_bounds import (
    cdm_bound,
    cdm_label_bound,
    multi_source_bound,
    no_transfer_bound,
    offset_bound,
    residual_bound,
)
from torchmtl.risk.verdict import Gain, gain

__all__ = [
    "Bound",
    "Gain",
    "Stability",
    "cdm_bound",
    "cdm_label_bound",
    "check_coverage",
    "gain",
    "generalisation_gap",
    "interval_multiplier",
    "interval_score",
    "krr_gap",
    "lipschitz",
    "measured_stability",
    "multi_source_bound",
    "no_transfer_bound",
    "offset_bound",
    "residual_bound",
    "series_exponent",
    "source_growth_needed",
    "std_multiplier",
    "task_factors",
    "transfer_exponent",
    "transfer_wins",
    "uniform_stability",
]
