"""Objectives for a module that gives a distribution: fitting it to data, or to a log-density."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from probjax._checks import (
    as_array,
    as_key,
    check_callable,
    check_choice,
    check_count,
    drop_last_axes,
)
from probjax._promotion import standard_promotion
from probjax._targets import sum_rows, target_log_probs
from probjax._weighting import fill_ignored_rows, match_weights, weighted
from probjax.data import count_rows, split_batch
from probjax.distributions import (
    Distribution,
    Joint,
    JointNamed,
    check_distribution_type,
    has_steady_grad,
    require,
)
from probjax.losses import Losses
from probjax.nn import signature_of
from probjax.prediction import run_model
from probjax.training._objectives import Context, Objective, takes_weights, third_array, with_losses


def maximum_likelihood() -> Objective:
    """Maximum likelihood estimation: minimises each example's negative log-likelihood, in nats.

    For a batch of values, ``model()`` must give their distribution, as ``trainable(...)`` and flows
    do. For a pair ``(conditions, values)``, ``model(conditions)`` must. The losses of a stochastic
    model are added as in ``elbo``. Sample weights come third: ``(conditions, values, weights)``,
    or ``(None, values, weights)``.

    Returns:
        An objective for ``fit``. Its metrics are the means of those losses, and ``"nll"``.
    """

    @standard_promotion
    def objective(
        model: Any, batch: Any, *, key: Array, context: Context
    ) -> tuple[Array, dict[str, Array]]:
        caller, rows = "maximum_likelihood", count_rows(batch, "batch")
        is_split = _has_inputs(batch, _takes_input(model))
        inputs, x, weights = split_batch(batch, caller) if is_split else (None, batch, None)
        inputs = fill_ignored_rows(inputs, weights)
        d, losses = _distribution(model, inputs, as_key(key, caller), caller)
        nll = -sum_rows(_log_probs(d, x, weights, conditional=inputs is not None))
        return with_losses(nll, {}, losses, rows, weights, context)

    def finder(model: Any) -> Callable[[Any], Any]:
        takes_input = _takes_input(model)
        return lambda batch: third_array(batch) if _has_inputs(batch, takes_input) else None

    return takes_weights(objective, finder)


def variational(
    log_density: Callable[..., Array],
    *,
    num_samples: int = 16,
    estimator: Literal["total", "path"] = "total",
) -> Objective:
    """Black-box variational inference, as in ADVI (Kucukelbir and others 2017).

    It minimises the negative ELBO of ``model()`` as a posterior, ``KL(q || p) - log(evidence)``, in
    nats. One whose samples carry no gradient, such as a mixture, is trained by the score function.

    Args:
        log_density: A function of one sample of the posterior, up to a constant. If ``fit`` has
            data it is called as ``log_density(z, batch, scale)``, and should multiply the batch's
            log-likelihood by ``scale``, the ratio of all rows to those in the batch.
        num_samples: Draws to average over in each step.
        estimator: ``"path"`` drops a term of the gradient whose mean is 0, and so has no noise once
            the posterior is exact (Roeder and others 2017). It evaluates ``log_prob`` afresh, which
            is an autoregressive flow's slow direction.

    Returns:
        An objective for ``fit``. Its metrics ``"log_density"`` and ``"entropy"`` sum to the ELBO.
        With data, ``"nll"`` is the expected negative log-likelihood of a row.
    """
    check_callable("variational: log_density", log_density)
    check_count(num_samples, "num_samples", "variational")
    check_choice(estimator, ("total", "path"), "estimator", "variational")

    @standard_promotion
    def objective(
        model: Any, batch: Any, *, key: Array, context: Context
    ) -> tuple[Array, dict[str, Array]]:
        model_key, key = jax.random.split(as_key(key, "variational"))
        q, losses = _distribution(model, None, model_key, "variational")
        if losses:
            raise ValueError(f"variational: model must report no losses, got {[*losses]}")
        if not has_steady_grad(q):
            z = jax.lax.stop_gradient(q.sample(key, num_samples))
            log_q = q.log_prob(z)
        elif estimator == "path":
            z = q.sample(key, num_samples)
            log_q = jax.lax.stop_gradient(q).log_prob(z)
        else:
            z, log_q = q.sample_and_log_prob(key, num_samples)

        def log_joint(copies: int) -> Array:
            """With that many copies of the data set."""
            size = copies * context.dataset_size
            data = () if batch is None else (batch, size / count_rows(batch, "batch"))
            return jax.vmap(lambda z: _scalar(log_density(z, *data)))(z)

        log_p, log_q = log_joint(1), sum_rows(log_q)
        gaps = log_q - log_p
        loss = gaps.mean() if has_steady_grad(q) else _score_function_loss(gaps, log_q, log_p)
        metrics = {"log_density": log_p.mean(), "entropy": -log_q.mean()}
        if batch is not None:  # The prior cancels, and the compiler shares the work of the two.
            metrics["nll"] = (log_p - log_joint(2)).mean() / context.dataset_size
        return loss, metrics

    return objective


def _takes_input(model: Any) -> bool:
    parameters = signature_of(model).parameters.values() if callable(model) else ()
    return any(p.kind <= p.VAR_POSITIONAL for p in parameters)


def _has_inputs(batch: Any, takes_input: bool) -> bool:
    """Whether ``batch`` starts with the model's inputs, and is not the values of a ``Joint``."""
    is_sequence = isinstance(batch, tuple | list) and len(batch) in (2, 3)
    return is_sequence and (takes_input or batch[0] is None)


