"""The diagonal Laplace approximation, for draws through the network itself.

A wide prior would let those stray far. So the default is a normal around the trained weights, whose
scale is a multiple of each array's root mean square.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import drop_trailing_ones
from probjax._devices import Placement
from probjax._jaxpr import row_sizes, with_safe_sums
from probjax._targets import sum_rows, target_log_probs, weighted_log_prob
from probjax._weighting import each_weight
from probjax.data import Loader, count_rows
from probjax.distributions import Normal
from probjax.inference._fisher import fisher_diagonal, weights_for
from probjax.inference._fitted import log_prior_term
from probjax.inference._options import (
    NAME,
    Options,
    batches,
    checked_targets,
    labelled,
    prior_variance,
)
from probjax.inference._row_model import (
    check_rows_are_independent,
    forward,
    is_rowwise,
    network_jit,
)
from probjax.inference._rows import local, row_type, summed
from probjax.nn import Bayesian, Network
from probjax.posteriors import MeanField, Weights
from probjax.prediction import (
    Likelihood,
    apply_likelihood,
    padded_size,
    predict,
    row_progress,
    take_rows,
)

_WIDTHS = 2.0 ** np.arange(4, -11, -1)  # Of the default prior, relative to the weights' size.
_TRIAL_ROWS, _TOLERANCE = 512, 0.02  # Training rows, and the nats a target that draws may lose.


def mean_field_posterior(model: Any, data: Any, validation_data: Any, options: Options) -> Bayesian:
    posterior = options.bayesianized(model, options.prior)
    variances = {name: prior_variance(name, d) for name, d in posterior.prior().items()}
    placed, network, placement = options.placed(posterior, data)

    can_pad = functools.partial(_ignores_padding, placed, network, options.likelihood)

    def shuffled(data: Any, name: str) -> Iterator[Any]:
        return _padded(_shuffled(batches(data, name, placement), options), can_pad, options)

    here = local(placement)
    with here.active(), row_progress(NAME, 0, options.progress) as report:
        sums, seen = _information(placed, network, shuffled(data, "data"), options, here, report)
    fisher, log_likelihood = summed(sums, placement)
    if faulty := [name for name, value in fisher.items() if not np.isfinite(value).all()]:
        raise ValueError(
            f"{NAME}: the curvature must be finite, but that of {faulty} is not. "
            "Look for NaN or infinite values in the data and the model"
        )
    if options.prior is None:
        held_out = validation_data is not None
        name = "validation_data" if held_out else "data"
        trials = list(shuffled(validation_data, name)) if held_out else seen
        nll = functools.partial(_mean_nll, trials, name, options, placement)
        scales = _default_scales(posterior, fisher, nll, held_out)
        posterior = options.bayesianized(model, lambda name, weights: Normal(weights, scales[name]))
        variances = {name: scale**2 for name, scale in scales.items()}
    weights = posterior.weight_posterior.mean()
    log_det = sum(np.log1p(f * np.asarray(variances[n], float)).sum() for n, f in fisher.items())
    log_evidence = log_likelihood + log_prior_term(posterior.prior(), weights) - log_det / 2
    posterior = posterior.with_posterior(_gaussian(weights, fisher, variances))
    return labelled(posterior, "diagonal", log_evidence)


def _shuffled(batches: Iterator[Any], options: Options) -> Iterator[Any]:
    """Batches whose first rows stand for all."""
    for batch in filter(count_rows, batches):
        yield from Loader(batch, options.batch_size, key=jax.random.key(0))


def _padded(
    batches: Iterator[Any], can_pad: Callable[[Any], bool], options: Options
) -> Iterator[Any]:
    """Padded to the longest so far. Only the real rows have numbers."""
    longest: dict[Any, int | None] = {}  # For each type of row.
    for x, y, sample_weights, numbers in batches:
        kind, count = row_type(x), len(numbers)
        if kind not in longest:
            longest[kind] = 0 if can_pad(x) else None
        if (size := longest[kind]) is not None:
            longest[kind] = size = max(size, min(padded_size(count), options.batch_size))
            x, y, sample_weights = take_rows((x, y, sample_weights), 0, count, size)
        yield x, y, sample_weights, numbers


def _ignores_padding(weights: Weights, network: Network, likelihood: Likelihood, x: Any) -> bool:
    """Whether each row has a distribution of its own, which depends on no other row."""

    def distribution(x: Any) -> Any:
        d = apply_likelihood(likelihood, forward(weights, network, x))
        return (d.broadcast_to(d.batch_shape), jnp.zeros(d.batch_shape)), {}, {}

    return row_sizes(distribution, jax.eval_shape(lambda x: x, x)) is not None


def _information(
    weights: Weights,
    network: Network,
    batches: Iterator[Any],
    options: Options,
    here: Placement,
    report: Callable[[int], None],
) -> tuple[Any, list[Any]]:
    """The Fisher information of each weight with the log-likelihood, and the first few batches."""
    distribution = functools.partial(apply_likelihood, options.likelihood)

    @network_jit
    @with_safe_sums
    def add(network: Network, totals: Any, weights: Weights, batch: Any, key: Array) -> Any:
        def f(weights: Weights, x: Any) -> Any:
            return forward(weights, network, x)

        x, y, sample_weights, is_counted = batch
        part = fisher_diagonal(
            f, distribution, weights, x, sample_weights, is_counted, key, options.num_samples
        )
        d = distribution(f(weights, x))
        # The posterior itself needs no targets.
        has_targets = drop_trailing_ones(y.shape) == drop_trailing_ones(
            d.batch_shape + d.event_shape
        )
        log_probs = (
            target_log_probs(d, y, sample_weights, NAME) if has_targets else jnp.array(jnp.nan)
        )
        is_by_row = log_probs.shape[:1] == is_counted.shape  # Or else no row is padding.
        log_prob = sum_rows(log_probs).sum(where=is_counted) if is_by_row else log_probs.sum()
        return jax.tree.map(jnp.add, totals, (part, log_prob))

    totals, seen = (jax.tree.map(jnp.zeros_like, weights), jnp.zeros(())), list[Any]()
    done = 0
    for i, (x, y, sample_weights, numbers) in enumerate(batches):
        if i == 0 and not is_rowwise(weights, network, x):
            check_rows_are_independent(weights, network, x, NAME)
        key = jax.random.fold_in(options.key, i)
        is_counted = np.arange(len(y)) < len(numbers)
        totals = add(
            network, totals, weights, here.put_rows((x, y, sample_weights, is_counted)), key
        )
        if np.isneginf(totals[1]) and options.prior is None:  # Under a prior, any targets will do.
            d = distribution(forward(weights, network, x))
            checked_targets(d, y, sample_weights, numbers, "data")
        if done < _TRIAL_ROWS:
            seen.append((x, y, sample_weights, numbers))
        report(done := done + len(numbers))
    return jax.device_get(totals), seen


def _default_scales(
    posterior: Bayesian, fisher: Weights, nll: Callable[[Bayesian, str], float], held_out: bool
) -> Weights:
    """The scale of each array's prior, found by the NLL of a model under a method of prediction."""
    weights = posterior.weight_posterior.mean()
    sizes = {name: np.sqrt(np.mean(np.square(w))) for name, w in weights.items()}
    usual = max(sizes.values()) or 1.0  # For an array of zeros.

    def scales(width: float) -> Weights:
        return {n: jnp.asarray(width * (sizes[n] or usual), w.dtype) for n, w in weights.items()}

    def loss(width: float) -> float:
        variances = {name: scale**2 for name, scale in scales(width).items()}
        return nll(posterior.with_posterior(_gaussian(weights, fisher, variances)), "sample")

    at_mean = nll(posterior, "mean")
    if not np.isfinite(at_mean):
        raise ValueError(
            f"{NAME}: the NLL of {'validation_data' if held_out else 'data'} must be finite, to "
            "choose the prior by, but is not. Look for NaN in the inputs, and for targets that the "
            "model rules out"
        )
    if held_out:
        return scales(min(_WIDTHS, key=loss))
    return scales(next((w for w in _WIDTHS if loss(w) <= at_mean + _TOLERANCE), _WIDTHS[-1]))


def _mean_nll(
    batches: list[Any],
    name: str,
    options: Options,
    placement: Placement,
    model: Bayesian,
    method: Any,
) -> float:
    settings: Any = {"key": jax.random.key(0), "method": method, "mesh": local(placement).mesh}
    sums = np.zeros(2)
    for x, y, sample_weights, numbers in batches:
        d = predict(model, x, options.likelihood, progress=False, **settings).distribution
        real = slice(len(numbers)) if len(numbers) < len(y) else ...
        y = checked_targets(d, y, sample_weights, numbers, name)
        log_probs = weighted_log_prob(d, y, weights_for(d, sample_weights), NAME)
        counts = each_weight(sample_weights, y.shape, NAME).reshape(*d.batch_shape, -1).max(-1)
        sums += -np.asarray(log_probs, float)[real].sum(), counts[real].sum(dtype=float)
    total, count = summed(sums, placement)
    nll = float(total / (count or 1))
    return np.inf if np.isnan(nll) else nll


@jax.jit
def _gaussian(weights: Weights, fisher: Weights, prior_variances: Weights) -> MeanField:
    log_scale = jax.tree.map(lambda f, var: -jnp.log(f + 1 / var) / 2, fisher, prior_variances)
    return MeanField(weights, log_scale)
