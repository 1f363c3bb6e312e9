"""Scores that rank by uncertainty: out-of-distribution detection and selective prediction."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import digamma
from jax.typing import ArrayLike

from probjax._checks import as_array, describe, drop_trailing_ones, is_traced
from probjax._promotion import standard_promotion
from probjax._targets import match_targets
from probjax._weighting import match_weights, ratio, weighted, weighted_mean
from probjax.distributions import Bernoulli, Categorical, Distribution, nan_unless_valid
from probjax.metrics._scores import check_unmasked, is_correct


class RiskCoverage(NamedTuple):
    """A risk-coverage curve: the mean error of each share of predictions, the most certain first.

    Attributes:
        coverage: ``1 / n, 2 / n, ..., 1``, for ``n`` targets.
        risk: The mean error of the predictions that are kept.
    """

    coverage: Array
    risk: Array

    @property
    def area(self) -> Array:
        """The area under the curve (AURC). Lower is better."""
        return self.risk.mean(-1)


class WeightedRiskCoverage(NamedTuple):
    """A risk-coverage curve of weighted targets, with a point for each.

    Attributes:
        coverage: The share of the total weight that is kept. It repeats 1 for the ignored targets.
        risk: The weighted mean error of the predictions that are kept.
        area: The area under the curve (AURC) of the copies, which has a point for each of those.
            Weights below 1 are first scaled up, so that the lightest target is one copy.
    """

    coverage: Array
    risk: Array
    area: Array


@standard_promotion
def auroc(
    familiar: ArrayLike,
    unfamiliar: ArrayLike,
    *,
    weights: tuple[ArrayLike | None, ArrayLike | None] | None = None,
) -> Array:
    """AUROC for out-of-distribution (OOD) detection (Hendrycks and Gimpel 2017).

    Unlike scikit-learn's ``roc_auc_score``, it takes two sets of scores, and no labels.

    >>> float(auroc([0.1, 0.2, 0.6, 0.3], [0.5, 0.9]))
    0.875

    Args:
        familiar: One uncertainty for each in-distribution input, such as ``p.epistemic``.
        unfamiliar: The same for the OOD inputs.
        weights: A pair, with the weights of each of the two sets, or ``None`` for either.

    Returns:
        The area under the ROC curve, or the chance that an OOD input ranks higher. A tie is half.
    """
    scores = _scores(familiar, "familiar"), _scores(unfamiliar, "unfamiliar")
    weights = (None, None) if weights is None else weights
    if not isinstance(weights, tuple | list) or len(weights) != 2:
        raise TypeError(
            f"auroc: weights must be a pair, for familiar and unfamiliar, got {describe(weights)}"
        )
    matched = [match_weights(w, x.shape, "auroc") for w, x in zip(weights, scores, strict=True)]
    if is_traced((familiar, unfamiliar)):
        return _auroc(*scores, *matched)
    first, second = np.ravel(familiar), np.ravel(unfamiliar)
    if first.dtype.kind in "biu" and second.dtype.kind not in "biu" and set(first) == {0, 1}:
        raise ValueError(
            "auroc: familiar must hold uncertainties, got what look like labels of 0 and 1. For "
            "labels and scores, pass scores[labels == 0] and scores[labels == 1]"
        )
    # Ranks keep apart the numbers in float64 that float32 would tie, such as confidences near 1.
    both = np.concatenate([first.astype(float), second.astype(float)])
    ranks = np.where(np.isnan(both), np.nan, np.unique(both, return_inverse=True)[1])
    return _auroc(*np.split(ranks, [len(first)]), *matched)


@standard_promotion
def risk_coverage(
    distribution: Distribution,
    y: ArrayLike,
    *,
    uncertainty: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> RiskCoverage | WeightedRiskCoverage:
    """The risk-coverage curve of selective prediction (El-Yaniv and Wiener 2010).

    The error is the share of wrong classes, or else the squared error of the mean. Predictions of
    equal uncertainty share their errors, so the order of the rows does not matter.

    Args:
        distribution: The prediction.
        y: The targets.
        uncertainty: One for each target. By default the probability of the classes other than the
            most likely one, or else the variance.
        weights: For each row or each target. With them, the curve is a ``WeightedRiskCoverage``.

    Returns:
        The error that remains as the most uncertain predictions are withheld, one at a time.
    """
    y = match_targets(distribution, y, "risk_coverage", weights=weights)
    check_unmasked(distribution, "risk_coverage")
    d = distribution._prepare()[0]
    if isinstance(d, Categorical | Bernoulli):
        errors = 1 - is_correct(d, y, None, "risk_coverage")[0]
        scores = -d.log_prob(d.mode()) if uncertainty is None else uncertainty
    else:
        errors = (d.mean() - y) ** 2
        scores = d.variance() if uncertainty is None else uncertainty
    scores = as_array(scores, "risk_coverage: uncertainty")
    if drop_trailing_ones(scores.shape) != drop_trailing_ones(y.shape):
        raise ValueError(
            f"risk_coverage: uncertainty must have the shape {y.shape} of the targets, "
            f"got {scores.shape}"
        )
    if weights is None:
        return _curve(scores.ravel(), errors.ravel())
    each = jnp.broadcast_to(match_weights(weights, y.shape, "risk_coverage"), y.shape)
    return _weighted_curve(scores.ravel(), errors.ravel(), each.ravel())


def _scores(values: ArrayLike, name: str) -> Array:
    scores = as_array(values, f"auroc: {name}")
    if len(drop_trailing_ones(scores.shape)) > 1 or scores.size == 0:
        raise ValueError(
            f"auroc: {name} must hold one number for each of at least one input, "
            f"got shape {scores.shape}"
        )
    return scores.ravel()


@jax.jit
def _auroc(familiar: Array, unfamiliar: Array, weights: Any, other_weights: Any) -> Array:
    ranked, masses = jax.lax.sort_key_val(
        familiar, jnp.ones(len(familiar), int) if weights is None else weights
    )
    totals = jnp.cumsum(jnp.pad(masses, (1, 0)))
    below, up_to = (
        totals[jnp.searchsorted(ranked, unfamiliar, side)] for side in ("left", "right")
    )
    area = (weighted_mean(below, other_weights) + weighted_mean(up_to, other_weights)) / (
        2 * totals[-1]
    )
    missing = weighted(jnp.isnan(familiar), weights), weighted(jnp.isnan(unfamiliar), other_weights)
    return nan_unless_valid(area, ~missing[0].any() & ~missing[1].any())


@jax.jit
def _curve(scores: Array, errors: Array) -> RiskCoverage:
    count = len(scores)
    scores, errors = jax.lax.sort_key_val(scores, errors)
    first, end = (jnp.searchsorted(scores, scores, side) for side in ("left", "right"))
    totals, kept = jnp.cumsum(jnp.pad(errors, (1, 0))), jnp.arange(1, count + 1)
    # Across a tie, the total rises in a straight line.
    shared = totals[first] + (totals[end] - totals[first]) * ((kept - first) / (end - first))
    return RiskCoverage(kept / count, nan_unless_valid(shared / kept, ~jnp.isnan(scores).any()))


@jax.jit
def _weighted_curve(scores: Array, errors: Array, weights: Array) -> WeightedRiskCoverage:
    weights /= jnp.minimum(
        jnp.maximum(weights.min(where=weights > 0, initial=1), 1e-9 * weights.sum()), 1
    )
    scores = jnp.where(weights == 0, jnp.inf, scores)
    scores, _, errors, weights = jax.lax.sort(
        (scores, weights == 0, weighted(errors, weights), weights), num_keys=2
    )
    first, end = (jnp.searchsorted(scores, scores, side) for side in ("left", "right"))
    totals, masses = (jnp.cumsum(jnp.pad(x, (1, 0))) for x in (errors, weights))
    before, kept = masses[:-1], masses[1:]
    # Over a target and its ties, the total error of k copies is the line `intercept + slope * k`.
    slope = ratio(totals[end] - totals[first], masses[end] - masses[first])
    intercept = totals[first] - slope * masses[first]
    area = jnp.sum(slope * weights + intercept * _harmonic(before, weights)) / kept[-1]
    is_valid = ~jnp.isnan(scores).any()
    risk = (totals[first] + slope * (kept - masses[first])) / kept
    return WeightedRiskCoverage(
        kept / kept[-1], nan_unless_valid(risk, is_valid), nan_unless_valid(area, is_valid)
    )


def _harmonic(start: Array, count: Array) -> Array:
    """``1 / (start + 1) + ... + 1 / (start + count)``. Far out, two digammas would cancel."""
    low, high = start + 0.5, start + count + 0.5
    series = jnp.log1p(count / low) + (high**-2 - low**-2) / 24
    return jnp.where(start < 16, digamma(high + 0.5) - digamma(low + 0.5), series)
