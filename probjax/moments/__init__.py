"""Moment propagation: means and variances through any JAX function, in one pass."""

from probjax.moments._batches import OutputOptions, batch_moments
from probjax.moments._core.random import UnsupportedError
from probjax.moments._muvar import MuCov, MuVar
from probjax.moments._propagate import propagate, register_rule
from probjax.moments._rules.quadrature import GENTLE, regress
from probjax.moments._rules.sigma_points import average, sigma_points

__all__ = ["MuCov", "MuVar", "propagate", "register_rule"]
