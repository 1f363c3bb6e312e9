"""The posterior that variational training approximates, as a function for a sampler."""

import copy
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from probjax._promotion import standard_promotion
from probjax._targets import target_log_probs
from probjax._weighting import fill_ignored_rows, row_weights, weighted
from probjax.data import as_arrays, split_batch
from probjax.distributions import Distribution
from probjax.losses import Losses, base_name, for_each_row, is_kl, is_per_dataset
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
    if holds(model, Ensemble):
        raise TypeError(f"{_NAME}: model must be one model, got an Ensemble. Pass ensemble[0]")
    model = nnx.clone(model) if holds(model, Bayesian) else bayesianize(model)
    return checked_log_posterior(model, data, likelihood, _NAME)


def checked_log_posterior(
    model: nnx.Module, data: Any, likelihood: Likelihood, caller: str
) -> "LogPosterior":
    """The log-posterior of a model that holds Bayesian blocks."""
    check_likelihood(likelihood, caller)
    x, y, weights = as_arrays(split_batch(data, caller, "data"), "data")[0]
    f = LogPosterior(model, (fill_ignored_rows(x, weights), y, weights), likelihood, caller)
    jax.eval_shape(f, f.position)  # Faults show here, and not in the depths of a sampler.
    return f


class LogPosterior:
    """The function that ``log_posterior`` returns.

    Attributes:
        position: The model's posterior means, by name: an argument to start from.
    """

    def __init__(
        self, model: nnx.Module, data: tuple[Any, Any, Any], likelihood: Likelihood, caller: str
    ) -> None:
        self._model, self._data, self._likelihood, self._caller = model, data, likelihood, caller
        self._num_rows, self._data_weight = len(data[1]), 1.0
        self.position = posterior_means(model, _NAME)
        self._shapes = {name: w.shape for name, w in self.position.items()}

    @standard_promotion
    def __call__(self, weights: Mapping[str, Array]) -> Array:
        """The unnormalised log-density at ``weights``, which are shaped like ``position``."""
        self._check(weights, (), "weights")
        (_, y, sample_weights), (_, distribution, losses) = self._data, self._forward(weights)
        total = target_log_probs(distribution, y, sample_weights, self._caller).sum()
        total *= self._data_weight
        for prefix, block in bayesian_blocks(self._model, _NAME).items():
            total += sum(p.log_prob(weights[prefix + n]).sum() for n, p in block.prior().items())
        for name, loss in losses.items():
            if is_kl(name) and not is_per_dataset(name):
                raise ValueError(
                    f"{self._caller}: model must have no latent variables, whose likelihood has no "
                    f"closed form, got one that reports the loss {name!r}"
                )
            if not is_per_dataset(name):
                of_rows = jnp.broadcast_to(for_each_row(loss, len(y)), len(y))
                total -= self._data_weight * weighted(of_rows, row_weights(sample_weights)).sum()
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

    def _forward(self, weights: Mapping[str, Array]) -> tuple[Any, Distribution, Losses]:
        model, x = at_weights(self._model, weights, _NAME), jax.tree.map(jnp.asarray, self._data[0])
        output, losses = run_model(model, x, jax.random.key(0))
        return output, apply_likelihood(self._likelihood, output), losses

    def _count_rows(self) -> int:
        """How many rows have any weight, but at least 1."""
        weights = row_weights(self._data[2])
        return self._num_rows if weights is None else max(int(np.count_nonzero(weights)), 1)

    def _on_rows(self, rows: Any) -> "LogPosterior":
        """The estimate from some of the rows, which stand for all."""
        part = copy.copy(self)
        xp = np if isinstance(rows, np.ndarray) else jnp
        part._data = jax.tree.map(lambda a: xp.asarray(a)[rows], self._data)
        part._data_weight = self._num_rows / len(rows)
        return part

    def _check(self, weights: Any, leading: tuple[int, ...], name: str) -> None:
        wanted = {n: leading + shape for n, shape in self._shapes.items()}
        got: Any = type(weights).__name__
        if isinstance(weights, Mapping):
            got = {n: jnp.shape(w) for n, w in weights.items()}
        if got != wanted:
            raise ValueError(
                f"{_NAME}: {name} must be a dictionary of arrays shaped {wanted}, got {got}"
            )
