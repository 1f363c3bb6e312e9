"""Exact vectorised samplers: a key and arrays in, an array out.

``shape`` is that of the result, and parameters broadcast against it. An invalid or NaN parameter
gives NaN, or the lowest int32 where draws are integers.
"""

from probjax.samplers._categorical import categorical
from probjax.samplers._counts import binomial, hypergeometric, multinomial, poisson
from probjax.samplers._gamma import beta, dirichlet, gamma, log_gamma, scaled_log_gamma
from probjax.samplers._noise import Noise, as_seed, flat_index
from probjax.samplers._rejection import INVALID_COUNT
from probjax.samplers._standard import normal, open_uniform, quarter_sine
from probjax.samplers._von_mises import von_mises
from probjax.samplers._zipf import zipf

__all__ = [
    "beta",
    "binomial",
    "categorical",
    "dirichlet",
    "gamma",
    "log_gamma",
    "multinomial",
    "normal",
    "open_uniform",
    "poisson",
    "von_mises",
]
