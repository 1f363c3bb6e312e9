"""Functional probability on JAX.

Importing this loads JAX alone. The parts that need Flax, Optax or Orbax load on first use.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from probjax import (
    bijectors,
    conformal,
    constraints,
    distributions,
    likelihoods,
    losses,
    metrics,
    samplers,
    special,
)
from probjax.bijectors import biject_to, transform_to
from probjax.distributions import *
from probjax.losses import total_loss

__version__ = "0.1.0"

__all__ = [
    "Context",
    "FitResult",
    "NonFiniteLossError",
    "Prediction",
    "Preempted",
    "TrainState",
    "biject_to",
    "bijectors",
    "conformal",
    "constraints",
    "cost",
    "data",
    "distributions",
    "elbo",
    "export_predictor",
    "fit",
    "fit_temperature",
    "importance_weighted",
    "inference",
    "kl_warmup",
    "laplace_posterior",
    "likelihoods",
    "load",
    "log_likelihood",
    "log_posterior",
    "losses",
    "maximum_likelihood",
    "mcmc_posterior",
    "metrics",
    "moments",
    "nn",
    "plot",
    "posteriors",
    "predict",
    "prediction",
    "sample_outputs",
    "samplers",
    "save",
    "special",
    "symbolic",
    "testing",
    "total_loss",
    "train_step",
    "training",
    "transform_to",
    "vae_elbo",
    "variational",
]
__all__ += distributions.__all__
__all__.remove("Param")  # These two are only for writing a new family.
__all__.remove("param")
del Param, param  # noqa: F821

if TYPE_CHECKING:
    from probjax import (
        cost,
        data,
        inference,
        moments,
        nn,
        plot,
        posteriors,
        prediction,
        symbolic,
        testing,
        training,
    )
    from probjax._storage import load, save
    from probjax.inference import laplace_posterior, log_posterior, mcmc_posterior
    from probjax.prediction import (
        Prediction,
        export_predictor,
        fit_temperature,
        predict,
        sample_outputs,
    )
    from probjax.training import (
        Context,
        FitResult,
        NonFiniteLossError,
        Preempted,
        TrainState,
        elbo,
        fit,
        importance_weighted,
        kl_warmup,
        log_likelihood,
        maximum_likelihood,
        train_step,
        vae_elbo,
        variational,
    )
else:
    _HOMES = {
        "_storage": ("load", "save"),
        "inference": ("laplace_posterior", "log_posterior", "mcmc_posterior"),
        "prediction": (
            "Prediction",
            "export_predictor",
            "fit_temperature",
            "predict",
            "sample_outputs",
        ),
        "training": __all__,  # The rest.
    }

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'probjax' has no attribute {name!r}")
        if importlib.util.find_spec(f"probjax.{name}"):
            return importlib.import_module(f"probjax.{name}")
        home = next(part for part, names in _HOMES.items() if name in names)
        return getattr(importlib.import_module(f"probjax.{home}"), name)

    def __dir__() -> list[str]:
        return list(__all__)
