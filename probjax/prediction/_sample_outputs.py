"""Joint draws of a model's output: functions from the posterior."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from probjax._checks import as_key, check_count
from probjax._promotion import standard_promotion
from probjax.data import as_arrays
from probjax.nn import adapt
from probjax.prediction._outputs import OutputSampler
from probjax.prediction._padding import join_rows

_NAME = "sample_outputs"


@standard_promotion
def sample_outputs(
    model: Any,
    x: Any,
    *,
    key: Array,
    num_samples: int = 32,
    batch_size: int = 1024,
    mesh: Mesh | None = None,
    params: Any = None,
) -> Any:
    """Function draws from the posterior, as for Thompson sampling or joint predictive scores.

    Each draw is one function: the same key gives the same weights for all rows, in one call or in
    several. It runs in evaluation mode, works under ``jit`` and is differentiable in ``x``.

    >>> from flax import nnx
    >>> import probjax as pj
    >>> model = pj.nn.bayesianize(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    >>> sample_outputs(model, jnp.ones((5, 3)), key=jax.random.key(0), num_samples=8).shape
    (8, 5, 2)

    Args:
        model: As for ``predict``. Members of an ensemble or a sample set take turns, in a random
            order. With fewer draws than members, each draw is of a random one.
        x: An array or a pytree of arrays, with one row for each example.
        key: Decides the draws.
        num_samples: How many.
        batch_size, mesh: As for ``predict``.
        params: As for ``bayesianize``, with a Linen module or a function.

    Returns:
        The model's output, before any likelihood, shaped ``(num_samples, rows, ...)``.
    """
    model = adapt(model, params, _NAME)
    check_count(batch_size, "batch_size", _NAME)
    key = as_key(key, _NAME)
    sampler = OutputSampler(model, key, "sample", num_samples, True, _NAME, all_members=False)
    x, rows = as_arrays(x, "x")
    sampler.spread_over(mesh, x)
    batches = sampler.by_batch(x, batch_size)
    return join_rows([_in_turns(y, key, sampler.members, num_samples) for y in batches], rows, 1)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _in_turns(outputs: Any, key: Array, members: int, count: int) -> Any:
    """``count`` of the draws, from the members in turn."""
    turns = jnp.arange(count)
    order = jax.random.permutation(key, members)[turns % members]

    def chosen(draws: Array) -> Array:
        each = len(draws) // members  # Just one, of a model that draws nothing.
        return draws[order * each + turns // members % each]

    return jax.tree.map(chosen, outputs)
