"""What the regressor and the classifier share: checking a table, sampling, and predicting."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
import pandas as pd
from sklearn import config_context
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from probjax._checks import check_count
from probjax._weighting import as_weights
from probjax.inference import mcmc_posterior
from probjax.posteriors import SampleSet
from probjax.prediction import Likelihood, padded_size
from probjax.sklearn._budget import gain_for, sampler_options, width_for
from probjax.sklearn._columns import Columns
from probjax.sklearn._features import feature_transformer
from probjax.sklearn._network import initial_parameters

_BLOCK = 64  # Rows are predicted in blocks of one size, so no row's result depends on the others.
_COLUMN_STEP = 4


class TabularEstimator(BaseEstimator):
    """A subclass checks its targets, chooses a network and a likelihood, and sums up the draws."""

    def __init__(
        self, *, random_state: Any = None, num_steps: int | None = None, verbose: bool = False
    ) -> None:
        self.random_state = random_state
        self.num_steps = num_steps
        self.verbose = verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "draws_")

    def _training_rows(
        self, X: Any, y: Any, sample_weight: Any
    ) -> tuple[pd.DataFrame, pd.Series, np.ndarray]:
        """The table, the targets and the weights of the rows that have any weight."""
        name = type(self).__name__
        self.__dict__.pop("draws_", None)  # They would not suit the new columns, if this fit fails.
        if self.num_steps is not None:
            check_count(self.num_steps, "num_steps", name, minimum=30)
        table, targets = self._table(X, reset=True), _as_series(y, name)
        weights = np.ones(len(table)) if sample_weight is None else np.asarray(sample_weight)
        as_weights(weights, f"{name}: sample_weight")
        for argument, values in ("y", targets), ("sample_weight", weights):
            if values.shape != (len(table),):
                raise ValueError(
                    f"{name}: {argument} must have one value for each of the {len(table)} rows of "
                    f"X, got shape {values.shape}"
                )
        if not (counts := weights > 0).any():
            raise ValueError(f"{name}: sample_weight must have a weight above zero, got only zeros")
        table, targets = table[counts], targets[counts]
        if (is_missing := targets.isna()).any():
            raise ValueError(
                f"{self._subject(targets)} must have no missing value (NaN), got "
                f"{is_missing.sum()}, the first in row {targets.index[is_missing].tolist()[0]!r}"
            )
        return table, targets, weights[counts].astype(float)

    def _subject(self, targets: pd.Series) -> str:
        named = "" if targets.name is None else f" (column {targets.name!r})"
        return f"{type(self).__name__}: the target y{named}"

    def _table(self, X: Any, reset: bool) -> pd.DataFrame:
        if isinstance(X, pd.DataFrame) and X.size:
            validate_data(self, X, reset=reset, skip_check_array=True)
            self._check_labels(X.columns, reset)
            return X
        dtype = object if isinstance(X, list | tuple) else None  # Or numbers would become text.
        cells = check_array(_unmasked(X), dtype=dtype, ensure_all_finite=False, estimator=self)
        validate_data(self, X, reset=reset, skip_check_array=True)
        self._check_labels(None, reset)
        return pd.DataFrame(cells, columns=getattr(self, "feature_names_in_", None))

    def _check_labels(self, labels: pd.Index | None, reset: bool) -> None:
        """Those of the columns, which scikit-learn checks only if they are strings."""
        if reset:
            self._labels = None if hasattr(self, "feature_names_in_") else labels
        elif not (labels is None or self._labels is None or labels.equals(self._labels)):
            raise ValueError(
                f"{type(self).__name__}: X must have the columns of fit in the same order, "
                f"{self._labels.tolist()}, got {labels.tolist()}"
            )

    def _learn_features(
        self, table: pd.DataFrame, y: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The inputs, the targets and the weights of the distinct rows, sorted.

        So the fit is the same for rows in any order, and for a weight of 2 as for two copies.
        """
        self._columns = Columns(table, type(self).__name__)
        rows = np.column_stack([self._columns(table), y])
        rows, index = np.unique(np.where(np.isnan(rows), np.inf, rows), axis=0, return_inverse=True)
        values, weights = (
            np.where(np.isinf(rows), np.nan, rows)[:, :-1],
            np.bincount(index, weights),
        )
        with config_context(transform_output="default"):
            self._features = feature_transformer(values, self._columns.encoders)
            x = self._features.fit_transform(values)
        self._deciles = np.quantile(values, [0.1, 0.9], axis=0)  # NaN where any was missing.
        self._spread = np.sqrt(max(x.var(0).sum(), 1))
        # Weights that sum to 1 would otherwise stand for a single row.
        return self._inputs(x), rows[:, -1], weights / min(weights.mean(), 1)

    def _inputs(self, features: np.ndarray) -> np.ndarray:
        """Padded with zeros, so that tables of like widths share their compiled programs."""
        padding = -features.shape[1] % _COLUMN_STEP
        return np.pad(features / self._spread, ((0, 0), (0, padding))).astype(np.float32)

    def _sample(
        self,
        x: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        network: Callable[..., Any],
        outputs: int,
        likelihood: Likelihood,
    ) -> None:
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        rows, width = max(padded_size(len(x)), _BLOCK), width_for(len(x))
        self._gain = gain_for(weights.sum())
        start = initial_parameters(x.shape[1], width, outputs, np.random.default_rng(seed))
        size = sum(array.size for array in start.values())
        padded = np.arange(rows) % len(x)
        posterior = mcmc_posterior(
            functools.partial(network, gain=self._gain),
            (x[padded], y[padded], np.pad(weights, (0, rows - len(x)))),
            likelihood,
            params=start,
            key=jax.random.key(seed),
            progress=bool(self.verbose),
            **sampler_options(rows, width, size, self.num_steps),
        )
        self.diagnostics_ = {name: float(value) for name, value in posterior.diagnostics.items()}
        draws = cast(SampleSet, posterior.weight_posterior).draws
        self.draws_ = {name: np.array(draws[f"params/{name}"]) for name in start}

    def _new_values(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._columns(self._table(X, reset=False))

    def _new_inputs(self, values: np.ndarray) -> np.ndarray:
        with config_context(transform_output="default"):
            return self._inputs(self._features.transform(values))

    def _by_block(self, f: Callable[..., Any], *arrays: np.ndarray) -> Any:
        """``f(draws, gain, *rows of arrays)`` for all the rows, a block at a time."""
        count, draws = len(arrays[0]), jax.device_put(self.draws_)
        blocks = [np.resize(a, (-(-count // _BLOCK), _BLOCK, *a.shape[1:])) for a in arrays]
        parts = [f(draws, self._gain, *rows) for rows in zip(*blocks, strict=True)]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *parts)


def _unmasked(array: Any) -> Any:
    """With NaN for a masked value. NumPy's conversions would uncover it."""
    return np.ma.filled(array.astype(object), np.nan) if np.ma.isMaskedArray(array) else array


def _as_series(y: Any, caller: str) -> pd.Series:
    if y is None:
        raise ValueError(f"{caller} requires y to be passed, but the target y is None")
    if isinstance(y, pd.Series):
        return y
    if isinstance(y, pd.DataFrame):
        column_or_1d(np.empty(y.shape), warn=True)
        return y.iloc[:, 0]
    values = np.asarray(_unmasked(y))
    if isinstance(y, list | tuple) and values.dtype.kind == "U":
        values = np.asarray(y, object)  # Or a missing label would become the text "nan".
    return pd.Series(column_or_1d(values, warn=True))
