"""The posterior predictive distribution, and where its uncertainty comes from."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from probjax._checks import as_key, check_choice, check_count
from probjax._devices import Placement, is_same_everywhere
from probjax._pytree import Pytree
from probjax._targets import as_prediction
from probjax.data import as_arrays, count_rows
from probjax.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    MixtureSameFamily,
    Normal,
    kl_divergence,
    log_sum_exp,
    safe_divide,
)
from probjax.nn import Ensemble, copy_of, place, takes_key, variables_of
from probjax.prediction._forward import (
    Likelihood,
    apply_likelihood,
    check_likelihood,
    check_model,
    run_model,
)
from probjax.prediction._output_points import output_points

# At which the likelihood is averaged over the moments of the output of a model, and of a member.
_POINTS, _MEMBER_POINTS = 256, 64


class Prediction(Pytree):
    """What ``predict`` returns. Each part has one row for each row of the input.

    Attributes:
        distribution: The posterior predictive: a ``Categorical`` or ``Bernoulli`` for classes,
            else a mixture with a component for each pass, or the likelihood's own for one pass.
        aleatoric: The uncertainty that more data would not remove: the mean over passes of the
            entropy for classes, in nats, else of the variance.
        epistemic: The rest of the entropy or variance of ``distribution``, which comes from the
            passes disagreeing.
    """

    distribution: Distribution
    aleatoric: Array
    epistemic: Array


def predict(
    model: nnx.Module,
    x: Any,
    likelihood: Likelihood,
    *,
    key: Array | None = None,
    method: Literal["sample", "moments", "mean"] = "sample",
    num_samples: int = 32,
    correlated: bool = True,
    batch_size: int = 1024,
    mesh: Mesh | None = None,
) -> Prediction:
    """Predicts the targets of ``x``, in evaluation mode whatever the mode of ``model``.

    Args:
        model: A stochastic or plain module, or an ``Ensemble``, whose members all count equally
            under every method. It is left unchanged.
        x: An array or a pytree of arrays, with one row for each example.
        likelihood: A function from the model's output to the distribution of the targets.
        key: Decides the draws. Every row meets the same weights. Only ``"sample"`` needs it,
            and only for a model that draws anything.
        method: ``"sample"`` averages over draws of the weights. ``"moments"`` propagates their
            means and variances in one pass. ``"mean"`` is one pass at the posterior mean, with no
            epistemic uncertainty but that between members.
        num_samples: The number of draws, which members share, rounded up. A model that draws
            nothing is run once.
        correlated: Whether ``"moments"`` keeps correlations.
        batch_size: Rows to work on at a time, which bounds the memory used.
        mesh: Devices to split the rows of each batch over, or the draws if the rows are fewer than
            they. By default the mesh that is active or that the model lives on, if any.
    """
    check_count(batch_size, "batch_size", "predict")
    predictor = Predictor(model, likelihood, key, method, num_samples, correlated, "predict")
    x = as_arrays(x, "x")[0]
    predictor.spread_over(mesh)
    if predictor.placement.is_distributed and not is_same_everywhere(x):
        raise ValueError(
            "predict: on a mesh of several processes x must be the same in each, got different "
            "rows. For this process's own rows, pass a mesh of jax.local_devices()"
        )
    parts: list[Prediction] = []
    for batch in predictor.batches(x, batch_size):
        parts.append(predictor(batch))
        jax.block_until_ready(parts[-2:-1])  # Or every batch would queue up on the device.
    whole = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
    return whole._replace(distribution=as_prediction(whole.distribution))


class Predictor:
    """``predict`` for one batch, as a function that can be traced."""

    def __init__(
        self,
        model: nnx.Module,
        likelihood: Likelihood,
        key: Array | None,
        method: str,
        num_samples: int,
        correlated: bool,
        caller: str,
    ) -> None:
        check_model(model, caller)
        check_likelihood(likelihood, caller)
        check_choice(method, ("sample", "moments", "mean"), "method", caller)
        check_count(num_samples, "num_samples", caller)
        self.model = copy_of(model)
        self.model.eval()
        if method == "mean":
            self.model.set_attributes(use_mean=True, raise_if_not_found=False)
        self._members = len(model) if isinstance(model, Ensemble) else 1
        one = model.members if isinstance(model, Ensemble) else model
        if method != "sample" and any(isinstance(m, Ensemble) for _, m in nnx.iter_modules(one)):
            raise ValueError(
                f"{caller}: for method={method!r} an Ensemble must be the outermost module, got "
                f"one inside a {type(one).__name__}. Make an ensemble of whole models"
            )
        if method != "sample" or not _draws_anything(one):
            key, num_samples = jax.random.key(0) if key is None else key, 1
        self._keys = jax.random.split(as_key(key, caller), -(-num_samples // self._members))
        self._likelihood, self._method, self._correlated = likelihood, method, bool(correlated)
        self.placement = Placement()

    def spread_over(self, mesh: Mesh | None) -> None:
        self.model, self.placement = place(self.model, mesh, None, "predict")
        self._keys = self.placement.replicate(self._keys)

    def batches(self, x: Any, size: int) -> Iterator[Any]:
        """The rows of ``x`` in order, ``size`` at a time."""
        x = self.placement.adopt(x)
        for start in range(0, count_rows(x), size):
            yield jax.tree.map(operator.itemgetter(slice(start, start + size)), x)

    def outputs(self, x: Any) -> Any:
        """The model's output in each pass, along a new leading axis: one member after another."""
        placement = self.placement
        with placement.active():
            x = placement.put_rows(x)
            if self._method == "moments":
                outputs = _points(*nnx.split(self.model), x, self._correlated, placement)
            else:
                outputs = _run(*nnx.split(self.model), x, self._keys, placement)
        return placement.fetch(outputs)

    def __call__(self, x: Any) -> Prediction:
        # The likelihood stays outside `jit`, whose cache would freeze the values it closes over.
        likelihood = functools.partial(apply_likelihood, self._likelihood)
        rows, passes = count_rows(x), jax.vmap(likelihood)(self.outputs(x))
        if passes.batch_shape[1:2] != (rows,):
            raise ValueError(
                f"predict: the batch shape of what likelihood returns must start with the {rows} "
                f"rows of its input, got {passes.batch_shape[1:]}"
            )
        if self._method == "moments" and type(passes) is Normal:
            return _smoothed(_pool(passes), self._members)
        return _pool(passes)


