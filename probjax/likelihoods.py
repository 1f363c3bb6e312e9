"""Functions from a model's output to the distribution of its targets. Any such function will do.

Those here pair targets with rows: shapes ``(B,)`` and ``(B, 1)`` never broadcast to ``(B, B)``.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from probjax._targets import paired
from probjax.distributions import Bernoulli, Categorical, Normal, Poisson

__all__ = ["bernoulli", "categorical", "normal", "poisson"]


def categorical(output: ArrayLike) -> Categorical:
    """Class labels; the last axis of ``output`` holds the logits."""
    return paired(Categorical(logits=_widen(output)))


def bernoulli(output: ArrayLike) -> Bernoulli:
    """Targets of 0 or 1, one for each logit in ``output``."""
    return paired(Bernoulli(logits=_widen(output)))


def poisson(output: ArrayLike) -> Poisson:
    """Counts, one for each log-rate in ``output``."""
    return paired(Poisson(jnp.exp(_widen(output))))


def normal(output: ArrayLike) -> Normal:
    """Real targets; the last axis holds the means, then as many raw scales.

    A scale is ``softplus(raw) + 1e-6``.
    """
    output = _widen(output)
    if output.ndim == 0 or output.shape[-1] % 2:
        raise ValueError(
            "likelihoods.normal: the last axis of output must have an even size, for the means "
            f"and then the raw scales, got shape {output.shape}"
        )
    loc, raw_scale = jnp.split(output, 2, -1)
    return paired(Normal(loc, jax.nn.softplus(raw_scale) + 1e-6))


def _widen(output: ArrayLike) -> Array:
    """A model may compute in bfloat16; a loss should not."""
    with jax.ensure_compile_time_eval():
        return jnp.asarray(output, jnp.result_type(output, jnp.float32))
