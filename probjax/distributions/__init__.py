"""Distributions, and divergences between them. All are also exported from ``probjax`` itself."""

from probjax.distributions import _kl_rules  # noqa: F401  (registers the rules)
from probjax.distributions._batched import Param, param
from probjax.distributions._bernoulli import Bernoulli
from probjax.distributions._categorical import Categorical
from probjax.distributions._distribution import Distribution
from probjax.distributions._independent import Independent
from probjax.distributions._kl import cross_entropy, empirical_kl, kl_divergence, register_kl
from probjax.distributions._laplace import Laplace
from probjax.distributions._mixture_same_family import MixtureSameFamily
from probjax.distributions._normal import Normal
from probjax.distributions._poisson import Poisson
from probjax.distributions._validation import set_default_validate_args

__all__ = [
    "Bernoulli",
    "Categorical",
    "Distribution",
    "Independent",
    "Laplace",
    "MixtureSameFamily",
    "Normal",
    "Param",
    "Poisson",
    "cross_entropy",
    "empirical_kl",
    "kl_divergence",
    "param",
    "register_kl",
    "set_default_validate_args",
]
