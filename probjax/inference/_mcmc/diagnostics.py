"""Convergence diagnostics of the predictions.

Those of the weights say little: chains that compute one function may order their units differently.
"""

from typing import Any

import jax
import numpy as np
from blackjax import diagnostics
from jax import Array

from probjax._jaxpr import cached_jit
from probjax.distributions import Categorical
from probjax.inference._mcmc.target import Target

_MAX_ROWS, _MAX_PREDICTIONS = 64, 256


def convergence(target: Target, draws: np.ndarray) -> dict[str, float]:
    """The worst and the median split R-hat and effective sample size, on some training rows."""
    chains, count, _ = draws.shape
    posterior = target.posterior
    rows = np.linspace(0, posterior._num_rows - 1, min(posterior._num_rows, _MAX_ROWS)).astype(int)

    def predictions(position: Array) -> Any:
        output, distribution, _ = posterior._on_rows(rows)._forward(target.weights(position))
        # Logits have a common offset, which predicts nothing.
        return distribution.probs if isinstance(distribution, Categorical) else output

    found = cached_jit(lambda draws: jax.lax.map(predictions, draws))(
        draws.reshape(chains * count, -1)
    )
    leaves = [np.asarray(x, float).reshape(chains, count, -1) for x in jax.tree.leaves(found)]
    values = np.concatenate(leaves, -1)
    values = values[..., np.isfinite(values).all((0, 1)) & (np.ptp(values, (0, 1)) > 0)]
    if not values.size or count < 4:
        return dict.fromkeys(("r_hat", "median_r_hat", "ess", "median_ess"), np.nan)
    # Always as many, so that one program serves.
    chosen = np.linspace(0, values.shape[-1] - 1, _MAX_PREDICTIONS).astype(int)
    r_hat, ess = map(np.asarray, _statistics(_standardized(values[..., chosen])))
    return {
        "r_hat": np.nanmax(r_hat),
        "median_r_hat": np.nanmedian(r_hat),
        "ess": np.nanmin(ess),
        "median_ess": np.nanmedian(ess),
    }


def _standardized(values: np.ndarray) -> np.ndarray:
    return (values - values.mean((0, 1))) / values.std((0, 1))


@jax.jit
def _statistics(values: Array) -> tuple[Array, Array]:
    """With each chain split in two, so that one that still drifts disagrees with itself."""
    chains, count, size = values.shape
    halves = values[:, count % 2 :].reshape(2 * chains, count // 2, size)
    return diagnostics.potential_scale_reduction(halves), diagnostics.effective_sample_size(halves)
