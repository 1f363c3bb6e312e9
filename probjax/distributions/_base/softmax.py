"""Log-probabilities of classes from logits or from weights, along the last axis.

A dominant class's log-probability and its gradient come from the mass of the others, which a sum
with 1 would swallow. Logits or weights that cannot be normalised give NaN, in gradients too, with
no pass to check them.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probjax._promotion import standard_promotion
from probjax.distributions._base.arithmetic import divide
from probjax.distributions._base.labels import is_label, pick
from probjax.distributions._base.validation import nan_unless_valid
from probjax.special import has_short_rows, row_max, row_sum, with_partials

_Pair = tuple[Array, Array]

DOMINANT = 0.75  # Any bound will do that two probabilities cannot both round past.


def probs_and_logs(logits: Array) -> _Pair:
    """The probabilities of all classes and their logs, for where no derivative is taken."""
    shifted = logits - row_max(logits)[..., None]
    terms = jnp.exp(shifted)
    total = row_sum(terms)[..., None]
    others = row_sum(terms - jnp.round(terms))[..., None]  # If they add up to less than a half.
    return terms / total, shifted - jnp.log1p(jnp.where(total < 1 / DOMINANT, others, total - 1))


@jax.custom_jvp
def log_softmax(logits: Array) -> Array:
    """The log-probabilities of all classes."""
    return probs_and_logs(logits)[1]


@log_softmax.defjvp
@standard_promotion
def _log_softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> _Pair:
    log_probs = log_softmax(*primals)
    return log_probs, _change_of_logs(jnp.exp(log_probs), *tangents)


@jax.custom_jvp
def softmax(logits: Array) -> Array:
    """The probabilities of all classes."""
    return probs_and_logs(logits)[0]


@softmax.defjvp
@standard_promotion
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> _Pair:
    probs = softmax(*primals)
    return probs, probs * _change_of_logs(probs, *tangents)


def _change_of_logs(probs: Array, change: Array) -> Array:
    # A common change does nothing. With that of a dominant class taken out, no sum cancels.
    dominant = probs > DOMINANT
    common = jnp.where(dominant, change, 0).sum(-1, keepdims=True)
    change = jnp.where(dominant, 0, change - common)
    return change - (probs * change).sum(-1, keepdims=True)


def log_softmax_at(logits: Array, label: Array) -> Array:
    """The log-probability of one class in each row: minus the softmax cross-entropy."""
    top = row_max(logits)
    others = row_sum(_exp_of_others(logits - top[..., None], label))
    return _log_share(pick(logits, label) - top, others)


@with_partials(
    lambda _, logit, others: others / (jnp.exp(logit) + others),
    lambda _, logit, others: -1 / (jnp.exp(logit) + others),
)
def _log_share(logit: Array, others: Array) -> Array:
    """``log(exp(logit) / (exp(logit) + others))``, where that sum is at least 1."""
    return logit - jnp.log1p(jnp.expm1(logit) + others)


@jax.custom_jvp
def _exp_of_others(x: Array, label: Array) -> Array:
    """``exp(x)`` for ``x <= 0``, and 0 at the label."""

    def masked(x: Array) -> Array:
        return jnp.where(is_label(label, x), 0, jnp.exp(x))

    def overwritten(x: Array) -> Array:
        terms = _exp_of_nonpositive(x) if x.dtype == np.float32 else jnp.exp(x)
        rows = tuple(range(label.ndim))
        axes = lax.ScatterDimensionNumbers((), (label.ndim,), (label.ndim,), rows, rows)
        zeros = jnp.zeros_like(label, x.dtype)
        return lax.scatter(terms, label[..., None], zeros, axes, unique_indices=True, mode="clip")

    if has_short_rows(x):
        return masked(x)
    # On CPU the terms are written to memory anyway, and a mask would take a quarter longer.
    return lax.platform_dependent(x, cpu=overwritten, default=masked)


_exp_of_others.defjvps(lambda change, terms, *_: terms * change, None)


def _exp_of_nonpositive(x: Array) -> Array:
    """``2^n exp(x - n log 2)`` in float32. With no overflow to allow for, it beats XLA's on CPU."""
    c, i = np.float32, np.int32  # Plain `lax` is traced several times as fast as `jnp`.
    x = jnp.where(x < -88, c(-88), x)  # There `2^n` has the bits of 0.
    rounder = c(1.5 * 2**23)  # A sum with it holds the nearest integer in its low bits.
    bits = lax.bitcast_convert_type(lax.add(lax.mul(x, c(1 / math.log(2))), rounder), i)
    n = lax.sub(bits, rounder.view(i))
    head = 355 / 512  # Of log 2. Its multiples are exact (Cody and Waite 1980).
    for part in (head, math.log(2) - head):
        x = lax.sub(x, lax.mul(lax.convert_element_type(n, c), c(part)))
    series: Any = c(1 / math.factorial(7))
    for k in reversed(range(7)):
        series = lax.add(lax.mul(series, x), c(1 / math.factorial(k)))
    return lax.mul(series, lax.bitcast_convert_type(lax.shift_left(lax.add(n, i(127)), i(23)), c))


def total_weight(weights: Array) -> Array:
    total = row_sum(_nan_unless_weight(weights))
    return nan_unless_valid(total, total > 0)


def normalize(weights: Array) -> Array:
    """The probabilities of all classes."""
    return divide(weights, total_weight(weights)[..., None])


def log_normalize(weights: Array) -> Array:
    """The log-probabilities of all classes."""
    probs = normalize(weights)
    dominant = probs > DOMINANT
    rest = row_sum(jnp.where(dominant, 0, probs))[..., None]
    return _log_fraction(probs, jnp.where(dominant, rest, 1 - probs))


def log_normalize_at(weights: Array, label: Array) -> Array:
    """The log-probability of one class in each row."""
    others = row_sum(jnp.where(is_label(label, weights), 0, _nan_unless_weight(weights)))
    return _log_fraction(_nan_unless_weight(pick(weights, label)), others)


def _slope_in_others(result: Array, weight: Array, others: Array) -> Array:
    slope = jnp.where(result == -jnp.inf, 0, -1 / (weight + others))
    return nan_unless_valid(slope, ~jnp.isnan(result))


def _slope_in_weight(result: Array, weight: Array, others: Array) -> Array:
    slope = -divide(_slope_in_others(result, weight, others) * others, weight)
    return jnp.where(result == -jnp.inf, 0, slope)


@with_partials(_slope_in_weight, _slope_in_others)
def _log_fraction(weight: Array, others: Array) -> Array:
    """``log(weight / (weight + others))``, with no slopes where it is ``-inf``."""
    return -jnp.log1p(others / jnp.abs(weight))  # A weight may be -0.


@jax.custom_jvp
def _nan_unless_weight(weights: Array) -> Array:
    return jnp.where((weights >= 0) & (weights < jnp.inf), weights, jnp.nan)


_nan_unless_weight.defjvps(lambda change, *_: change)
