"""The ELBO, and what all training objectives share."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from probjax._checks import as_array, as_key, check_callable, check_choice, check_count
from probjax._promotion import standard_promotion
from probjax._pytree import Pytree, field
from probjax._targets import match_targets, sum_rows, weighted_log_prob
from probjax._weighting import (
    fill_ignored_rows,
    match_weights,
    ratio,
    row_weights,
    weighted,
    weighted_mean,
)
from probjax.constraints import nonnegative
from probjax.data import count_rows, split_batch
from probjax.distributions import Bernoulli, Categorical, require
from probjax.losses import Losses, for_each_row, is_kl, is_per_dataset, per_example
from probjax.nn import map_over_keys, mean_over_members, members_of, output_points
from probjax.prediction import Likelihood, apply_likelihood, check_likelihood, run_model

_POINTS = 64  # At which the likelihood is averaged over the moments of the output.
# Metrics of a weighted batch: the mean weights, by which its other metrics count in an epoch's.
ROW_WEIGHT, TARGET_WEIGHT = "sample_weight/rows", "sample_weight/targets"


class Context(Pytree):
    """What an objective may need to know about the run."""

    dataset_size: ArrayLike = field(kw_only=True)
    step: ArrayLike = field(default=0, kw_only=True)


class Objective(Protocol):
    """Gives a loss, for each example or as their mean, and a dictionary of metrics."""

    def __call__(
        self, model: Any, batch: Any, /, *, key: Array, context: Context
    ) -> tuple[Array, Mapping[str, Array]]: ...


def third_array(batch: Any) -> Any:
    """The weights of a batch ``(x, y, weights)``, or else ``None``."""
    is_triple = isinstance(batch, tuple | list) and len(batch) == 3
    return batch[2] if is_triple and hasattr(batch[2], "shape") else None


def takes_weights(
    objective: Objective, finder: Callable[[Any], Any] | None = lambda model: third_array
) -> Objective:
    """Tells ``fit`` that ``finder(model)(batch)`` gives the weights that the objective uses."""
    vars(objective)["weights_finder"] = finder
    return objective


def with_losses(
    nll: Array,
    metrics: dict[str, Array],
    losses: Losses,
    rows: int,
    weights: Any,
    context: Context,
    kl_weight: Array | None = None,
) -> tuple[Array, dict[str, Array]]:
    """Adds a model's losses to each row's weighted ``nll``, and the means of all to ``metrics``."""
    loss, copies = nll, row_weights(weights)
    metrics = {"nll": nll.mean() if copies is None else ratio(nll.mean(), copies.mean())} | metrics
    for name, term in per_example(losses, dataset_size=context.dataset_size).items():
        term, own = for_each_row(term, rows), None if is_per_dataset(name) else copies
        term = term if own is None else jnp.broadcast_to(term, rows)
        loss += weighted(kl_weight * term if kl_weight is not None and is_kl(name) else term, own)
        metrics[f"model/{name}" if name in (*metrics, "loss") else name] = weighted_mean(
            term, own, 0
        )
    return loss, metrics | mean_weights(weights)


def mean_weights(weights: Any) -> dict[str, Array]:
    if weights is None:
        return {}
    return {ROW_WEIGHT: jnp.mean(row_weights(weights)), TARGET_WEIGHT: jnp.mean(weights)}


def elbo(
    likelihood: Likelihood,
    *,
    kl_weight: ArrayLike | Callable[[ArrayLike], ArrayLike] = 1.0,
    num_samples: int = 1,
    method: Literal["sample", "moments"] = "sample",
    correlated: bool | None = None,
) -> Objective:
    """The negative evidence lower bound (ELBO), as in Bayes by Backprop (Blundell and others 2015).

    An example's loss, in nats, is its negative log-likelihood and per-example losses, each summed
    over any further axes, plus its share of the ``weight_`` losses.

    Args:
        likelihood: A function from the model's output to the distribution of ``y``.
        kl_weight: Multiplies the losses that have ``kl`` as a word of their own name. A number, or
            a function of the step such as ``kl_warmup`` or an Optax schedule. Below 1, it gives a
            cold posterior. An ``Ensemble`` may have a weight for each member.
        num_samples: Passes of the model to average over.
        method: How to take the expectation over the model's noise. ``"moments"`` propagates means
            and variances, and depends on neither the key nor ``num_samples``.
        correlated: Whether ``"moments"`` keeps correlations. By default it does. Where examples
            depend on each other, as under batch normalisation, and that costs too much, it raises.

    Returns:
        An objective for batches ``(x, y)``, or ``(x, y, weights)`` with sample weights for each row
        or each target. Its metrics are the means of ``"nll"``, of each loss before ``kl_weight``,
        and for classes of ``"accuracy"``, over all members of an ensemble.
    """
    check_likelihood(likelihood, "elbo")
    check_count(num_samples, "num_samples", "elbo")
    check_choice(method, ("sample", "moments"), "method", "elbo")
    if not callable(kl_weight):
        require(nonnegative, as_array(kl_weight, "elbo: kl_weight"), "elbo: kl_weight")

    @standard_promotion
    def objective(
        model: Any, batch: Any, *, key: Array, context: Context
    ) -> tuple[Array, Mapping[str, Array]]:
        weight = jnp.asarray(kl_weight(context.step) if callable(kl_weight) else kl_weight)
        shape = () if (members := members_of(model)) is None else (len(members),)
        if weight.shape not in ((), shape):
            whom = f"{shape[0]} members" if shape else "one model"
            raise ValueError(
                "elbo: kl_weight must be one number, or one for each member of an Ensemble, "
                f"got shape {weight.shape} for {whom}"
            )
        of_one = functools.partial(of_member, batch, context)
        return mean_over_members(
            of_one, model, as_key(key, "elbo"), jnp.broadcast_to(weight, shape)
        )

    def of_member(
        batch: Any, context: Context, model: Any, key: Array, weight: Array
    ) -> tuple[Array, dict[str, Array]]:
        x, y, weights = split_batch(batch, "elbo")
        x, rows = fill_ignored_rows(x, weights), count_rows(y)

        def score(output: Any, losses: Losses) -> tuple[Array, dict[str, Array]]:
            distribution = apply_likelihood(likelihood, output)
            targets = match_targets(distribution, y, "elbo", weights=weights)
            matched, metrics = match_weights(weights, targets.shape, "elbo"), {}
            nll = -sum_rows(weighted_log_prob(distribution, targets, matched, "elbo"))
            if isinstance(distribution, Categorical | Bernoulli):
                metrics["accuracy"] = weighted_mean(distribution.mode() == targets, matched, 0)
            return with_losses(nll, metrics, losses, rows, weights, context, weight)

        def one_pass(model: Any, key: Array) -> tuple[Array, dict[str, Array]]:
            return score(*run_model(model, x, key))

        if method == "moments":
            points = output_points(model, x, correlated, _POINTS)
            passes = jax.vmap(score, (0, None))(*points)
        elif num_samples == 1:
            return one_pass(model, key)
        else:
            passes = map_over_keys(one_pass, model, jax.random.split(key, num_samples))
        return jax.tree.map(lambda stacked: stacked.mean(0), passes)

    return takes_weights(objective)


def each_member(objective: Objective) -> Objective:
    """Makes an objective train all the members of a deep ensemble, each on its own loss.

    Args:
        objective: For one model. Every member gets the whole batch and a key of its own.

    Returns:
        Its mean over the members of an ``Ensemble``. Other models are passed straight on.
    """
    check_callable("each_member: objective", objective)

    @standard_promotion
    def averaged(
        model: Any, batch: Any, *, key: Array, context: Context
    ) -> tuple[Array, Mapping[str, Array]]:
        def of_one(member: Any, key: Array) -> tuple[Array, Mapping[str, Array]]:
            return objective(member, batch, key=key, context=context)

        return mean_over_members(of_one, model, as_key(key, "each_member"))

    return takes_weights(averaged, getattr(objective, "weights_finder", None))


def kl_warmup(steps: int, kl_weight: ArrayLike = 1.0) -> Callable[[ArrayLike], Array]:
    """KL annealing (Sønderby and others 2016): lets a model fit before the KL switches units off.

    >>> [float(kl_warmup(100, 0.5)(step)) for step in (0, 50, 100, 200)]
    [0.0, 0.25, 0.5, 0.5]

    Args:
        steps: How many it takes to rise linearly from 0.
        kl_weight: The final value.

    Returns:
        A function of the step, to pass as ``kl_weight``.
    """
    check_count(steps, "steps", "kl_warmup", minimum=0)
    final = as_array(kl_weight, "kl_warmup: kl_weight")
    require(nonnegative, final, "kl_warmup: kl_weight")

    @standard_promotion
    def schedule(step: ArrayLike) -> Array:
        return final * jnp.where(jnp.less(step, steps), jnp.divide(step, steps or 1), 1)

    return schedule
