"""Calibration: reliability diagrams, the ECE, and the coverage of prediction intervals."""

import numbers
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from probjax._checks import check_count, describe, is_traced
from probjax._promotion import standard_promotion
from probjax._targets import as_univariate
from probjax._weighting import match_weights, weighted, weighted_mean
from probjax.distributions import Bernoulli, Categorical, Distribution
from probjax.metrics._scores import is_correct, with_real_targets


class CalibrationCurve(NamedTuple):
    """The points of a reliability diagram, one for each bin. An empty bin has NaN for its means.

    Attributes:
        confidence: The mean probability of the most likely class.
        accuracy: The share of targets that are that class.
        size: The number of predictions, or their total weight.
    """

    confidence: Array
    accuracy: Array
    size: Array


@standard_promotion
def calibration_curve(
    distribution: Categorical | Bernoulli,
    y: ArrayLike,
    *,
    num_bins: int = 15,
    weights: ArrayLike | None = None,
) -> CalibrationCurve:
    """The calibration curve, which a reliability diagram draws: accuracy against confidence.

    Confidence is the probability of the most likely class, for a ``Bernoulli`` too, where
    scikit-learn's curve takes that of class 1.

    Args:
        distribution: The prediction.
        y: The labels.
        num_bins: Of equal width between 0 and 1. Each is closed on the right.
        weights: For each row or each target.

    Returns:
        The mean confidence, the accuracy and the size of each bin, each of shape ``(num_bins,)``.
    """
    return _binned(distribution, y, weights, num_bins, "calibration_curve")


@standard_promotion
def calibration_error(
    distribution: Categorical | Bernoulli,
    y: ArrayLike,
    *,
    num_bins: int = 15,
    weights: ArrayLike | None = None,
) -> Array:
    """The expected calibration error (ECE; Naeini and others 2015, Guo and others 2017).

    >>> round(float(calibration_error(Bernoulli(probs=[0.9, 0.9]), [1, 0])), 4)
    0.4

    Args:
        distribution, y, num_bins, weights: As in ``calibration_curve``.

    Returns:
        The mean gap between confidence and accuracy in ``calibration_curve``, weighted by bin size.
    """
    confidence, accuracy, size = _binned(distribution, y, weights, num_bins, "calibration_error")
    return weighted(jnp.abs(accuracy - confidence), size).sum() / size.sum()


@standard_promotion
def interval_coverage(
    distribution: Distribution,
    y: ArrayLike,
    *,
    level: float = 0.95,
    weights: ArrayLike | None = None,
) -> Array:
    """The prediction interval coverage probability (PICP): the share of targets covered.

    Args:
        distribution: A batch of univariate ones, an ``Independent`` of them, or a mixture of those.
        y: The targets. Each number counts once.
        level: The probability of the central interval, ends included. Between 0 and 1.
        weights: For each row or each target.

    Returns:
        A scalar, near ``level`` for calibrated predictions of real values, and above it for counts.
    """
    d, y, weights = with_real_targets(distribution, y, weights, "interval_coverage")
    low, high = central_interval(d, level, "interval_coverage")
    is_covered = jnp.where(jnp.isnan(low) | jnp.isnan(y), jnp.nan, (low <= y) & (y <= high))
    return weighted_mean(is_covered, weights)


@standard_promotion
def interval_width(
    distribution: Distribution, *, level: float = 0.95, weights: ArrayLike | None = None
) -> Array:
    """The mean prediction interval width (MPIW), a measure of sharpness.

    Args:
        distribution, level, weights: As in ``interval_coverage``.

    Returns:
        A scalar, in the targets' units.
    """
    d = as_univariate(distribution, "interval_width")
    low, high = central_interval(d, level, "interval_width")
    return weighted_mean(high - low, match_weights(weights, d.batch_shape, "interval_width"))


@standard_promotion
def central_interval(d: Distribution, level: float, caller: str) -> tuple[Array, Array]:
    """The quantiles that leave half of ``1 - level`` on each side."""
    is_scalar = isinstance(level, numbers.Real) or getattr(level, "shape", None) == ()
    if not (is_scalar and (is_traced(level) or 0 < level < 1)):
        raise ValueError(
            f"{caller}: level must be one number between 0 and 1, such as 0.95, "
            f"got {describe(level)}"
        )
    tail = (1 - level) / 2
    return d.icdf(tail), d.isf(tail)


def _binned(
    distribution: Distribution, y: ArrayLike, weights: Any, num_bins: int, caller: str
) -> CalibrationCurve:
    check_count(num_bins, "num_bins", caller)
    correct, weights = is_correct(distribution, y, weights, caller)
    d = distribution._prepare()[0]
    confidence = d.prob(d.mode())
    bins = jnp.clip(jnp.ceil(confidence.ravel() * num_bins).astype(int) - 1, 0, num_bins - 1)
    # A scatter would add up one by one, and in float32 drift over a million predictions.
    members = bins == jnp.arange(num_bins)[:, None]
    terms = (weighted(x, weights) for x in (confidence, correct, jnp.ones(correct.shape, int)))
    confidence, accuracy, size = (jnp.where(members, x.ravel(), 0).sum(-1) for x in terms)
    return CalibrationCurve(confidence / size, accuracy / size, size)