def _draws_anything(model: nnx.Module) -> bool:
    has_streams = any(isinstance(v, nnx.RngState) for v in variables_of(model).values())
    return has_streams or takes_key(model)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=4)
def _run(graphdef: Any, state: nnx.State, x: Any, keys: Array, placement: Placement) -> Any:
    """The output for each member and key."""
    model = nnx.merge(graphdef, state, copy=True)
    if not isinstance(model, Ensemble):
        return _draws(model, x, keys, placement)

    def of_member(member: nnx.Module, index: Array) -> Any:
        return _draws(member, x, jax.vmap(jax.random.fold_in, (0, None))(keys, index), placement)

    return _joined(model.map(of_member, jnp.arange(len(model))))


def _draws(model: nnx.Module, x: Any, keys: Array, placement: Placement) -> Any:
    """The model's output for each key. A device works on one draw at a time."""

    def draw(x: Any, key: Array) -> Any:
        return run_model(copy_of(model), x, key)[0]

    shards, count = placement.shards, len(keys)
    if shards == 1 or count_rows(x) >= min(shards, count):
        return jax.lax.map(functools.partial(draw, placement.split_rows(x)), keys)
    # Too few rows to go round, so each device takes draws of its own.
    rounds = keys[np.resize(np.arange(count), (-(-count // shards), shards))]
    each = jax.vmap(functools.partial(draw, x), spmd_axis_name=placement.row_axes)
    outputs = jax.lax.map(lambda keys: each(placement.split_rows(keys)), rounds)
    return jax.tree.map(lambda y: y.reshape(rounds.size, *y.shape[2:])[:count], outputs)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _points(graphdef: Any, state: nnx.State, x: Any, correlated: bool, placement: Placement) -> Any:
    """Stand-ins for draws of the output, from its moments."""

    def points(state: nnx.State, x: Any) -> Any:
        model = nnx.merge(graphdef, state, copy=True)
        if isinstance(model, Ensemble):
            return _joined(model.map(lambda m: output_points(m, x, correlated, _MEMBER_POINTS)[0]))
        return output_points(model, x, correlated, _POINTS)[0]

    if placement.shards == 1:
        return points(state, x)
    # Moments loop over the rows, and a loop is not split unless each device is given its own.
    rows, axes = count_rows(x), placement.row_axes
    padded = np.resize(np.arange(rows), rows + -rows % placement.shards)
    each = jax.shard_map(points, in_specs=(P(), P(axes)), out_specs=P(None, axes), check_vma=False)
    outputs = each(state, jax.tree.map(lambda a: a[padded] if len(padded) > rows else a, x))
    return jax.tree.map(lambda y: y[:, :rows], outputs)


def _joined(outputs: Any) -> Any:
    """One axis of passes, from one of members and one of each member's passes."""
    return jax.tree.map(lambda y: jax.lax.collapse(y, 0, 2), outputs)


@jax.jit
def _pool(passes: Distribution) -> Prediction:
    passes = passes.broadcast_to(passes.batch_shape)
    if isinstance(passes, Categorical | Bernoulli):
        return _pool_classes(passes)
    return _pool_values(passes)


@functools.partial(jax.jit, static_argnums=1)
def _smoothed(p: Prediction, members: int) -> Prediction:
    """Integrates a normal likelihood's mean out, given its scale: points have too short tails."""
    assert isinstance(p.distribution, MixtureSameFamily)
    *rows, count = shape = p.distribution.components.batch_shape
    by_member = p.distribution.components.reshape((*rows, members, count // members))
    loc, scale = by_member.mean(), by_member.stddev()
    average = functools.partial(jnp.mean, axis=-1, keepdims=True)
    shift = scale - scale[..., :1]
    shift -= average(shift)
    fitted = average(loc) + shift * safe_divide(
        average(shift * (loc - average(loc))), average(shift**2)
    )
    components = Normal(fitted, jnp.sqrt(scale**2 + average((loc - fitted) ** 2))).reshape(shape)
    return p._replace(distribution=MixtureSameFamily(p.distribution.mixing, components))


def _pool_classes(passes: Categorical | Bernoulli) -> Prediction:
    pooled: Distribution
    if passes.batch_shape[0] == 1:
        return Prediction(passes[0], passes[0].entropy(), jnp.zeros_like(passes[0].entropy()))
    wide = passes._prepare()[0]
    if isinstance(wide, Categorical):
        pooled = Categorical(logits=log_sum_exp(wide.logits, 0) - math.log(wide.batch_shape[0]))
    else:
        pooled = Bernoulli(logits=log_sum_exp(wide._log_p, 0) - log_sum_exp(wide._log_q, 0))
    # The mutual information as a mean of KLs: a difference of entropies can round below zero.
    return Prediction(pooled, wide.entropy().mean(0), kl_divergence(wide, pooled).mean(0))


def _pool_values(passes: Distribution) -> Prediction:
    count, *shape = passes.batch_shape
    aleatoric, epistemic = passes.variance().mean(0), passes.mean().var(0)
    if count == 1:
        return Prediction(passes[0], aleatoric, epistemic)
    components = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, len(shape)), passes)
    mixing = Categorical(logits=jnp.zeros(count, aleatoric.dtype))
    return Prediction(MixtureSameFamily(mixing, components), aleatoric, epistemic)
