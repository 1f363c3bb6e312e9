"""Regression on a table, with a predictive distribution for each row."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from sklearn.base import RegressorMixin

from probjax._promotion import standard_promotion
from probjax._targets import as_prediction
from probjax.distributions import Categorical, MixtureSameFamily, StudentT
from probjax.sklearn._estimator import TabularEstimator
from probjax.sklearn._extrapolation import Extrapolation, mean_slopes, widened
from probjax.sklearn._features import robust_scale
from probjax.sklearn._network import regression

Draws: TypeAlias = tuple[Array, Array, Array]  # Degrees of freedom, locations and scales.

_REACH = 100  # Interquartile ranges from the median, past which a target does not set the scale.


class BayesianRegressor(RegressorMixin, TabularEstimator):
    """Bayesian neural network regression for tabular data, as a scikit-learn estimator.

    It samples a small network with ``mcmc_posterior``. The noise is Student's t, with a scale that
    depends on the inputs. The table may hold numbers of any scale, categories, strings, booleans
    and missing values.

    Args:
        random_state: An integer makes the fit repeatable, as in scikit-learn.
        num_steps: The steps of each Markov chain. By default the table's size decides.
        verbose: Whether to show the progress of ``fit``.

    Attributes:
        diagnostics_: R-hat and the effective sample size, as ``mcmc_posterior`` gives them.
        draws_: The network's parameters by name, with a row for each draw from the posterior.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Samples the posterior.

        Args:
            X: A DataFrame or an array, with a row for each example.
            y: One finite number for each row.
            sample_weight: How many copies of each row to count.

        Returns:
            This estimator.
        """
        table, targets, weights = self._training_rows(X, y, sample_weight)
        x, y, weights = self._learn_features(table, self._as_numbers(targets), weights)
        self._center, self._unit = _center_and_unit(y)
        standard = np.clip((y - self._center) / self._unit, -1e15, 1e15)  # Squares fit in float32.
        self._sample(x, standard, weights, regression, 2, _likelihood)
        self._extrapolation = Extrapolation(x, self._by_block(mean_slopes, x[:: len(x) // 256 + 1]))
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The posterior predictive mean.

        Args:
            X: With the columns that ``fit`` saw.
            return_std: Whether to return the standard deviation too, which includes the noise.

        Returns:
            An array in the target's units, or a pair of them.
        """
        mean, stddev = self._summarize(X, _moments)
        mean = self._center + self._unit * mean
        return (mean, self._unit * stddev) if return_std else mean

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The central prediction interval for a new target.

        Args:
            X: With the columns that ``fit`` saw.
            level: The probability that the interval holds the target.

        Returns:
            The lower and the upper ends, in the target's units.
        """
        if not (isinstance(level, numbers.Real) and 0 < float(level) < 1):
            raise ValueError(f"predict_interval: level must be between 0 and 1, got {level!r}")
        ends = self._summarize(X, functools.partial(_interval, tail=(1 - float(level)) / 2))
        low, high = self._center + self._unit * ends.astype(float).T
        return low, high

    def predict_distribution(self, X: Any) -> MixtureSameFamily:
        """The posterior predictive distribution, for ``pj.metrics`` and ``pj.conformal``.

        Args:
            X: With the columns that ``fit`` saw.

        Returns:
            For each row, a mixture with a Student's t for each draw, in the target's units.
        """
        df, loc, scale = self._summarize(X, lambda draws: draws)
        loc, scale = self._center + self._unit * loc.astype(float), self._unit * scale.astype(float)
        return as_prediction(_mixture(df, loc, scale))

    def _summarize(self, X: Any, summary: Callable[[Draws], Any]) -> Any:
        values = self._new_values(X)
        x = self._new_inputs(values)
        gaps = self._extrapolation.gaps(x) + self._imputation_errors(values)
        return self._by_block(lambda *a: summary(widened(*a)), x, gaps)

    def _imputation_errors(self, values: np.ndarray) -> np.ndarray | float:
        """How far off the inputs may be, where a number is missing that never was in ``fit``."""
        if not (is_guess := np.isnan(values) & ~np.isnan(self._deciles[0])).any():
            return 0.0
        low, high = (self._new_inputs(np.where(is_guess, d, values)) for d in self._deciles)
        return np.abs(high - low) / 4  # For a normal column, about the median error of its mean.

    def _as_numbers(self, targets: pd.Series) -> np.ndarray:
        is_numeric = targets.dtype.kind not in "mMc"
        values = pd.to_numeric(targets, errors="coerce") if is_numeric else np.nan * targets.isna()
        values = values.to_numpy(float, na_value=np.nan)
        if (is_bad := ~np.isfinite(values)).any():
            raise ValueError(
                f"{self._subject(targets)} must hold finite numbers, got "
                f"{targets[is_bad].tolist()[0]!r} in row {targets.index[is_bad].tolist()[0]!r}"
            )
        return values


def _center_and_unit(y: np.ndarray) -> tuple[float, float]:
    """The mean and the standard deviation, of values that are clipped far out."""
    median, spread = robust_scale(y)
    if np.isinf(spread):
        return median, 1e-3 * (abs(median) or 1)
    near = np.clip((y - median) / spread, -_REACH, _REACH)
    return median + spread * near.mean(), spread * near.std()


def _likelihood(output: Draws) -> StudentT:
    df, loc, scale = output
    return StudentT(df[0], loc, scale)  # Its normalizer is then computed once.


def _mixture(df: Any, loc: Any, scale: Any) -> MixtureSameFamily:
    equal = Categorical(logits=np.zeros(loc.shape[-1], np.float32))
    return MixtureSameFamily(equal, StudentT(df, loc, scale))


def _moments(draws: Draws) -> tuple[np.ndarray, np.ndarray]:
    df, loc, scale = (np.asarray(x, float) for x in draws)
    return loc.mean(1), np.sqrt(loc.var(1) + (scale**2 * df / (df - 2)).mean(1))


@jax.jit
@standard_promotion
def _interval(draws: Draws, tail: float) -> Array:
    return _mixture(*draws).icdf(jnp.array([[tail], [1 - tail]])).T
