"""Distributions, and divergences between them.

``probjax`` itself exports them too. ``param`` and ``Param`` declare the parameters of a new family.
"""

from probjax.distributions._base.arithmetic import (
    log_sum_exp,
    safe_divide,
    safe_multiply,
    safe_sqrt,
)
from probjax.distributions._base.atoms import IntervalWithAtoms, is_atom
from probjax.distributions._base.batched import Batched, Param, param
from probjax.distributions._base.distribution import Distribution, check_distribution_type
from probjax.distributions._base.exponential_family import ExponentialFamily
from probjax.distributions._base.rounding import to_support
from probjax.distributions._base.validation import (
    nan_unless_valid,
    require,
    set_default_validate_args,
)
from probjax.distributions._combinators.censored import Censored
from probjax.distributions._combinators.composite import check_array_valued, is_distribution
from probjax.distributions._combinators.empirical import Empirical
from probjax.distributions._combinators.folded import Folded
from probjax.distributions._combinators.hurdle import Hurdle
from probjax.distributions._combinators.independent import Independent
from probjax.distributions._combinators.interval_censored import IntervalCensored
from probjax.distributions._combinators.masked import Masked
from probjax.distributions._combinators.mixture import Mixture
from probjax.distributions._combinators.mixture_base import has_steady_grad
from probjax.distributions._combinators.mixture_same_family import MixtureSameFamily
from probjax.distributions._combinators.quantized import Quantized
from probjax.distributions._combinators.restricted import Bounded
from probjax.distributions._combinators.transformed import TransformedDistribution
from probjax.distributions._combinators.truncated import Truncated
from probjax.distributions._combinators.zero_inflated import ZeroInflated
from probjax.distributions._continuous.asymmetric_laplace import AsymmetricLaplace
from probjax.distributions._continuous.beta import Beta
from probjax.distributions._continuous.beta_proportion import BetaProportion
from probjax.distributions._continuous.cauchy import Cauchy
from probjax.distributions._continuous.chi2 import Chi2
from probjax.distributions._continuous.continuous_bernoulli import ContinuousBernoulli
from probjax.distributions._continuous.dagum import Dagum
from probjax.distributions._continuous.exponential import Exponential
from probjax.distributions._continuous.exponentially_modified_gaussian import (
    ExponentiallyModifiedGaussian,
)
from probjax.distributions._continuous.fisher_snedecor import FisherSnedecor
from probjax.distributions._continuous.frechet import Frechet
from probjax.distributions._continuous.gamma import Gamma
from probjax.distributions._continuous.generalized_extreme_value import GeneralizedExtremeValue
from probjax.distributions._continuous.generalized_normal import GeneralizedNormal
from probjax.distributions._continuous.generalized_pareto import GeneralizedPareto
from probjax.distributions._continuous.gompertz import Gompertz
from probjax.distributions._continuous.gumbel import Gumbel
from probjax.distributions._continuous.half_cauchy import HalfCauchy
from probjax.distributions._continuous.half_normal import HalfNormal
from probjax.distributions._continuous.half_student_t import HalfStudentT
from probjax.distributions._continuous.horseshoe import Horseshoe
from probjax.distributions._continuous.inverse_gamma import InverseGamma
from probjax.distributions._continuous.inverse_gaussian import InverseGaussian
from probjax.distributions._continuous.johnson_su import JohnsonSU
from probjax.distributions._continuous.kumaraswamy import Kumaraswamy
from probjax.distributions._continuous.laplace import Laplace
from probjax.distributions._continuous.levy import Levy
from probjax.distributions._continuous.log_logistic import LogLogistic
from probjax.distributions._continuous.log_normal import LogNormal
from probjax.distributions._continuous.log_uniform import LogUniform
from probjax.distributions._continuous.logistic import Logistic
from probjax.distributions._continuous.logit_normal import LogitNormal
from probjax.distributions._continuous.normal import HALF_LOG_2PI, Normal
from probjax.distributions._continuous.pareto import Pareto
from probjax.distributions._continuous.rayleigh import Rayleigh
from probjax.distributions._continuous.relaxed_bernoulli import RelaxedBernoulli
from probjax.distributions._continuous.rice import Rice
from probjax.distributions._continuous.skew_normal import SkewNormal
from probjax.distributions._continuous.soft_laplace import SoftLaplace
from probjax.distributions._continuous.student_t import StudentT
from probjax.distributions._continuous.tanh_normal import TanhNormal
from probjax.distributions._continuous.triangular import Triangular
from probjax.distributions._continuous.truncated_normal import TruncatedNormal
from probjax.distributions._continuous.tweedie import Tweedie
from probjax.distributions._continuous.two_piece_normal import TwoPieceNormal
from probjax.distributions._continuous.uniform import Uniform
from probjax.distributions._continuous.von_mises import VonMises
from probjax.distributions._continuous.weibull import Weibull
from probjax.distributions._discrete.bernoulli import Bernoulli
from probjax.distributions._discrete.beta_binomial import BetaBinomial
from probjax.distributions._discrete.binomial import Binomial
from probjax.distributions._discrete.categorical import Categorical
from probjax.distributions._discrete.deterministic import Deterministic
from probjax.distributions._discrete.discrete_uniform import DiscreteUniform
from probjax.distributions._discrete.discretized_logistic_mixture import DiscretizedLogisticMixture
from probjax.distributions._discrete.geometric import Geometric
from probjax.distributions._discrete.hypergeometric import Hypergeometric
from probjax.distributions._discrete.negative_binomial import NegativeBinomial
from probjax.distributions._discrete.negative_binomial2 import NegativeBinomial2
from probjax.distributions._discrete.ordered_logistic import OrderedLogistic
from probjax.distributions._discrete.poisson import Poisson
from probjax.distributions._discrete.skellam import Skellam
from probjax.distributions._discrete.zipf import Zipf
from probjax.distributions._interop.to_numpyro import to_numpyro
from probjax.distributions._kl.registry import (
    cross_entropy,
    empirical_kl,
    kl_divergence,
    register_kl,
)
from probjax.distributions._multivariate.dirichlet import Dirichlet
from probjax.distributions._multivariate.dirichlet_multinomial import DirichletMultinomial
from probjax.distributions._multivariate.inverse_wishart import InverseWishart
from probjax.distributions._multivariate.lkj import LKJ
from probjax.distributions._multivariate.lkj_cholesky import LKJCholesky
from probjax.distributions._multivariate.matrix_normal import MatrixNormal
from probjax.distributions._multivariate.multinomial import Multinomial
from probjax.distributions._multivariate.normal import MultivariateNormal
from probjax.distributions._multivariate.normal_diag import MultivariateNormalDiag
from probjax.distributions._multivariate.normal_low_rank import LowRankMultivariateNormal
from probjax.distributions._multivariate.one_hot_categorical import OneHotCategorical
from probjax.distributions._multivariate.plackett_luce import PlackettLuce
from probjax.distributions._multivariate.projected_normal import ProjectedNormal
from probjax.distributions._multivariate.relaxed_one_hot_categorical import RelaxedOneHotCategorical
from probjax.distributions._multivariate.straight_through import OneHotCategoricalStraightThrough
from probjax.distributions._multivariate.student_t import MultivariateStudentT
from probjax.distributions._multivariate.von_mises_fisher import VonMisesFisher
from probjax.distributions._multivariate.wishart import Wishart
from probjax.distributions._multivariate.wishart_cholesky import WishartCholesky
from probjax.distributions._multivariate.zero_sum_normal import ZeroSumNormal
from probjax.distributions._structured.copula import GaussianCopula
from probjax.distributions._structured.gaussian_process import GaussianProcess
from probjax.distributions._structured.joint import Joint
from probjax.distributions._structured.joint_named import JointNamed
from probjax.distributions._structured.sequences.autoregressive import AutoregressiveProcess
from probjax.distributions._structured.sequences.hidden_markov import HiddenMarkovModel
from probjax.distributions._structured.sequences.markov_chain import MarkovChain
from probjax.distributions._structured.sequences.random_walk import GaussianRandomWalk
from probjax.distributions._structured.sequences.state_space import LinearGaussianStateSpace
from probjax.distributions._structured.student_t_process import StudentTProcess

