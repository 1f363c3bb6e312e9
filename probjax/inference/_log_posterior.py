"""The posterior that variational training approximates, as a function for a sampler."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from probjax._promotion import standard_promotion
from probjax._targets import target_log_probs
from probjax._weighting import fill_ignored_rows, row_weights, weighted
from probjax.data import as_arrays, split_batch
from probjax.losses import base_name, for_each_row, is_kl, is_per_dataset
from probjax.nn import (
    Bayesian,
    Ensemble,
    adapt,
    at_weights,
    bayesian_blocks,
    bayesianize,
    ensemble_of_draws,
    holds,
    posterior_means,
)
from probjax.prediction import (
    Likelihood,
    apply_likelihood,
    check_likelihood,
    run_model,
)

_NAME = "log_posterior"


@standard_promotion
def log_posterior(
    model: Any, data: Any, likelihood: Likelihood, *, params: Any = None
) -> "LogPosterior":
    """The unnormalised log-posterior of a network's weights, for MCMC such as HMC or NUTS.

    It is ``log p(y | x, weights) + log p(weights)`` over all the rows, in evaluation mode. Losses
    that the model adds, other than its KL, are subtracted, so ``elbo`` approximates this density.

    >>> import probjax as pj
    >>> model = bayesianize(lambda w, x: w["slope"] * x, params={"slope": 0.0})
    >>> f = log_posterior(model, (jnp.ones(3), jnp.full(3, 2.0)), pj.Normal)
    >>> float(jax.grad(f)(f.position)["params/slope"])
    6.0

    Args:
        model: Its Bayesian blocks say which weights are random and what their priors are; other
            parameters stay as they are. A plain model is taken as ``bayesianize(model)``.
        data: A pair ``(x, y)``, or ``(x, y, weights)`` with weights for each row or each target.
        likelihood: A function from the model's output to the distribution of ``y``.
        params: As for ``bayesianize``, with a Linen module or a function.

    Returns:
        A pure function of a dictionary of weights.
    """
    model = adapt(model, params, _NAME)
    check_likelihood(likelihood, _NAME)
    if holds(model, Ensemble):
        raise TypeError(f"{_NAME}: model must be one model, got an Ensemble. Pass ensemble[0]")
    x, y, sample_weights = as_arrays(split_batch(data, _NAME, "data"), "data")[0]
    model = nnx.clone(model) if holds(model, Bayesian) else bayesianize(model)
    f = LogPosterior(model, (fill_ignored_rows(x, sample_weights), y, sample_weights), likelihood)
    jax.eval_shape(f, f.position)  # Faults show here, and not in the depths of a sampler.
    return f


class LogPosterior:
    """The function that ``log_posterior`` returns.

    Attributes:
        position: The model's posterior means, by name: an argument to start from.
    """

    def __init__(
        self, model: nnx.Module, data: tuple[Any, Any, Any], likelihood: Likelihood
    ) -> None:
        self._model, self._data, self._likelihood = model, data, likelihood
        self.position = posterior_means(model, _NAME)
        self._shapes = {name: w.shape for name, w in self.position.items()}

    @standard_promotion
    def __call__(self, weights: Mapping[str, Array]) -> Array:
        """The unnormalised log-density at ``weights``, which are shaped like ``position``."""
        self._check(weights, (), "weights")
        model, (x, y, sample_weights) = at_weights(self._model, weights, _NAME), self._data
        output, losses = run_model(model, jax.tree.map(jnp.asarray, x), jax.random.key(0))
        distribution = apply_likelihood(self._likelihood, output)
        total = target_log_probs(distribution, y, sample_weights, _NAME).sum()
        for prefix, block in bayesian_blocks(model, _NAME).items():
            total += sum(p.log_prob(weights[prefix + n]).sum() for n, p in block.prior().items())
        for name, loss in losses.items():
            if is_kl(name) and not is_per_dataset(name):
                raise ValueError(
                    f"{_NAME}: model must have no latent variables, whose likelihood has no closed "
                    f"form, got one that reports the loss {name!r}"
                )
            if not is_per_dataset(name):
                of_rows = jnp.broadcast_to(for_each_row(loss, len(y)), len(y))
                total -= weighted(of_rows, row_weights(sample_weights)).sum()
            elif base_name(name) != "weight_kl":
                total -= loss
        return total

    def ensemble(self, draws: Mapping[str, Array]) -> Ensemble:
        """A model for ``predict``, with a member for each row of a sampler's stacked ``draws``.

        The members share one copy of the arrays that were not sampled.

        Args:
            draws: Like ``position``, with one more leading axis. Join several chains along it.
        """
        leaves = jax.tree.leaves(draws)
        self._check(draws, jnp.shape(leaves[0])[:1] or (1,) if leaves else (1,), "draws")
        return ensemble_of_draws(self._model, draws, _NAME)

    def _check(self, weights: Any, leading: tuple[int, ...], name: str) -> None:
        wanted = {n: leading + shape for n, shape in self._shapes.items()}
        got: Any = type(weights).__name__
        if isinstance(weights, Mapping):
            got = {n: jnp.shape(w) for n, w in weights.items()}
        if got != wanted:
            raise ValueError(
                f"{_NAME}: {name} must be a dictionary of arrays shaped {wanted}, got {got}"
            )
