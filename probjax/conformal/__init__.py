"""Split conformal prediction: intervals and sets of classes with guaranteed coverage."""

from probjax.conformal._calibrate import Calibrated, calibrate

__all__ = ["Calibrated", "calibrate"]