__all__ = [
    "LKJ",
    "AsymmetricLaplace",
    "AutoregressiveProcess",
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "BetaProportion",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Censored",
    "Chi2",
    "ContinuousBernoulli",
    "Dagum",
    "Deterministic",
    "Dirichlet",
    "DirichletMultinomial",
    "DiscreteUniform",
    "DiscretizedLogisticMixture",
    "Distribution",
    "Empirical",
    "Exponential",
    "ExponentialFamily",
    "ExponentiallyModifiedGaussian",
    "FisherSnedecor",
    "Folded",
    "Frechet",
    "Gamma",
    "GaussianCopula",
    "GaussianProcess",
    "GaussianRandomWalk",
    "GeneralizedExtremeValue",
    "GeneralizedNormal",
    "GeneralizedPareto",
    "Geometric",
    "Gompertz",
    "Gumbel",
    "HalfCauchy",
    "HalfNormal",
    "HalfStudentT",
    "HiddenMarkovModel",
    "Horseshoe",
    "Hurdle",
    "Hypergeometric",
    "Independent",
    "IntervalCensored",
    "InverseGamma",
    "InverseGaussian",
    "InverseWishart",
    "JohnsonSU",
    "Joint",
    "JointNamed",
    "Kumaraswamy",
    "LKJCholesky",
    "Laplace",
    "Levy",
    "LinearGaussianStateSpace",
    "LogLogistic",
    "LogNormal",
    "LogUniform",
    "Logistic",
    "LogitNormal",
    "LowRankMultivariateNormal",
    "MarkovChain",
    "Masked",
    "MatrixNormal",
    "Mixture",
    "MixtureSameFamily",
    "Multinomial",
    "MultivariateNormal",
    "MultivariateNormalDiag",
    "MultivariateStudentT",
    "NegativeBinomial",
    "NegativeBinomial2",
    "Normal",
    "OneHotCategorical",
    "OneHotCategoricalStraightThrough",
    "OrderedLogistic",
    "Param",
    "Pareto",
    "PlackettLuce",
    "Poisson",
    "ProjectedNormal",
    "Quantized",
    "Rayleigh",
    "RelaxedBernoulli",
    "RelaxedOneHotCategorical",
    "Rice",
    "Skellam",
    "SkewNormal",
    "SoftLaplace",
    "StudentT",
    "StudentTProcess",
    "TanhNormal",
    "TransformedDistribution",
    "Triangular",
    "Truncated",
    "TruncatedNormal",
    "Tweedie",
    "TwoPieceNormal",
    "Uniform",
    "VonMises",
    "VonMisesFisher",
    "Weibull",
    "Wishart",
    "WishartCholesky",
    "ZeroInflated",
    "ZeroSumNormal",
    "Zipf",
    "cross_entropy",
    "empirical_kl",
    "kl_divergence",
    "param",
    "register_kl",
    "set_default_validate_args",
    "to_numpyro",
]
