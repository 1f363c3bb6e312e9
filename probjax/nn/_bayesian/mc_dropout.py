"""Monte Carlo dropout: a model whose dropout stays on when it predicts."""

import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import jax
from flax import linen, nnx
from jax import Array

from probjax._checks import as_key
from probjax._jaxpr import dependencies, partition, row_sizes
from probjax._promotion import standard_promotion, standard_promotion_in_methods
from probjax.losses import Losses, is_per_dataset
from probjax.nn._bayesian.ensemble import Ensemble
from probjax.nn._bayesian.module import Bayesian
from probjax.nn._equinox.mirror import Mirror
from probjax.nn._layers.deferred import check_built
from probjax.nn._layers.wrapper import Wrapper
from probjax.nn._network.adapters import Applied, LinenModel, adapt
from probjax.nn._network.by_shapes import once_for_each_shape
from probjax.nn._network.collect import call_layer
from probjax.nn._network.modes import ignoring_mode_arguments, intercepting, is_evaluating
from probjax.nn._network.parents import as_parent
from probjax.nn._network.reports import report
from probjax.nn._network.rerun import has_rows
from probjax.nn._network.signature import mode_arguments, open_parameters, takes_key
from probjax.nn._network.state import call_on_copy, holds, modules_of, seeded


@standard_promotion
def mc_dropout(model: Any, *, params: Any = None) -> Any:
    """Monte Carlo (MC) dropout (Gal and Ghahramani 2016): keeps dropout on when predicting.

    All else, such as batch normalization, is then in evaluation mode. In ``predict`` a draw applies
    the same masks to every row, so it is one function. In ``fit`` each row has its own.

    >>> import jax.numpy as jnp
    >>> import probjax as pj
    >>> model = mc_dropout(nnx.Dropout(0.5))
    >>> draws = pj.sample_outputs(model, jnp.ones((3, 1)), key=jax.random.key(0))
    >>> jnp.unique(draws).tolist()
    [0.0, 2.0]

    Args:
        model: As for ``predict``, with dropout or attention layers of NNX, Linen or Equinox; or a
            function that takes a ``key`` and a mode such as ``train``. It is left unchanged.
        params: As for ``bayesianize``, with a Linen module or a function.

    Returns:
        A stochastic module with a copy of the model at ``module``, or an ``Ensemble`` of those.

    Raises:
        ValueError: If the model has no dropout. That of a Linen module shows in the first call.
    """
    model = adapt(model, params, "mc_dropout")
    check_built(model, "mc_dropout")
    if isinstance(model, Ensemble):
        return Ensemble(map(mc_dropout, model), vectorize=model.vectorize)
    if not _may_have_dropout(model):
        raise ValueError(
            "mc_dropout: model must have a dropout or attention layer with a rate above 0, "
            f"got a {type(model).__name__} with none"
        )
    return nnx.clone(model) if isinstance(model, MCDropout) else MCDropout(nnx.clone(model))


@standard_promotion_in_methods
class MCDropout(Wrapper):
    """A model whose dropout is on in evaluation mode too. Made by ``mc_dropout``.

    Attributes:
        module: The model, whose own dropout is off in evaluation mode as usual.
        use_mean: Whether a call leaves dropout off, as with ``predict(method="mean")``.
        share_masks: Whether all rows of a call in evaluation mode meet the same masks, as they do
            in ``predict``. A loss is less noisy if they do not.
    """

    def __init__(self, module: Any) -> None:
        super().__init__(module, "mc_dropout")
        # Calls are as in evaluation until `train()`, and the layers keep any modes of their own.
        self.deterministic: bool | None = is_evaluating(module) or None
        self.use_mean = self.share_masks = False

    def __call__(self, *args: Any, key: Array, **kwargs: Any) -> tuple[Any, Losses]:
        key, inputs = as_key(key, "a model with MC dropout"), (args, kwargs)
        is_drawing = self.deterministic is not False and not self.use_mean
        is_shared = is_drawing and _can_share_masks(self, inputs) and self.share_masks
        run = self._run_by_row if is_shared else self._run
        output, losses = run(inputs, key, is_drawing)
        return output, report(losses, self)

    def _run(self, inputs: Any, key: Array, keeps_dropout: bool) -> tuple[Any, Losses]:
        model = nnx.merge(*nnx.split(self.module))  # New layers, with the same variables.
        if self.deterministic is None:
            model.eval()
        if keeps_dropout:
            _switch_on(model)
        stream_key, argument_key, key = jax.random.split(key, 3)
        args, kwargs = inputs
        kwargs = kwargs | mode_arguments(model, args, kwargs, self.deterministic is not False)
        if "rngs" in open_parameters(model, args, kwargs):
            kwargs["rngs"] = nnx.Rngs(argument_key)
        in_linen = intercepting(_switch_on_in_linen, "dropout") if keeps_dropout else nullcontext()
        with seeded(model, stream_key) as model, in_linen, as_parent(self):
            return call_layer(model, args, key, **kwargs)

    def _run_by_row(self, inputs: Any, key: Array, keeps_dropout: bool) -> tuple[Any, Losses]:
        """Each row as a batch of one, with the same key, and so the same masks on any axes."""
        arrays, merge = partition(inputs, has_rows)

        def one(row: list[Array]) -> tuple[Any, Losses]:
            return nnx.clone(self)._run(merge(x[None] for x in row), key, keeps_dropout)

        output, losses = jax.vmap(one)(arrays)
        for name, loss in losses.items():
            losses[name] = loss[0] if is_per_dataset(name) or loss.ndim == 1 else loss[:, 0]
        return jax.tree.map(lambda y: y[:, 0], output), losses


