"""Distributions, and divergences between them. All are also exported from ``probjax`` itself."""

from probjax.distributions import _kl_rules  # noqa: F401  (registers the rules)
from probjax.distributions._batched import Param, param
from probjax.distributions._bernoulli import Bernoulli
from probjax.distributions._beta import Beta
from probjax.distributions._binomial import Binomial
from probjax.distributions._categorical import Categorical
from probjax.distributions._cauchy import Cauchy
from probjax.distributions._chi2 import Chi2
from probjax.distributions._distribution import Distribution
from probjax.distributions._exponential import Exponential
from probjax.distributions._fisher_snedecor import FisherSnedecor
from probjax.distributions._gamma import Gamma
from probjax.distributions._geometric import Geometric
from probjax.distributions._gumbel import Gumbel
from probjax.distributions._half_cauchy import HalfCauchy
from probjax.distributions._half_normal import HalfNormal
from probjax.distributions._independent import Independent
from probjax.distributions._inverse_gamma import InverseGamma
from probjax.distributions._kl import cross_entropy, empirical_kl, kl_divergence, register_kl
from probjax.distributions._laplace import Laplace
from probjax.distributions._log_normal import LogNormal
from probjax.distributions._logistic import Logistic
from probjax.distributions._mixture_same_family import MixtureSameFamily
from probjax.distributions._negative_binomial import NegativeBinomial
from probjax.distributions._normal import Normal
from probjax.distributions._pareto import Pareto
from probjax.distributions._poisson import Poisson
from probjax.distributions._student_t import StudentT
from probjax.distributions._uniform import Uniform
from probjax.distributions._validation import set_default_validate_args
from probjax.distributions._weibull import Weibull

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Chi2",
    "Distribution",
    "Exponential",
    "FisherSnedecor",
    "Gamma",
    "Geometric",
    "Gumbel",
    "HalfCauchy",
    "HalfNormal",
    "Independent",
    "InverseGamma",
    "Laplace",
    "LogNormal",
    "Logistic",
    "MixtureSameFamily",
    "NegativeBinomial",
    "Normal",
    "Param",
    "Pareto",
    "Poisson",
    "StudentT",
    "Uniform",
    "Weibull",
    "cross_entropy",
    "empirical_kl",
    "kl_divergence",
    "param",
    "register_kl",
    "set_default_validate_args",
]
