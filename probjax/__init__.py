"""Functional probability on JAX.

Importing this loads JAX alone. The parts that need more (``nn``, ``data``, ``training``) load on
first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from probjax import constraints, distributions, likelihoods, losses, metrics, samplers, special
from probjax.distributions import (
    Bernoulli,
    Beta,
    Binomial,
    Categorical,
    Cauchy,
    Chi2,
    Distribution,
    Exponential,
    FisherSnedecor,
    Gamma,
    Geometric,
    Gumbel,
    HalfCauchy,
    HalfNormal,
    Independent,
    InverseGamma,
    Laplace,
    Logistic,
    LogNormal,
    MixtureSameFamily,
    NegativeBinomial,
    Normal,
    Pareto,
    Poisson,
    StudentT,
    Uniform,
    Weibull,
    cross_entropy,
    empirical_kl,
    kl_divergence,
    register_kl,
    set_default_validate_args,
)
from probjax.losses import total_loss

__version__ = "0.1.0"

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Chi2",
    "Context",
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
    "NonFiniteLossError",
    "Normal",
    "Pareto",
    "Poisson",
    "StudentT",
    "TrainState",
    "Uniform",
    "Weibull",
    "constraints",
    "cross_entropy",
    "data",
    "distributions",
    "elbo",
    "empirical_kl",
    "fit",
    "kl_divergence",
    "likelihoods",
    "losses",
    "metrics",
    "nn",
    "predict",
    "register_kl",
    "samplers",
    "set_default_validate_args",
    "special",
    "testing",
    "total_loss",
    "train_step",
    "training",
]

if TYPE_CHECKING:
    from probjax import data, nn, testing, training
    from probjax.training import (
        Context,
        NonFiniteLossError,
        TrainState,
        elbo,
        fit,
        predict,
        train_step,
    )
else:

    def __getattr__(name: str) -> Any:
        if name in ("data", "nn", "testing", "training"):
            return importlib.import_module(f"probjax.{name}")
        if name in __all__:
            return getattr(importlib.import_module("probjax.training"), name)
        raise AttributeError(f"module 'probjax' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
