"""Bounds on the likelihood of a model with latent variables."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from probjax._checks import as_key, check_count
from probjax._jaxpr import cached_jit
from probjax._promotion import standard_promotion
from probjax._targets import sum_rows, target_log_probs
from probjax._weighting import fill_ignored_rows, row_weights, weighted, weighted_mean, within_rows
from probjax.data import as_arrays, count_rows, split_batch
from probjax.losses import Losses, base_name, for_each_row, is_kl, is_per_dataset, per_example
from probjax.nn import adapt, map_over_keys, pinned_draws
from probjax.prediction import (
    Likelihood,
    apply_likelihood,
    check_likelihood,
    run_model,
)
from probjax.training._objectives import Context, Objective, elbo, mean_weights, takes_weights

_ROWS_AT_ONCE = 1024  # Rows times samples in one pass of `log_likelihood`.


def vae_elbo(
    likelihood: Likelihood,
    *,
    kl_weight: ArrayLike | Callable[[ArrayLike], ArrayLike] = 1.0,
    num_samples: int = 1,
) -> Objective:
    """The negative ELBO of a variational autoencoder (VAE; Kingma and Welling 2014).

    Args:
        likelihood, num_samples: As in ``elbo``.
        kl_weight: As in ``elbo``. Above 1, it gives a beta-VAE (Higgins and others 2017).

    Returns:
        An objective for ``fit``. A batch is one array, which is both the input and the target,
        or as for ``elbo``, such as ``(x, x, weights)``.
    """
    paired = elbo(likelihood, kl_weight=kl_weight, num_samples=num_samples)

    def objective(model: Any, batch: Any, *, key: Array, context: Context) -> Any:
        return paired(model, _inputs_and_targets(batch, "vae_elbo"), key=key, context=context)

    return takes_weights(objective)


def importance_weighted(likelihood: Likelihood, *, num_samples: int) -> Objective:
    """The importance-weighted autoencoder (IWAE) objective (Burda and others 2016).

    It is ``-log mean(p(x, z) / q(z | x))`` for each example, in nats. Other losses of the model are
    added as in ``elbo``. A posterior whose samples carry no gradient is trained by the score
    function, with the leave-one-out baselines of VIMCO (Mnih and Rezende 2016).

    Args:
        likelihood: A function from the model's output to the distribution of the targets.
        num_samples: One gives the ELBO, and many tend to the likelihood. VIMCO takes at least two.

    Returns:
        An objective for ``fit``. A batch is one array, or as for ``elbo``. The metrics
        are the means of ``"nll"`` and of each loss, and ``"effective_samples"``.
    """
    check_likelihood(likelihood, "importance_weighted")
    check_count(num_samples, "num_samples", "importance_weighted")

    @standard_promotion
    def objective(
        model: Any, batch: Any, *, key: Array, context: Context
    ) -> tuple[Array, dict[str, Array]]:
        caller = "importance_weighted"
        keys = jax.random.split(key := as_key(key, caller), num_samples)
        # The bound is over the latents alone, so all the samples meet one draw of the weights.
        weights_key = jax.random.fold_in(key, 2**31 - 1)
        batch = _inputs_and_targets(batch, caller)
        log_weights, nll, losses = _log_weights(model, batch, likelihood, keys, caller, weights_key)
        bound = jax.nn.logsumexp(log_weights, 0) - math.log(num_samples)
        shares = jax.nn.softmax(log_weights, 0)
        copies, effective = row_weights(batch[2]), 1 / (shares**2).sum(0)

        def mean_of(values: Array) -> Array:
            if copies is None:
                return values.mean()
            return weighted_mean(jnp.broadcast_to(values, len(copies)), copies, 0)

        loss = -weighted(bound, copies)
        metrics = {"nll": mean_of(nll.mean(0)), "effective_samples": mean_of(effective)}
        for name, term in losses.items():
            if base_name(name) == "score_function":
                advantage = jax.lax.stop_gradient(bound - _baselines(log_weights))
                loss -= weighted((advantage * term).sum(0), copies)
                continue
            mean = per_example({name: term.mean(0)}, dataset_size=context.dataset_size)[name]
            if is_per_dataset(name):
                loss += mean
            elif base_name(name) != "sampled_kl":
                loss += weighted(jnp.broadcast_to(mean, loss.shape), copies)
            label = f"model/{name}" if name in metrics.keys() | {"loss"} else name
            metrics[label] = mean if is_per_dataset(name) else mean_of(mean)
        return loss, metrics | mean_weights(batch[2])

    return takes_weights(objective)


@standard_promotion
def log_likelihood(
    model: Any,
    data: Any,
    likelihood: Likelihood,
    *,
    key: Array,
    num_samples: int = 1000,
    params: Any = None,
) -> Array:
    """Estimates the marginal log-likelihood by importance sampling (Burda and others 2016).

    Args:
        model: A module with latent layers. It runs in evaluation mode, and is left unchanged.
        data: An array, a pair of inputs and targets, or those and their weights.
        likelihood: A function from the model's output to the distribution of the targets.
        key: Decides the draws.
        num_samples: Draws for each row. Memory does not grow with it.
        params: As for ``bayesianize``, with a Linen module or a function.

    Returns:
        The IWAE bound on each row's ``log p(x)``, times its weight. It is too low on average, less
        with more draws.
    """
    model = adapt(model, params, "log_likelihood")
    check_likelihood(likelihood, "log_likelihood")
    check_count(num_samples, "num_samples", "log_likelihood")
    key = as_key(key, "log_likelihood")
    data, rows = as_arrays(_inputs_and_targets(data, "log_likelihood"), "data")
    model = nnx.clone(model)
    model.eval()
    graphdef, state = nnx.split(model)
    size = min(rows, max(_ROWS_AT_ONCE // num_samples, 32))

    def estimate(state: nnx.State, batch: Any, key: Array) -> Array:
        def one(key: Array) -> Array:
            model = nnx.merge(graphdef, state, copy=True)
            return _log_weights(model, batch, likelihood, key[None], "log_likelihood")[0][0]

        keys = jax.random.split(key, num_samples)
        log_weights = jax.lax.map(one, keys, batch_size=min(num_samples, _ROWS_AT_ONCE // size))
        bound = jax.nn.logsumexp(log_weights, 0) - math.log(num_samples)
        return weighted(bound, row_weights(batch[2]))

    run, parts = cached_jit(estimate), []
    for start in range(0, rows, size):
        batch = jax.tree.map(lambda x: x[start : start + size], data)  # noqa: B023
        parts.append(run(state, batch, jax.random.fold_in(key, start)))
        if not jnp.isfinite(parts[-1]).all():  # On concrete targets, their check can raise.
            jax.eval_shape(functools.partial(estimate, batch=batch), state, key=key)
    return jnp.concatenate(parts)


def _inputs_and_targets(batch: Any, caller: str) -> tuple[Any, Any, Any]:
    """With their weights, or ``None``."""
    if isinstance(batch, tuple | list) and len(batch) in (2, 3):
        return split_batch(batch, caller)
    if not hasattr(batch, "shape"):
        raise TypeError(
            f"{caller}: a batch must be one array or a pair of inputs and targets, which "
            f"weights may follow, got {jax.tree.structure(batch)}"
        )
    return batch, batch, None


def _log_weights(
    model: Any,
    batch: Any,
    likelihood: Likelihood,
    keys: Array,
    caller: str,
    weights_key: Array | None = None,
) -> tuple[Array, Array, Losses]:
    """For each key and row: the log-weight, the reconstruction loss and the model's losses."""
    x, y, weights = batch
    x, rows = fill_ignored_rows(x, weights), count_rows(batch, "batch")
    weights = within_rows(weights)  # Each copy of a row has a bound of its own.

    def one_pass(model: Any, key: Array) -> tuple[Array, Array, Losses]:
        model.set_attributes(sample_kl=True, raise_if_not_found=False)
        with contextlib.nullcontext() if weights_key is None else pinned_draws(model, weights_key):
            output, losses = run_model(model, x, key)
        distribution = apply_likelihood(likelihood, output)
        nll = -sum_rows(target_log_probs(distribution, y, weights, caller))
        log_weight, terms = -nll, {}
        for name, term in per_example(losses, dataset_size=1).items():
            if is_kl(name) and not is_per_dataset(name):
                _check_sampled(name, term, rows, caller)
                log_weight -= sum_rows(term)
            terms[name] = term if is_per_dataset(name) else for_each_row(term, rows)
        return log_weight, nll, terms

    return map_over_keys(one_pass, model, keys)


def _check_sampled(name: str, term: Array, rows: int, caller: str) -> None:
    if base_name(name) != "sampled_kl":
        raise ValueError(
            f"{caller}: a weight needs log q(z | x) - log p(z) at the draw, as a loss named "
            f"'sampled_kl', got one named {name!r}. Latent and GaussianLatent report it"
        )
    if term.shape[:1] != (rows,):
        raise ValueError(
            f"{caller}: loss {name!r} must start with an axis for the {rows} rows, "
            f"got shape {term.shape}"
        )


def _baselines(log_weights: Array) -> Array:
    """For each draw, the bound with its log-weight replaced by the mean of the others'."""
    count = len(log_weights)
    if count == 1:
        return jnp.zeros_like(log_weights)
    own = jnp.eye(count, dtype=bool)[..., None]
    others = jnp.where(own, 0, log_weights).sum(1, keepdims=True) / (count - 1)
    return jax.nn.logsumexp(jnp.where(own, others, log_weights), 1) - math.log(count)
