"""One step of training, as a pure function."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from probjax._checks import as_key, drop_trailing_ones, is_traced
from probjax._jaxpr import with_fast_convolutions
from probjax._promotion import standard_promotion
from probjax._pytree import Pytree, field, static
from probjax.data import count_rows
from probjax.nn import (
    Bayesian,
    Freezing,
    adapt,
    is_evaluating,
    is_trainable,
    learned_scales,
    mean_field_arrays,
    modules_of,
    separate_members,
    start_training,
    variables_of,
)
from probjax.training._objectives import ROW_WEIGHT, Context, Objective
from probjax.training._optimizer import Contract
from probjax.training._scales import ScaleState
from probjax.training._schedule_free import averaged_params, is_schedule_free, map_z
from probjax.training._trees import named, with_named


class TrainState(Pytree):
    """A model in training, taken apart so that it passes cheaply through ``jit`` and ``scan``.

    Attributes:
        params: The ``nnx.Param`` variables that the optimiser updates.
        frozen: The parameters that ``trainable`` left out, and their layers' batch statistics.
        others: The other variables, such as the statistics of batch normalisation.
        opt_state: The optimiser's state.
        step: How many steps have been taken.
        average: Where hidden layers are random, the moving average of the posterior's means.
        scale_state: What sizes the steps of a mean-field posterior's scales, if there is one.
    """

    params: nnx.State
    others: nnx.State
    opt_state: Any
    step: Array
    graphdef: Any = static()
    optimizer: optax.GradientTransformation = static()
    average: Any = field(default=None, kw_only=True)
    scale_state: Any = field(default=None, kw_only=True)
    frozen: Any = field(default=None, kw_only=True)
    contract: Any = static(default=None, kw_only=True)
    freezing: Any = static(default=Freezing(), kw_only=True)

    @classmethod
    def create(
        cls,
        model: Any,
        optimizer: optax.GradientTransformation,
        *,
        trainable: Any = None,
        params: Any = None,
    ) -> "TrainState":
        """The state before the first step, with a copy of ``model`` in training mode.

        Layers that are in evaluation mode while others are not count as frozen, and stay so.

        Args:
            model: As for ``fit``. It is left unchanged.
            optimizer: From Optax.
            trainable: Which parameters to train, as for ``fit``. By default all.
            params: As for ``fit``.
        """
        model = adapt(model, params, "TrainState.create")
        return cls._start(model, optimizer, Freezing.of(model, trainable, "TrainState.create"))

    @classmethod
    def _start(cls, model: nnx.Module, optimizer: Any, freezing: Freezing) -> "TrainState":
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError(
                "optimizer must be an Optax gradient transformation such as optax.adam(1e-3), "
                f"got {optimizer!r}"
            )
        model = nnx.clone(model)
        for block in modules_of(model, Bayesian):
            if block.deterministic is None and is_evaluating(block.mean_model()):
                block.eval()  # Its own flags now say what mode its layers came in.
        start_training(model)
        separate_members(model)
        frozen, params, others = _strongly_typed(_parted(model, freezing))
        if not jax.tree.leaves(params):
            raise ValueError(
                f"model must have an nnx.Param to train, got a {type(model).__name__} with none"
            )
        learned = set(named(params, learned_scales(model)))
        arrays = tuple(a for a in mean_field_arrays(model) if a.log_scale in learned)
        contract = Contract.of(optimizer, params, learned, {a.log_scale for a in arrays})
        opt_state = _strongly_typed(contract.init(optimizer, params))
        scales = ScaleState.create(arrays, params) if contract.hidden else None
        is_averaged = any(a.is_hidden for a in arrays) and not is_schedule_free(opt_state)
        average = jax.tree.map(jnp.copy, named(params, {a.loc for a in arrays if is_averaged}))
        parts = params, others, opt_state, jnp.int32(0), nnx.graphdef(model), optimizer
        further = {"average": average, "scale_state": scales, "contract": contract}
        return cls(*parts, **further, frozen=frozen, freezing=freezing)

    @property
    def model(self) -> Any:
        """A new module with the current values, in training mode.

        They differ from ``params`` where there is an ``average``, or a schedule-free optimiser.
        """
        return self._model_at(self._result)

    @property
    def _result(self) -> nnx.State:
        return with_named(averaged_params(self.params, self.opt_state), self.average)

    def _model_at(self, params: nnx.State) -> Any:
        return nnx.merge(self.graphdef, params, self.frozen or {}, self.others, copy=True)

    def __repr__(self) -> str:
        return f"TrainState(step={self.step})"


def for_evaluation(state: TrainState) -> Any:
    """A new module with the current values, in evaluation mode."""
    model = state.model
    model.eval()
    return model


def model_only(state: TrainState) -> TrainState:
    """``state`` with the same model, and without the memory that further steps would need."""
    return state._replace(params=state._result, opt_state=None, average=None, scale_state=None)


def extras_of(state: TrainState) -> dict[str, Any]:
    """The arrays that a run needs to go on, beside its model and its optimiser's state."""
    extras: dict[str, Any] = {}
    if state.scale_state is not None:
        extras["scales"] = state.scale_state.to_save()
    if state.average:
        extras["means"] = named(state.params, state.average)
    if is_schedule_free(state.opt_state):
        extras["params"] = state.params
    return extras


