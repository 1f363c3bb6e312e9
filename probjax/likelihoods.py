"""Functions from a model's output to the distribution of its targets. Any such function will do.

Those here pair targets with rows: shapes ``(B,)`` and ``(B, 1)`` never broadcast to ``(B, B)``.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from probjax._checks import as_array, check_callable
from probjax._targets import as_prediction
from probjax.constraints import positive
from probjax.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    Normal,
    Poisson,
    nan_unless_valid,
    require,
)

__all__ = ["bernoulli", "categorical", "normal", "poisson", "tempered"]


def categorical(output: ArrayLike) -> Categorical:
    """Class labels; the last axis of ``output`` holds the logits.

    >>> categorical(jnp.zeros((8, 10))).batch_shape
    (8,)
    """
    return as_prediction(Categorical(logits=_widen(output)))


def bernoulli(output: ArrayLike) -> Bernoulli:
    """Targets of 0 or 1, one for each logit in ``output``."""
    return as_prediction(Bernoulli(logits=_widen(output)))


def poisson(output: ArrayLike) -> Poisson:
    """Counts, one for each log-rate in ``output``."""
    return as_prediction(Poisson(log_rate=_widen(output)))


def normal(output: ArrayLike) -> Normal:
    """Real targets; the last axis holds the means, then as many raw scales.

    A scale is ``softplus(raw) + 1e-6``. For a model that gives only means, see ``nn.LearnedNoise``.

    >>> normal(jnp.zeros((8, 2))).batch_shape
    (8, 1)
    """
    output = _widen(output)
    if output.ndim == 0 or output.shape[-1] % 2:
        raise ValueError(
            "likelihoods.normal: the last axis of output must have an even size, for the means "
            f"and then the raw scales, got shape {output.shape}"
        )
    loc, raw_scale = jnp.split(output, 2, -1)
    return as_prediction(Normal(loc, jax.nn.softplus(raw_scale) + 1e-6))


def tempered(
    likelihood: Callable[[Any], Distribution], temperature: ArrayLike
) -> Callable[[Any], Distribution]:
    """``likelihood``, with its probabilities raised to ``1 / temperature`` and normalised again.

    That divides the logits of a ``Categorical`` or a ``Bernoulli`` by the temperature, and
    multiplies the variance of a ``Normal`` by it. Above 1, predictions grow less confident.
    ``training.fit_temperature`` chooses it.

    >>> float(tempered(bernoulli, 2.0)(3.0).logits)
    1.5

    Args:
        likelihood: Must return a ``Categorical``, a ``Bernoulli`` or a ``Normal``.
        temperature: One positive number.
    """
    check_callable("tempered: likelihood", likelihood)
    t = as_array(temperature, "tempered: temperature")
    if t.ndim:
        raise ValueError(f"tempered: temperature must be one number, got shape {t.shape}")
    require(positive, t, "tempered: temperature")

    def softened(output: Any) -> Distribution:
        d, by = likelihood(output), nan_unless_valid(_widen(t), t > 0)
        if isinstance(d, Categorical | Bernoulli):
            certain = jnp.isinf(d.logits)  # Would make the temperature's gradient NaN.
            logits = jnp.where(certain, d.logits, jnp.where(certain, 0, d.logits) / by)
            return as_prediction(type(d)(logits=logits))
        if isinstance(d, Normal):
            return as_prediction(Normal(d.loc, d.scale * jnp.sqrt(by)))
        raise TypeError(
            "tempered: likelihood must return a Categorical, a Bernoulli or a Normal, "
            f"got {type(d).__name__}"
        )

    return softened


def _widen(output: ArrayLike) -> Array:
    """A model may compute in bfloat16; a loss should not."""
    output = as_array(output, "likelihoods: output")
    with jax.ensure_compile_time_eval():
        return jnp.asarray(output, jnp.result_type(output, jnp.float32))
