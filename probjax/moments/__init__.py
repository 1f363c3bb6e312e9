"""Means and variances through any JAX function, in one pass."""

from probjax.moments._expressions import settle
from probjax.moments._muvar import MuCov, MuVar
from probjax.moments._points import points
from probjax.moments._propagate import MAX_TRACKED, interpret, propagate, summary
from probjax.moments._pullback import covariance_blocks
from probjax.moments._quadrature import GENTLE, regress
from probjax.moments._random import (
    Ledger,
    Random,
    UnsupportedError,
    mean_of,
    safe_divide,
    safe_sqrt,
)
from probjax.moments._registry import register_rule
from probjax.moments._sigma_points import average, sigma_points

__all__ = ["MuCov", "MuVar", "propagate", "register_rule"]
