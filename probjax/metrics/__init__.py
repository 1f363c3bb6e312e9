"""Scores of a predicted distribution against the true targets.

Targets have the shape of one sample of the distribution, give or take trailing axes of size 1, and
never broadcast. All scores work under ``jit`` and ``vmap``, where a target that would have raised
an error gives NaN, or an infinite ``nll``. The mean over no targets is NaN.

``weights`` are sample weights, for each row or each target. A weight of 2 counts as two copies, and
a target of weight 0 is ignored whatever it holds.
"""

from probjax.metrics._calibration import (
    CalibrationCurve,
    calibration_curve,
    calibration_error,
    central_interval,
    interval_coverage,
    interval_width,
)
from probjax.metrics._crps import crps
from probjax.metrics._joint import BatchBALD, batch_bald, joint_nll
from probjax.metrics._ranking import RiskCoverage, WeightedRiskCoverage, auroc, risk_coverage
from probjax.metrics._scores import accuracy, brier_score, nll

__all__ = [
    "BatchBALD",
    "CalibrationCurve",
    "RiskCoverage",
    "WeightedRiskCoverage",
    "accuracy",
    "auroc",
    "batch_bald",
    "brier_score",
    "calibration_curve",
    "calibration_error",
    "crps",
    "interval_coverage",
    "interval_width",
    "joint_nll",
    "nll",
    "risk_coverage",
]
