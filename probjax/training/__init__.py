"""Objectives, the training step, and the training loop with its checkpoints."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from probjax.prediction import Prediction, export_predictor, fit_temperature, predict
from probjax.training._autoencoding import importance_weighted, log_likelihood, vae_elbo
from probjax.training._clip import clip_each_member
from probjax.training._density import maximum_likelihood, variational
from probjax.training._fit import FitResult, fit
from probjax.training._objectives import Context, Objective, each_member, elbo, kl_warmup
from probjax.training._resuming.preemption import Preempted
from probjax.training._runner import NonFiniteLossError
from probjax.training._step import TrainState, train_step

__all__ = [
    "Context",
    "FitResult",
    "LogPosterior",
    "NonFiniteLossError",
    "Objective",
    "Prediction",
    "Preempted",
    "TrainState",
    "clip_each_member",
    "each_member",
    "elbo",
    "export_predictor",
    "fit",
    "fit_temperature",
    "importance_weighted",
    "kl_warmup",
    "laplace_posterior",
    "load",
    "log_likelihood",
    "log_posterior",
    "maximum_likelihood",
    "predict",
    "save",
    "train_step",
    "vae_elbo",
    "variational",
]

# These are defined in other parts, which load on first use. The last three come after this one.
if TYPE_CHECKING:
    from probjax._storage import load, save

    LogPosterior: TypeAlias = Any
    laplace_posterior: Callable[..., Any]
    log_posterior: Callable[..., Any]
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'probjax.training' has no attribute {name!r}")
        home = "_storage" if name in ("load", "save") else "inference"
        return getattr(importlib.import_module(f"probjax.{home}"), name)

    def __dir__() -> list[str]:
        return list(__all__)
