"""Objectives, the training step, and the training loop with its checkpoints."""

import importlib
from typing import Any

from probjax.training._autoencoding import importance_weighted, log_likelihood, vae_elbo
from probjax.training._clip import clip_each_member
from probjax.training._density import maximum_likelihood, variational
from probjax.training._fit import FitResult, fit
from probjax.training._objectives import Context, Objective, each_member, elbo, kl_warmup
from probjax.training._preemption import Preempted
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


def __getattr__(name: str) -> Any:
    """The names above that other parts define. Those load on first use."""
    if name not in __all__:
        raise AttributeError(f"module 'probjax.training' has no attribute {name!r}")
    home = "probjax.inference" if name == "LogPosterior" else "probjax"
    return getattr(importlib.import_module(home), name)
