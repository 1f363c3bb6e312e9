"""The Laplace approximation around the weights of a trained model."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import as_key, check_count
from probjax._devices import Placement
from probjax._targets import match_targets
from probjax.data import Loader, count_rows, pairs
from probjax.distributions import Distribution, Normal
from probjax.inference._fisher import fisher_diagonal
from probjax.nn import AT_MEAN, Bayesian, Ensemble, Network, Prior, bayesianize, holds, spread
from probjax.posteriors import MeanField, Weights
from probjax.prediction import Likelihood, apply_likelihood, check_likelihood, predict

_NAME = "laplace_posterior"
_WIDTHS = 2.0 ** np.arange(4, -11, -1)  # Of the default prior, relative to the weights' size.
_TRIAL_ROWS, _TOLERANCE = 512, 0.02  # Training rows, and the nats a target that draws may lose.


def laplace_posterior(
    model: Any,
    data: Any,
    likelihood: Likelihood,
    *,
    prior: Prior | None = None,
    validation_data: Any = None,
    select: Any = ...,
    params: Any = None,
    num_samples: int | None = None,
    key: Array | None = None,
    batch_size: int = 256,
) -> Any:
    """A diagonal Laplace approximation (MacKay 1992) for a pretrained model, from one pass of data.

    Each weight keeps its value as its mean. Its precision is the prior's plus its Fisher
    information, which for the usual likelihoods is the Gauss-Newton curvature.

    >>> import probjax as pj
    >>> data, options = (jnp.ones(3), jnp.ones(3)), {"params": 1.0, "prior": pj.Normal(0.0, 1.0)}
    >>> model = laplace_posterior(jnp.multiply, data, pj.Normal, **options)
    >>> round(float(model.posterior()["params"].scale), 4)
    0.5

    Args:
        model: A trained model, as for ``bayesianize``. It is left unchanged.
        data: The training data: a pair ``(x, y)``, or an iterable of such batches, which may be
            a generator.
        likelihood: A function from the model's output to the distribution of ``y``.
        prior: As for ``bayesianize``; only its variance counts here. A wide one lets draws of a
            deep network stray far. So the default is a normal around the trained weights, whose
            scale is a multiple of each array's root mean square: the largest at which sampled
            predictions of 512 training rows lose no more than 0.02 nats a target.
        validation_data: Held-out data, like ``data``. The multiple is then the one that predicts it
            best.
        select: Which parameters get a posterior, as for ``bayesianize``.
        params: The variables of a Linen module, or the parameters of a function.
        num_samples: By default there is a backward pass for each output of a row, which is exact
            for the families of ``pj.likelihoods``, and for others averages over 256 draws of each
            target. With a number, there are that many draws, and a pass for each.
        key: Decides the draws. Only ``num_samples`` needs it.
        batch_size: Rows to work on at a time.

    Returns:
        A ``Bayesian`` model in evaluation mode, or for an ``Ensemble`` an ensemble of those.
    """
    if isinstance(model, Ensemble):
        data = _reusable(data, "data")
        validation_data = _reusable(validation_data, "validation_data")
        options: dict[str, Any] = {"prior": prior, "validation_data": validation_data}
        options |= {"select": select, "params": params, "batch_size": batch_size}
        options |= {"num_samples": num_samples, "key": key}
        members = [laplace_posterior(member, data, likelihood, **options) for member in model]
        return Ensemble(members, vectorize=model.vectorize)
    if holds(model, Ensemble):
        raise ValueError(
            f"{_NAME}: an Ensemble must be the outermost module, got one inside a "
            f"{type(model).__name__}. Make an ensemble of whole models"
        )
    check_likelihood(likelihood, _NAME)
    check_count(batch_size, "batch_size", _NAME)
    if num_samples is not None:
        check_count(num_samples, "num_samples", _NAME)
    if prior is not None and validation_data is not None:
        raise ValueError(f"{_NAME}: validation_data chooses the prior, so give only one of the two")
    key = as_key(jax.random.key(0) if key is None and num_samples is None else key, _NAME)

    def make(prior: Prior | None) -> Bayesian:
        posterior = bayesianize(model, prior=prior, select=select, params=params)
        posterior.eval()
        return posterior

    def batches(data: Any, name: str) -> Iterator[Any]:
        # Shuffled, so that the first rows stand for all.
        for pair in map(Placement().adopt, pairs(data, name, _NAME)):
            yield from Loader(pair, batch_size, key=jax.random.key(0))

    posterior = make(prior)
    variances = {name: _variance(name, d) for name, d in posterior.prior().items()}
    network, weights = posterior._network._replace(mode=AT_MEAN), posterior.weight_posterior.mean()
    fisher, seen = _information(
        network, weights, batches(data, "data"), likelihood, key, num_samples
    )
    if prior is None:
        held_out = validation_data is not None
        trials = list(batches(validation_data, "validation_data")) if held_out else seen
        scales = _default_scales(posterior, fisher, trials, likelihood, held_out)
        posterior = make(lambda name, weights: Normal(weights, scales[name]))
        variances = {name: scale**2 for name, scale in scales.items()}
    return posterior.with_posterior(_gaussian(weights, fisher, variances))


def _reusable(data: Any, name: str) -> Any:
    return list(pairs(data, name, _NAME)) if isinstance(data, Iterator) else data


def _variance(name: str, prior: Distribution) -> Array:
    if not jnp.isfinite(variance := prior.variance()).all():
        raise ValueError(
            f"{_NAME}: the prior of {name!r} must have a finite variance, "
            f"got a {type(prior).__name__} without one"
        )
    return variance


def _information(
    network: Network,
    weights: Weights,
    batches: Iterable[Any],
    likelihood: Likelihood,
    key: Array,
    num_samples: int | None,
) -> tuple[Weights, list[Any]]:
    """The Fisher information of each weight, and the first few batches."""

    @jax.jit
    def add(total: Weights, network: Network, weights: Weights, x: Any, key: Array) -> Weights:
        def forward(weights: Weights, row: Any) -> Any:
            return network.apply(weights, (spread(network, row), {}), jax.random.key(0))[0]

        distribution = functools.partial(apply_likelihood, likelihood)
        part = fisher_diagonal(forward, distribution, weights, x, key, num_samples)
        return jax.tree.map(jnp.add, total, part)

    total = jax.tree.map(jnp.zeros_like, weights)
    seen, count = [], 0
    for i, (x, y) in enumerate(batches):
        total = add(jax.block_until_ready(total), network, weights, x, jax.random.fold_in(key, i))
        if count < _TRIAL_ROWS:
            seen.append((x, y))
        count += count_rows(x)
    if faulty := [name for name, value in total.items() if not np.isfinite(value).all()]:
        raise ValueError(
            f"{_NAME}: the curvature must be finite, but that of {faulty} is not. "
            "Look for NaN or infinite values in the data and the model"
        )
    return total, seen


def _default_scales(
    posterior: Bayesian, fisher: Weights, trials: list[Any], likelihood: Likelihood, held_out: bool
) -> Weights:
    """The scale of each array's prior, found by predicting ``trials``."""
    weights = posterior.weight_posterior.mean()
    sizes = {name: np.sqrt(np.mean(np.square(w))) for name, w in weights.items()}
    usual = max(sizes.values()) or 1.0  # For an array of zeros.

    def scales(width: float) -> Weights:
        return {n: jnp.asarray(width * (sizes[n] or usual), w.dtype) for n, w in weights.items()}

    def loss(width: float) -> float:
        variances = {name: scale**2 for name, scale in scales(width).items()}
        model = posterior.with_posterior(_gaussian(weights, fisher, variances))
        return _mean_nll(lambda x: predict(model, x, likelihood, key=jax.random.key(0)), trials)

    at_mean = _mean_nll(lambda x: predict(posterior, x, likelihood, method="mean"), trials)
    if not np.isfinite(at_mean):
        raise ValueError(
            f"{_NAME}: the NLL of {'validation_data' if held_out else 'data'} must be finite, to "
            "choose the prior by, but is not. Look for NaN in the inputs, and for targets that the "
            "model rules out"
        )
    if held_out:
        return scales(min(_WIDTHS, key=loss))
    return scales(next((w for w in _WIDTHS if loss(w) <= at_mean + _TOLERANCE), _WIDTHS[-1]))


def _mean_nll(predictor: Callable[[Any], Any], batches: list[Any]) -> float:
    log_probs = []
    for x, y in batches:
        d = predictor(x).distribution
        log_probs.append(np.ravel(d.log_prob(match_targets(d, y, _NAME))))
    nll = -float(np.concatenate(log_probs).mean())
    return np.inf if np.isnan(nll) else nll


@jax.jit
def _gaussian(weights: Weights, fisher: Weights, prior_variances: Weights) -> MeanField:
    log_scale = jax.tree.map(lambda f, var: -jnp.log(f + 1 / var) / 2, fisher, prior_variances)
    return MeanField(weights, log_scale)
