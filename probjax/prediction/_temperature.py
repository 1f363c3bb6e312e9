import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import check_count
from probjax._jaxpr import cached_jit
from probjax._promotion import standard_promotion
from probjax._targets import match_targets
from probjax._weighting import each_weight, fill_ignored_rows, weighted_mean
from probjax.data import count_rows, pairs
from probjax.likelihoods import tempered
from probjax.nn import adapt
from probjax.prediction._forward import Likelihood, apply_likelihood, check_likelihood
from probjax.prediction._outputs import Method, OutputSampler
from probjax.prediction._padding import join_rows

_NAME = "fit_temperature"
_LOG_GRID = np.linspace(-14, 14, 57, dtype=np.float32)
_HALVINGS = 20


@standard_promotion
def fit_temperature(
    model: Any,
    data: Any,
    likelihood: Likelihood,
    *,
    key: Array | None = None,
    method: Method = "auto",
    num_samples: int | None = None,
    correlated: bool = True,
    batch_size: int = 1024,
    params: Any = None,
) -> float:
    """Calibrates a model by temperature scaling (Guo, Pleiss, Sun and Weinberger 2017).

    Each draw is tempered before they are pooled, as in ``predict``. The model runs once.

    Args:
        model: A trained module, or an ``Ensemble``. It is left unchanged.
        data: Rows that it was not trained on: ``(x, y)`` or ``(x, y, weights)``, or an iterable of
            such batches.
        likelihood: Must return a ``Categorical``, a ``Bernoulli`` or a ``Normal``.
        key: Decides the draws, of a model that draws anything.
        method, num_samples, correlated, batch_size: As for ``predict``. Use the method that you
            will predict with.
        params: As for ``bayesianize``, with a Linen module or a function.

    Returns:
        The temperature with which ``likelihoods.tempered`` has the lowest NLL on ``data``.

    Raises:
        ValueError: If no temperature is best, as when every label is predicted correctly.
    """
    model = adapt(model, params, _NAME)
    check_count(batch_size, "batch_size", _NAME)
    check_likelihood(likelihood, _NAME)
    sampler = OutputSampler(model, key, method, num_samples, correlated, _NAME)
    sampler.spread_over(None)
    parts: list[Any] = []
    targets: list[Any] = []
    all_weights: list[np.ndarray] = []
    for x, y, weights in pairs(data, "data", _NAME):
        batches = sampler.by_batch(x, batch_size, sum(map(len, targets)))
        parts.append(join_rows(list(batches), count_rows(x), 1))
        targets.append(y)
        all_weights.append(each_weight(weights, y.shape, _NAME))
    y, weights = np.concatenate(targets), np.concatenate(all_weights)
    if not weights.any():
        raise ValueError(f"{_NAME}: some target of data must have a weight above 0, got none")
    outputs = join_rows(parts, len(y), 1)
    outputs = jax.vmap(lambda output: fill_ignored_rows(output, weights))(outputs)
    first = apply_likelihood(likelihood, jax.tree.map(lambda a: a[0], outputs))
    y = match_targets(first, y, _NAME, weights=weights)
    data = outputs, y, jnp.asarray(weights.reshape(y.shape))

    @cached_jit
    @jax.value_and_grad
    def nll(log_temperature: Array, outputs: Any, y: Array, weights: Array) -> Array:
        softened = tempered(likelihood, jnp.exp(log_temperature))
        log_probs = jax.vmap(lambda output: softened(output).log_prob(y))(outputs)
        return math.log(len(log_probs)) - weighted_mean(jax.nn.logsumexp(log_probs, 0), weights)

    # The NLL of a mixture may have several minima, so a grid finds the lowest first.
    losses = np.array([nll(point, *data)[0] for point in _LOG_GRID])
    if np.isnan(losses).any() or np.isinf(losses).all():
        raise ValueError(
            f"{_NAME}: the NLL of data must be finite, got {losses[len(losses) // 2]}. Look for "
            "NaN in the inputs and the model, and for targets that it rules out"
        )
    best = int(losses.argmin())
    if min(losses[0], losses[-1]) <= losses[best] + 1e-6:
        cause = "all right" if losses[0] < losses[-1] else "no better than guesses"
        raise ValueError(
            f"{_NAME}: no temperature between 1e-6 and 1e6 is best, as when the predictions of "
            f"these {len(y)} rows are {cause}. Use more rows, which the model was not trained on"
        )
    low, high = _LOG_GRID[best - 1], _LOG_GRID[best + 1]
    for _ in range(_HALVINGS):  # By the slope: the NLL itself is flat to rounding by now.
        middle = (low + high) / 2
        low, high = (low, middle) if nll(middle, *data)[1] > 0 else (middle, high)
    return math.exp((low + high) / 2)
