"""The posterior predictive distribution, temperature scaling and export."""

from probjax.prediction._export import export_predictor
from probjax.prediction._forward import (
    Likelihood,
    apply_likelihood,
    check_likelihood,
    run_model,
)
from probjax.prediction._padding import padded_size, take_rows
from probjax.prediction._pooling import Prediction
from probjax.prediction._predict import predict
from probjax.prediction._progress import SECONDS_PER_LINE, is_watched, row_progress
from probjax.prediction._sample_outputs import sample_outputs
from probjax.prediction._temperature import fit_temperature

__all__ = ["Prediction", "export_predictor", "fit_temperature", "predict", "sample_outputs"]
