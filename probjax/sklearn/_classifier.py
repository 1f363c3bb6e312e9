"""Classification on a table, with class probabilities that average over the posterior."""

from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from jax import Array
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from probjax._promotion import standard_promotion
from probjax._targets import as_prediction
from probjax.distributions import Categorical
from probjax.likelihoods import categorical
from probjax.sklearn._estimator import TabularEstimator
from probjax.sklearn._network import Parameters, classification


class BayesianClassifier(ClassifierMixin, TabularEstimator):
    """Bayesian neural network classification for tabular data, as a scikit-learn estimator.

    It samples a small network with ``mcmc_posterior``. The table may hold numbers of any scale,
    categories, strings, booleans and missing values.

    Args:
        random_state: An integer makes the fit repeatable, as in scikit-learn.
        num_steps: The steps of each Markov chain. By default the table's size decides.
        verbose: Whether to show the progress of ``fit``.

    Attributes:
        classes_: The labels, sorted, in the order of the columns of ``predict_proba``.
        diagnostics_: R-hat and the effective sample size, as ``mcmc_posterior`` gives them.
        draws_: The network's parameters by name, with a row for each draw from the posterior.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Samples the posterior.

        Args:
            X: A DataFrame or an array, with a row for each example.
            y: A label for each row: strings, integers or booleans.
            sample_weight: How many copies of each row to count.

        Returns:
            This estimator.
        """
        table, targets, weights = self._training_rows(X, y, sample_weight)
        labels = np.asarray(targets.astype(object).infer_objects())
        if len({type(label) for label in labels.tolist()}) > 1:
            examples = list({type(label): label for label in labels}.values())
            raise TypeError(
                f"{self._subject(targets)} must hold labels of one type, got {examples}"
            )
        try:
            check_classification_targets(labels)
        except ValueError as error:
            raise ValueError(
                f"{self._subject(targets)} must hold strings, whole numbers or booleans, got "
                f"{pd.unique(labels)[:3].tolist()}. For classes, pass y.astype(str). {error}"
            ) from None
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(
                f"{self._subject(targets)} must have at least 2 classes, "
                f"got one class: {self.classes_.tolist()[0]!r}"
            )
        x, codes, weights = self._learn_features(table, codes, weights)
        self._sample(
            x, codes.astype(np.int32), weights, classification, len(self.classes_), categorical
        )
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class.

        Args:
            X: With the columns that ``fit`` saw.

        Returns:
            One of ``classes_`` for each row.
        """
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The posterior predictive probability of each class.

        Args:
            X: With the columns that ``fit`` saw.

        Returns:
            An array shaped ``(rows, classes)``.
        """
        probs = self._by_block(_mean_probs, self._new_inputs(self._new_values(X))).astype(float)
        return probs / probs.sum(1, keepdims=True)

    def predict_distribution(self, X: Any) -> Categorical:
        """The posterior predictive distribution, for ``pj.metrics`` and ``pj.conformal``.

        Args:
            X: With the columns that ``fit`` saw.

        Returns:
            For each row, a distribution over the positions in ``classes_``.
        """
        return as_prediction(Categorical(probs=self.predict_proba(X)))


@jax.jit
@standard_promotion
def _mean_probs(draws: Parameters, gain: Array, x: Array) -> Array:
    return jax.vmap(lambda w: jax.nn.softmax(classification(w, x, gain)))(draws).mean(0)
