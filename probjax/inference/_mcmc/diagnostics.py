"""Convergence diagnostics of the predictions.

Those of the weights say little: chains that compute one function may order their units differently.
"""

import jax
import jax.numpy as jnp
import numpy as np
from blackjax import diagnostics
from jax import Array

from probjax._jaxpr import Traced, cached_jit
from probjax.distributions import Categorical
from probjax.inference._mcmc.target import Target

_MAX_ROWS, _PREDICTIONS = 64, 256


def convergence(target: Target, draws: np.ndarray) -> dict[str, float]:
    """The worst and the median split R-hat and effective sample size, on some training rows."""
    chains, count, size = draws.shape
    values = cached_jit(lambda draws: _predictions(target, draws))(draws.reshape(-1, size))
    values = np.asarray(values, float).reshape(chains, count, -1)
    with np.errstate(invalid="ignore"):
        varies = np.ptp(values, (0, 1)) > 0
        values = (values - values.mean((0, 1))) / values.std((0, 1))
    if count < 4 or not varies.any():
        return dict.fromkeys(("r_hat", "median_r_hat", "ess", "median_ess"), np.nan)
    r_hat, ess = (np.asarray(x)[varies] for x in _statistics(values))
    return {
        "r_hat": r_hat.max(),
        "median_r_hat": np.median(r_hat),
        "ess": ess.min(),
        "median_ess": np.median(ess),
    }


def _predictions(target: Target, draws: Array) -> Array:
    """For each draw, a fixed number of the outputs, from all over the rows."""
    count = target.posterior._num_rows
    part = target.posterior._on_rows(_spread(count, min(count, _MAX_ROWS)))

    def predict(position: Array) -> Array:
        output, distribution, _ = part._forward(target.weights(position))
        if isinstance(distribution, Categorical):  # Logits have an offset, which predicts nothing.
            output = distribution.probs
        flat = jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(output)])
        return flat[_spread(flat.size, _PREDICTIONS)]

    return jax.lax.map(Traced.of(predict, draws[0]).hoisted(), draws)


def _spread(size: int, count: int) -> np.ndarray:
    return np.linspace(0, size - 1, count).round().astype(int)


@jax.jit
def _statistics(values: Array) -> tuple[Array, Array]:
    """With each chain split in two, so that one that still drifts disagrees with itself."""
    chains, count, size = values.shape
    halves = values[:, count % 2 :].reshape(2 * chains, count // 2, size)
    return diagnostics.potential_scale_reduction(halves), diagnostics.effective_sample_size(halves)
