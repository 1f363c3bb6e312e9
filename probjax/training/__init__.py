"""Objectives, the training step and loop, and prediction."""

from probjax.training._fit import FitResult, fit
from probjax.training._objectives import Context, Objective, elbo
from probjax.training._predict import Prediction, predict
from probjax.training._runner import NonFiniteLossError
from probjax.training._step import TrainState, train_step

__all__ = [
    "Context",
    "FitResult",
    "NonFiniteLossError",
    "Objective",
    "Prediction",
    "TrainState",
    "elbo",
    "fit",
    "predict",
    "train_step",
]