def _distribution(model: Any, inputs: Any, key: Array, caller: str) -> tuple[Distribution, Losses]:
    if not callable(model):
        raise TypeError(
            f"{caller}: model must give a distribution when called, got a {type(model).__name__} "
            "with no __call__"
        )
    d, losses = run_model(model, () if inputs is None else inputs, key)
    check_distribution_type(d, f"{caller}: what model returns")
    return d, losses


def _log_probs(d: Any, x: Any, weights: Any, *, conditional: bool) -> Array:
    """Weighted, for rows that must be whole values of ``d``: broadcasting could mix them up."""
    if isinstance(d, JointNamed):
        log_probs, rows = d.log_prob(fill_ignored_rows(x, weights)), count_rows(x, "values")
        if log_probs.shape != (rows,):
            raise ValueError(
                "maximum_likelihood: values must have an axis of rows and then the shapes "
                f"{d.event_shape} of the model's JointNamed, got leading axes {log_probs.shape}"
            )
        return weighted(log_probs, match_weights(weights, (rows,), "maximum_likelihood"))
    if isinstance(d, Joint):
        parts, structure = d._flatten()
        try:
            values = structure.flatten_up_to(x)
        except (TypeError, ValueError):
            return d.log_prob(x)  # Says what is wrong.
        pairs = zip(parts, values, strict=True)
        terms = (_log_probs(*pair, weights, conditional=conditional) for pair in pairs)
        return functools.reduce(jnp.add, terms)
    if not hasattr(x, "shape"):
        raise TypeError(
            f"maximum_likelihood: values of the model's {type(d).__name__} must be one array, "
            f"got {jax.tree.structure(x)}"
        )
    x, shape = as_array(x, "maximum_likelihood: values"), d.batch_shape + d.event_shape
    if conditional:
        fits, wanted = x.shape == shape, f"the shape {shape}"
    else:
        fits = x.ndim > len(shape) and x.shape[x.ndim - len(shape) :] == shape
        wanted = f"an axis of rows and end in the shape {shape}"
    if not fits:
        raise ValueError(
            f"maximum_likelihood: values must have {wanted} of the model's {type(d).__name__}, "
            f"got {x.shape}"
        )
    if weights is not None:
        d = d.broadcast_to(drop_last_axes(x.shape, len(d.event_shape)))
        return target_log_probs(d, x, weights, "maximum_likelihood")
    require(d.support, d._fill_ignored(x), "maximum_likelihood: each value")
    return d.log_prob(x)


def _scalar(value: Any) -> Array:
    if jnp.shape(value) != () or value is None:
        raise ValueError(
            "variational: log_density must return a scalar for one sample, got "
            f"{'None' if value is None else f'shape {jnp.shape(value)}'}. Sum over its entries"
        )
    return jnp.asarray(value)


def _score_function_loss(gaps: Array, log_q: Array, log_p: Array) -> Array:
    """The mean of ``gaps``, with a gradient in which the other draws are each one's baseline."""
    count, gaps = len(gaps), jax.lax.stop_gradient(gaps)
    centred = gaps if count == 1 else (gaps - gaps.mean()) * count / (count - 1)
    slope = (centred * log_q - log_p).mean()
    return gaps.mean() + (slope - jax.lax.stop_gradient(slope))