def with_model(
    state: TrainState, model: nnx.Module, opt_state: Any, step: int, extras: Any = None
) -> TrainState:
    """``state`` at another point of its run. Without ``extras``, the scales' moments start anew."""
    frozen, params, others = _parted(model, state.freezing)
    extras, scale_state = extras or {}, state.scale_state
    if "scales" in extras:
        scale_state = scale_state._replace(**extras["scales"])
    return state._replace(
        params=with_named(extras.get("params", params), extras.get("means")),
        average=named(params, state.average or ()),
        frozen=frozen,
        others=others,
        opt_state=opt_state,
        step=jnp.int32(step),
        scale_state=scale_state,
    )


@standard_promotion
def train_step(
    state: TrainState,
    batch: Any,
    *,
    objective: Objective,
    key: Array,
    dataset_size: ArrayLike,
    weight: ArrayLike = 1.0,
) -> tuple[TrainState, dict[str, Array]]:
    """One optimiser step on a batch, as a pure function for a training loop of your own.

    Args:
        state: From ``TrainState.create`` or an earlier step.
        batch: What the objective takes: arrays with one row for each example.
        objective: Such as ``elbo(likelihood)``.
        key: The step number is folded into it, so one key serves a whole run.
        dataset_size: The number of rows in the whole data set.
        weight: Scales the gradient and the change in batch statistics. ``fit`` gives a short batch
            its share of a full one. If the loss sets the optimiser's step size, it scales that.

    Returns:
        The new state, and the batch means of ``"loss"`` and the other metrics.
    """
    key = jax.random.fold_in(as_key(key, "train_step"), state.step)
    context = Context(dataset_size=dataset_size, step=state.step)

    def weighted_loss(params: nnx.State) -> tuple[Array, tuple[dict[str, Array], nnx.State]]:
        model = state._model_at(params)
        state.freezing.set_on(model)
        metrics = evaluate(objective, model, batch, key, context)
        # A batch of nothing but padding has no statistics.
        share = weight * (metrics[ROW_WEIGHT] != 0) if ROW_WEIGHT in metrics else weight
        return metrics["loss"] * weight, (metrics, _carried(state.others, model, share))

    gradient = jax.grad(weighted_loss, has_aux=True)
    if is_traced(state.step):
        gradient = with_fast_convolutions(gradient)
    grads, (metrics, others) = gradient(state.params)

    def loss(params: nnx.State) -> Array:
        return weighted_loss(params)[1][0]["loss"]

    updates, opt_state = (state.contract or Contract()).update(
        state.optimizer, grads, state.opt_state, state.params, metrics["loss"], loss, weight
    )
    updates = _after(metrics["loss"], updates)
    params, scale_state = optax.apply_updates(state.params, updates), state.scale_state
    if scale_state is not None:
        updated = nnx.merge_state(params, state.frozen)
        moved, scale_state = scale_state.step(state.params, grads, updates, updated, context)
        params = with_named(params, moved)
        opt_state = map_z(lambda name, z: moved[name].astype(z.dtype), moved, opt_state)
    changes = {"params": params, "others": others, "opt_state": opt_state}
    if state.average:
        changes["average"] = _moving_average(state.average, params, state.step)
    return state._replace(**changes, scale_state=scale_state, step=state.step + 1), metrics


