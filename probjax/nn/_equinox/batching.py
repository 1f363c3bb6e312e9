"""Finds out whether a model is written for one example, as is Equinox's custom, or for a batch."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probjax._checks import is_key
from probjax._jaxpr import partition
from probjax.nn._network.by_shapes import once_for_each_shape
from probjax.nn._network.rerun import has_rows


@once_for_each_shape
def takes_batches(model: Any, inputs: Any) -> bool:
    """For a ``model`` that can ``_run`` either way."""
    (weights, structure), (batch, merge) = jax.tree.flatten(model), partition(inputs, _is_array)
    # With a number of rows that divides no other size, shapes do not fit by chance.
    sizes = [*(n for x in weights for n in x.shape), *(n for x in batch for n in x.shape[1:])]
    rows = next(n for n in itertools.count(3) if all(size % n for size in sizes if size))
    weights = [_shaped(x, x.shape) for x in weights]
    batch = [_shaped(x, (rows, *x.shape[1:]) if x.ndim else ()) for x in batch]

    def run(batched: bool, weights: Any, batch: Any) -> list[jax.Array]:
        model = jax.tree.unflatten(structure, weights)
        model.eval()
        output = jax.tree.leaves(model._run(merge(batch), jax.random.key(0), batched)[0])
        return [y for y in output if has_rows(y) and len(y) == rows]

    shapes, errors = {}, {}
    for batched in False, True:
        try:
            shapes[batched] = jax.eval_shape(functools.partial(run, batched), weights, batch)
        except Exception as error:  # Whatever a model raises for an input of the wrong rank.
            errors[batched] = error
    if not shapes.get(True):
        if False in errors:
            errors[False].add_note(
                "This is from calling the Equinox model on one row of its input. On a whole batch "
                f"it {f'raises {errors[True]!r}' if True in errors else 'gives no row for each'}."
            )
            raise errors[False]
        return False
    if False in errors:
        return True
    if not _agree(lambda *args: (run(False, *args), run(True, *args)), weights, batch):
        raise ValueError(
            "an Equinox model must be for one example or for a batch, but on rows shaped "
            f"{[x.shape[1:] for x in batch]} this one runs as either, with different results. "
            "Say which, with pj.nn.as_nnx(model, batched=False) or batched=True"
        )
    return shapes[False] != shapes[True]  # It reshapes one example to a batch of one.


def _agree(both_ways: Any, *shapes: Any) -> bool:
    """Whether two lists of outputs are equal for random arguments, also while JAX is tracing."""
    rng = np.random.default_rng(0)

    def random(x: jax.ShapeDtypeStruct) -> Any:
        if is_key(x):
            with jax.ensure_compile_time_eval():
                return jax.random.split(jax.random.key(0), x.shape)
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return np.asarray(rng.integers(2, size=x.shape), x.dtype)
        return np.asarray(rng.normal(size=x.shape) / max(x.size, 1) ** 0.25, x.dtype)

    args = jax.tree.map(random, shapes)
    with jax.default_matmul_precision("highest"):
        results = jax.jit(both_ways).lower(*args).compile()(*args)
    a, b = (np.concatenate([np.asarray(y, float).ravel() for y in ys]) for ys in results)
    slack = 0.02 * np.abs(a).max(initial=0, where=np.isfinite(a))  # Enough for bfloat16.
    return a.shape == b.shape and np.allclose(a, b, 0, slack, equal_nan=True)


def _shaped(x: Any, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(shape, dtype)


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray)
