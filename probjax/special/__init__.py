"""Special functions that are accurate in float32, with derivatives.

All are elementwise: they broadcast, promote integers and follow the precision of their arguments.
An argument that is NaN or outside the domain gives NaN.
"""

from probjax.special._elementary import (
    expm1mx,
    log1mexp,
    log1pmx,
    log_ratio,
    logits_to_probs,
    probs_to_logits,
    xlogy,
)
from probjax.special._normal import log_ndtr, ndtr, ndtri
from probjax.special._saddle_point import log_poisson, poisson_deviance, stirling_error

__all__ = [
    "expm1mx",
    "log1mexp",
    "log1pmx",
    "log_ndtr",
    "log_poisson",
    "log_ratio",
    "logits_to_probs",
    "ndtr",
    "ndtri",
    "poisson_deviance",
    "probs_to_logits",
    "stirling_error",
    "xlogy",
]