def evaluate(
    objective: Objective, model: Any, batch: Any, key: Array, context: Context
) -> dict[str, Array]:
    """The batch means of an objective's metrics and of its ``"loss"``."""
    result = objective(model, batch, key=key, context=context)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise TypeError(
            f"objective must return (loss, dictionary of metrics), got {jax.tree.structure(result)}"
        )
    loss, metrics = result
    shape = drop_trailing_ones(jnp.shape(loss))
    if shape and shape != (rows := count_rows(batch, "batch"),):
        raise ValueError(
            f"objective must return a scalar loss or one for each of the {rows} rows, got shape "
            f"{jnp.shape(loss)}. Sum over the other axes, and check that outputs and targets have "
            "the same shape"
        )
    return {
        name: jnp.mean(value, dtype=jnp.result_type(value, jnp.float32))
        for name, value in {**metrics, "loss": loss}.items()
    }


def _after(loss: Array, updates: nnx.State) -> nnx.State:
    """``updates``, made to depend on the ``loss``.

    XLA updates a parameter in place only if all that reads it must come first. Nothing else waits
    for the value of a KL or a penalty, so each array that it reads would be copied at every step.
    """
    return jax.tree.map(lambda u: jnp.where(loss > jnp.inf, 0, u), updates)


def _moving_average(average: dict[str, Array], params: nnx.State, step: Array) -> dict[str, Array]:
    """Polyak averaging, over so few of the steps that it hardly lags behind them.

    A draw of the weights shifts a whole batch at once, so the means jitter far more than a plain
    network's weights, and the last iterate may be a point of accuracy worse than its neighbours.
    """
    kept = 1 - 1 / jnp.clip(step / 50, 1, 100)
    return jax.tree.map(lambda old, x: x + kept * (old - x), average, named(params, average))


def _strongly_typed(tree: Any) -> Any:
    """A weak type would turn strong in the first step, and the second would compile again."""
    return jax.tree.map(lambda x: jnp.asarray(x, jax.typeof(x).dtype), tree)


def _parted(model: nnx.Module, freezing: Freezing) -> tuple[nnx.State, ...]:
    """The frozen variables, the trained ones, and the others."""
    return nnx.state(model, lambda p, _: p in freezing.paths, lambda _, v: is_trainable(v), ...)


def _carried(old: nnx.State, model: nnx.Module, weight: ArrayLike) -> nnx.State:
    """The model's values for the variables of ``old``, in their types, as a loop needs."""
    new = variables_of(model)

    def carry(path: tuple[Any, ...], variable: Any) -> Any:
        def update(before: Array, after: Array) -> Array:
            if isinstance(variable, nnx.BatchStat) and jnp.issubdtype(before.dtype, jnp.inexact):
                after += (after - before) * (jnp.asarray(weight) - 1)
            return jnp.asarray(after, before.dtype)

        if len(jax.tree.leaves(variable)) != len(jax.tree.leaves(new[path])):
            return variable  # `sow` appends: a log, not state.
        return jax.tree.map(update, variable, new[path])

    return nnx.map_state(carry, old)
