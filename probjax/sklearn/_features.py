"""Turns numbers of any scale and category codes into the standardized inputs of a network."""

from collections.abc import Collection
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, QuantileTransformer, StandardScaler

_REACH = 20.0  # Interquartile ranges from the median, past which a value is an outlier.
_QUANTILES = 32
_MAX_CATEGORIES = 128  # In a column. The rarest of any more count as one.


def feature_transformer(values: np.ndarray, categorical: Collection[int]) -> ColumnTransformer:
    """The transformer for these training rows, not yet fitted.

    A missing number becomes its column's mean, and gets an indicator. Each column is given as
    its quantiles too, which spread out the crowded values that a smooth network would blur.
    """
    imputer = SimpleImputer(add_indicator=True, keep_empty_features=True)
    numbers = make_pipeline(OutlierSquasher(), imputer, StandardScaler())
    ranks = make_pipeline(OutlierSquasher(), Quantiles(), SimpleImputer(), StandardScaler())
    categories = OneHotEncoder(
        sparse_output=False, handle_unknown="infrequent_if_exist", max_categories=_MAX_CATEGORIES
    )
    numeric = [i for i in range(values.shape[1]) if i not in categorical]
    graded = [i for i in numeric if pd.Series(values[:, i]).nunique() > 2]
    return ColumnTransformer(
        [
            ("numbers", numbers, numeric),
            ("ranks", ranks, graded),
            ("categories", categories, list(categorical)),
        ]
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


class Quantiles(TransformerMixin, BaseEstimator):
    """The empirical CDF, which goes on past each end with the slope of its outer quarter.

    Were it flat there, an evenly spread column would part from its quantiles only in new rows.
    """

    def fit(self, X: np.ndarray, y: Any = None) -> Self:
        self.cdf_ = QuantileTransformer(n_quantiles=min(len(X), _QUANTILES), subsample=None).fit(X)
        self.least_, low, high, self.most_ = np.nanquantile(X, [0, 0.25, 0.75, 1], axis=0)
        quarters = np.stack([low - self.least_, self.most_ - high])
        self.slopes_ = 1 / np.maximum(4 * quarters, self.most_ - self.least_)
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        beyond = X - np.clip(X, self.least_, self.most_)
        return self.cdf_.transform(X) + beyond * np.where(beyond < 0, *self.slopes_)


def robust_scale(values: np.ndarray) -> tuple[float, float]:
    """The median and the interquartile range, or the whole range if that is 0.

    The range of a constant is infinite here, since nothing can be learned about it.
    """
    if not values.size:
        return 0.0, np.inf
    least, low, median, high, most = np.quantile(values, [0, 0.25, 0.5, 0.75, 1])
    return median, (high - low) or (most - least) or np.inf
