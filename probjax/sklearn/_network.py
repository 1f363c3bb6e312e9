"""The estimators' network, whose hierarchical prior finds how much each input and layer matters.

Every parameter is standard normal a priori, and the weights are products of those with learned
scales (Neal 1996). In this non-centered form a chain can shrink a whole layer in a few steps.
"""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Parameters: TypeAlias = dict[str, Array]

_LEAST_NOISE = 1e-3  # In standard deviations of the target.


def initial_parameters(
    inputs: int, width: int, outputs: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Near the constant function. The last column of each layer is its bias."""
    parameters = {
        "first": rng.normal(size=(width, inputs + 1)),
        "second": rng.normal(size=(width, width + 1)),
        "last": rng.normal(size=(outputs, width + 1)) / 10,
        "log_relevance": np.zeros(inputs),
        "log_scales": np.zeros(4),  # Of the three layers, and a regressor's degrees of freedom.
    }
    return {name: array.astype(np.float32) for name, array in parameters.items()}


def regression(w: Parameters, x: Array, gain: Array) -> tuple[Array, Array, Array]:
    """The degrees of freedom, the location and the scale of a Student's t for each row."""
    # The noise's weights have no scale to learn, or they would grow to fit single rows.
    scale = jnp.stack([jnp.exp(w["log_scales"][2:3]), gain])
    loc, raw_scale = _outputs(w, x, gain, scale)
    df = jnp.broadcast_to(3 + jnp.exp(1.5 + w["log_scales"][3]), loc.shape)
    return df, loc, jax.nn.softplus(raw_scale - 1) + _LEAST_NOISE


def classification(w: Parameters, x: Array, gain: Array) -> Array:
    """The logits for each row."""
    return _outputs(w, x, gain, 2 * gain * jnp.exp(w["log_scales"][2])).T


def _outputs(w: Parameters, x: Array, gain: Array, last_scale: Array) -> Array:
    """With the rows on the last axis, where a CPU works faster.

    Args:
        x: Rows whose total variance is about 1.
        gain: The prior's median for the scales of the hidden layers.
    """
    scales, root_width = gain * jnp.exp(w["log_scales"]), len(w["second"]) ** 0.5
    units = _squareplus(_affine(w["first"], scales[0] * jnp.exp(w["log_relevance"]), x.T))
    units = _squareplus(_affine(w["second"], scales[1] / root_width, units))
    return _affine(w["last"], last_scale / root_width, units)


def _affine(layer: Array, scale: Array, x: Array) -> Array:
    return (layer[:, :-1] * scale) @ x + layer[:, -1:]


def _squareplus(x: Array) -> Array:
    """A smooth ReLU (Barron 2021). The sampler's steps would have to be shorter at a kink."""
    return (x + jnp.sqrt(x * x + 0.25)) / 2
