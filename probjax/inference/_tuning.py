"""Chooses the prior's scale and the noise, from the spectrum of the curvature alone."""

import math
from collections.abc import Callable

import numpy as np

from probjax.inference._accumulate import Totals

_STEPS = 20  # Of a factor e² in a variance, to find a maximum. Only degenerate data take them all.
TRIAL_FACTORS = [3.0**n for n in range(-6, 3)]  # For the scale that the evidence chose.


def effective_parameters(eigenvalues: np.ndarray, variance: float) -> float:
    """How many weights the data determine, against a prior of this variance (MacKay 1992)."""
    return float(np.sum(eigenvalues / (eigenvalues + 1 / variance)))


def scale_by_evidence(
    eigenvalues: np.ndarray, norm_at: Callable[[float], float], trained_norm: float, totals: Totals
) -> tuple[float, float]:
    """The scale of a zero-mean prior, and the factor for the noise, with the highest evidence.

    Both follow from the ratio of their variances.

    Args:
        norm_at: Gives the sum of the squared weights at the mode, for such a ratio.
        trained_norm: That of the trained weights.
    """
    squares, targets = totals.squares.sum(), totals.targets.sum()

    def noise_variance(ratio: float) -> float:
        return (squares + norm_at(ratio) / ratio) / targets if squares else 1.0

    def slope(ratio: float) -> float:
        fit = norm_at(ratio) / (ratio * noise_variance(ratio))
        return fit - effective_parameters(eigenvalues, ratio)

    ratio = 1.0  # Weights that are all zero, or that no row informs, say nothing of their scale.
    if trained_norm and eigenvalues.any():
        guess = trained_norm / eigenvalues.size * (targets / squares if squares else 1)
        # Targets that look like pure noise would ask for a scale of 0, and no uncertainty anywhere.
        ratio = max(_root(slope, guess), guess / 100)
    return math.sqrt(ratio * noise_variance(ratio)), math.sqrt(noise_variance(ratio))


def noise_by_evidence(eigenvalues: np.ndarray, totals: Totals) -> float:
    """The factor for the noise alone, under a prior that has the identity as its covariance."""
    squares, targets = totals.squares.sum(), totals.targets.sum()

    def slope(variance: float) -> float:
        return squares / variance - targets + effective_parameters(eigenvalues, 1 / variance)

    return math.sqrt(_root(slope, squares / targets)) if squares else 1.0


def best_factor(losses_at: Callable[[list[float]], list[float]]) -> float | None:
    """The factor with the least loss: on a grid, then at the vertex of a parabola.

    ``None`` if the loss is not finite even for the smallest.
    """
    values = losses_at(TRIAL_FACTORS)
    if not np.isfinite(values[0]):
        return None
    losses = dict(zip(TRIAL_FACTORS, values, strict=True))
    i = int(np.argmin(values))
    if 0 < i < len(values) - 1 and np.isfinite(values[i - 1 : i + 2]).all():
        before, here, after = values[i - 1 : i + 2]
        vertex = TRIAL_FACTORS[i] * 3 ** ((before - after) / (before - 2 * here + after) / 2)
        (losses[vertex],) = losses_at([vertex])
    return min(losses, key=losses.__getitem__)


def _root(decreasing: Callable[[float], float], guess: float) -> float:
    """The root that is nearest to ``guess``, on the side that the sign there points to."""
    near = far = math.log(guess)
    is_above = decreasing(guess) > 0
    for _ in range(_STEPS):
        near, far = far, far + (2 if is_above else -2)
        if (decreasing(math.exp(far)) > 0) != is_above:
            break
    low, high = sorted([near, far])
    while high - low > 1e-5:
        middle = (low + high) / 2
        low, high = (middle, high) if decreasing(math.exp(middle)) > 0 else (low, middle)
    return math.exp((low + high) / 2)
