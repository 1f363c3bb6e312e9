"""Chooses the prior's scale and the noise by the NLL of held-out data."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probjax._devices import Placement
from probjax._targets import weighted_log_prob
from probjax._weighting import each_weight
from probjax.distributions import Distribution
from probjax.inference._fisher import weights_for
from probjax.inference._fitted import Fitted
from probjax.inference._options import NAME, Options, batches, checked_targets
from probjax.inference._rows import Rows, local, summed
from probjax.inference._tuning import TRIAL_FACTORS, best_factor
from probjax.nn import Bayesian
from probjax.posteriors import GaussianPosterior
from probjax.prediction import padded_size, predict, row_progress

_MAX_OUTPUTS = 2**17  # In a batch that all trials share, each of which makes many draws of it.

_Predictor = Callable[[Bayesian, Any], Distribution]


def by_validation(
    fitted: Fitted, data: Any, outputs: int, options: Options, placement: Placement
) -> tuple[float, float]:
    """The prior's scale and the noise's factor, for a model with that many ``outputs`` in a row.

    A common factor on both scales the predictive variance, so it has a closed form.
    """
    scale, noise = fitted.by_evidence()
    model, common = fitted.model(scale, noise), dict[float, float]()
    # Where most of the network is frozen, one pass through it serves a posterior for each trial.
    first, second = (jax.tree.leaves(fitted.posterior(scale, noise)) for _ in range(2))
    own = [a for a, b in zip(first, second, strict=True) if a is not b]  # Not the eigenvectors.
    is_shared = len(TRIAL_FACTORS) * _size(own) <= _size(fitted.network)
    is_shared &= placement.mesh is None  # On one, `predict` cannot be mapped.
    at_once = len(TRIAL_FACTORS) if is_shared else 1
    most = min(options.batch_size, _MAX_OUTPUTS // outputs) if is_shared else 4 * options.batch_size

    def predictive(model: Bayesian, x: Any) -> Distribution:
        settings: Any = {"key": options.key, "mesh": local(placement).mesh, "progress": False}
        return predict(model, x, options.likelihood, **settings).distribution

    def loss(factor: float, nll: float, squares: float, count: float) -> float:
        if not count:
            raise ValueError(f"{NAME}: validation_data must have a weight above 0, got none")
        common[factor] = math.sqrt(squares / count) if squares else 1.0
        return nll / count + math.log(common[factor]) if np.isfinite(nll + squares) else np.inf

    def one_pass(factors: list[float]) -> list[float]:
        # Repeated where they are too few, so that one program serves all passes.
        posteriors = [fitted.posterior(scale * f, noise) for f in np.resize(factors, at_once)]
        predictions = _for_each(predictive, model, posteriors)
        rows = Rows(batches(data, "validation_data", placement))
        size, sums = _batch_size(rows, max(most, 1)), np.zeros((len(factors), 3))
        with row_progress(f"{NAME}, validation", rows.in_sight, options.progress) as report:
            while count := rows.available(size):
                x, y, weights, numbers = rows.take(count, size)
                ds = predictions(x)[: len(factors)]
                y = checked_targets(ds[0], y, weights, numbers, "validation_data")
                sums += [_totals(d, y, weights, count, fitted.noise is not None) for d in ds]
                report(rows.taken)
        return [loss(f, *each) for f, each in zip(factors, summed(sums, placement), strict=True)]

    def losses_at(factors: list[float]) -> list[float]:
        starts = range(0, len(factors), at_once)
        return [found for i in starts for found in one_pass(factors[i : i + at_once])]

    if (factor := best_factor(losses_at)) is None:
        raise ValueError(
            f"{NAME}: the NLL of validation_data must be finite, to choose the prior by, but "
            "is not. Look for NaN in the inputs, and for targets that the model rules out"
        )
    return scale * factor * common[factor], noise * common[factor]


def _batch_size(rows: Rows, most: int) -> int:
    """One that cuts the rows in sight into equal batches, which need little padding."""
    known = max(rows.available(most), rows.in_sight, 1)
    equal = math.ceil(known / math.ceil(known / most))
    return min(padded_size(known) if known <= most else equal + -equal % 32, most)


def _for_each(
    predictive: _Predictor, model: Bayesian, posteriors: list[GaussianPosterior]
) -> Callable[[Any], list[Distribution]]:
    """A function from a batch to its prediction under each posterior. They share the Jacobians."""
    if len(posteriors) == 1:
        model = model.with_posterior(posteriors[0])
        return lambda x: [predictive(model, x)]
    structure = jax.tree.structure(posteriors[0])
    groups = list(zip(*map(jax.tree.leaves, posteriors), strict=True))
    axes = [None if all(a is group[0] for a in group) else 0 for group in groups]
    stacked = [g[0] if axis is None else jnp.stack(g) for g, axis in zip(groups, axes, strict=True)]

    def one(x: Any, leaves: list[Any]) -> Distribution:
        return predictive(model.with_posterior(jax.tree.unflatten(structure, leaves)), x)

    def predictions(x: Any) -> list[Distribution]:
        leaves, kind = jax.tree.flatten(jax.vmap(functools.partial(one, x), (axes,))(stacked))
        return [
            jax.tree.unflatten(kind, own) for own in zip(*map(jnp.unstack, leaves), strict=True)
        ]

    return predictions


def _totals(d: Distribution, y: Any, weights: Any, count: int, tunes_noise: bool) -> list[float]:
    """The sums of the NLL and of the squared standardized residuals, and of the weights."""
    each = each_weight(weights, y.shape, NAME)[:count].astype(float)
    if not tunes_noise:
        log_probs = weighted_log_prob(d, y, weights_for(d, weights), NAME)
        return [-np.asarray(log_probs, float)[:count].sum(), 0, each.sum()]
    stddev = np.asarray(d.stddev(), float)[:count]
    squares = np.square(np.asarray(y - d.mean(), float)[:count] / stddev)
    return [np.sum(each * np.log(stddev)), np.sum(each * squares), each.sum()]


def _size(tree: Any) -> int:
    return sum(map(np.size, jax.tree.leaves(tree)))
