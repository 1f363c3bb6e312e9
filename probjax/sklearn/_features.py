"""Turns numbers of any scale and category codes into the standardized inputs of a network."""

from collections.abc import Collection
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

_REACH = 20.0  # Interquartile ranges from the median, past which a value is an outlier.
_MAX_CATEGORIES = 128  # In a column. The rarest of any more count as one.


def feature_transformer(num_columns: int, categorical: Collection[int]) -> ColumnTransformer:
    """A missing number becomes its column's mean, and gets an indicator."""
    imputer = SimpleImputer(strategy="mean", add_indicator=True, keep_empty_features=True)
    numbers = make_pipeline(OutlierSquasher(), imputer, StandardScaler())
    categories = OneHotEncoder(
        sparse_output=False, handle_unknown="infrequent_if_exist", max_categories=_MAX_CATEGORIES
    )
    others = [i for i in range(num_columns) if i not in categorical]
    return ColumnTransformer(
        [("numbers", numbers, others), ("categories", categories, list(categorical))]
    )


class OutlierSquasher(TransformerMixin, BaseEstimator):
    """Robust scaling that goes on logarithmically far from the median.

    Or one wild value would set its column's scale, and leave the others all but equal.
    """

    def fit(self, X: np.ndarray, y: Any = None) -> Self:
        self.center_, self.unit_ = np.transpose([robust_scale(c[~np.isnan(c)]) for c in X.T])
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            z = np.clip((X - self.center_) / self.unit_, -1e300, 1e300)
        near = np.clip(z, -_REACH, _REACH)
        return near + np.arcsinh(z - near)


def robust_scale(values: np.ndarray) -> tuple[float, float]:
    """The median and the interquartile range, or the whole range if that is 0.

    The range of a constant is infinite here, since nothing can be learned about it.
    """
    if not values.size:
        return 0.0, np.inf
    least, low, median, high, most = np.quantile(values, [0, 0.25, 0.5, 0.75, 1])
    return median, (high - low) or (most - least) or np.inf