@once_for_each_shape
def _can_share_masks(model: MCDropout, inputs: Any) -> bool:
    """Whether each row's output comes from that row alone. Raises if there are no masks."""
    arrays, merge = partition(inputs, has_rows)

    def run(key: Array, arrays: list[Array], keeps_dropout: bool) -> Any:
        results, updates = call_on_copy(MCDropout._run, model, merge(arrays), key, keeps_dropout)
        return *results, updates

    trace = jax.make_jaxpr(functools.partial(run, keeps_dropout=True), return_shape=True)
    jaxpr, (output, _, updates) = trace(jax.random.key(0), arrays)
    if 0 not in dependencies(jaxpr, range(len(jax.tree.leaves(output))))[0]:
        raise ValueError(
            "mc_dropout: model must call a dropout or attention layer with a rate above 0, in "
            "evaluation mode too, but its output depends on none. In place of `if train:` around "
            "the layer, pass it `deterministic=not train`"
        )
    plain = functools.partial(run, jax.random.key(0), keeps_dropout=False)
    return not updates and row_sizes(plain, arrays) is not None


def _is_dropout(layer: Any) -> bool:
    if isinstance(layer, nnx.Dropout):
        return layer.rate > 0
    if isinstance(layer, nnx.MultiHeadAttention):
        return layer.dropout_rate > 0
    if isinstance(layer, Mirror) and layer.mirrors("Dropout"):
        return isinstance(rate := vars(layer)["p"], nnx.Variable) or rate > 0
    return isinstance(layer, Applied) and takes_key(layer) and hasattr(layer, "deterministic")


def _may_have_dropout(model: nnx.Module) -> bool:
    blocks = (block.mean_model() for block in modules_of(model, Bayesian))
    is_found = holds(model, LinenModel) or any(map(_is_dropout, modules_of(model, nnx.Module)))
    return is_found or any(map(_may_have_dropout, blocks))


def _switch_on(model: nnx.Module) -> None:
    layers: list[Any] = modules_of(model, nnx.Module)
    for layer in filter(_is_dropout, layers):
        if isinstance(layer, Mirror):
            layer._class = ignoring_mode_arguments(layer._class)
        else:
            layer.__class__ = ignoring_mode_arguments(layer.__class__)
        layer.deterministic = False
        if getattr(layer, "rngs", ...) is None:
            layer.rngs = nnx.data(nnx.RngStream(0, tag="dropout"))  # Each call seeds it anew.
    for block in modules_of(model, Bayesian):
        block._edit(_switch_on)


def _switch_on_in_linen(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Linen makes its layers during a call, so that is where they can be changed."""
    layer = context.module
    is_dropout = isinstance(layer, linen.Dropout | linen.MultiHeadDotProductAttention)
    if not (is_dropout and context.method_name == "__call__"):
        return call(*args, **kwargs)
    given = inspect.signature(context.orig_method).bind(*args, **kwargs)
    given.arguments.pop("deterministic", None)
    object.__setattr__(layer, "deterministic", False)  # It is this call's own copy.
    return call(*given.args, **given.kwargs)
