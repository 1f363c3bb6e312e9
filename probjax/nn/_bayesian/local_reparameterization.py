"""The local reparameterisation trick (Kingma, Salimans and Welling 2015), as a jaxpr rewrite.

For independent normal weights, each row of ``x @ W`` is normal with mean ``x @ loc`` and variance
``x² @ scale²``. Drawing that instead of ``W`` gives every example noise of its own, which makes the
gradient much less noisy. It is the same model only if an example meets ``W`` once: so the product
must be the weight's single use, of two matrices, with one row for each example.
"""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.extend.core import primitives

from probjax import samplers
from probjax._jaxpr import Traced, partition, read, run, variables
from probjax.distributions import Normal, safe_sqrt


def call_with_local_noise(
    f: Callable[[dict[str, Array], Any], Any],
    draws: dict[str, Array],
    posterior: Mapping[str, Normal],
    inputs: Any,
    key: Array,
) -> Any:
    """``f(draws, inputs)``, with noise per example in place of each draw that allows it.

    The examples are the rows of the first array in ``inputs``.
    """
    arrays, merge = partition(inputs, lambda x: isinstance(x, Array | np.ndarray))
    if not arrays or not arrays[0].ndim:
        return f(draws, inputs)
    traced = Traced.of(lambda draws, arrays: f(draws, merge(arrays)), draws, arrays)
    env = traced.captured | dict(zip(traced.invars, jax.tree.leaves((draws, arrays)), strict=True))
    moments = {
        var: (posterior[name].loc.astype(draws[name].dtype), posterior[name].scale)
        for var, name in zip(traced.invars, sorted(draws), strict=False)
    }
    from_examples, num_examples = set(traced.invars[len(draws) :]), arrays[0].shape[0]
    reads = [atom for eqn in traced.eqns for atom in eqn.invars] + jax.tree.leaves(traced.outputs)
    uses = collections.Counter(variables(reads))
    for i, eqn in enumerate(traced.eqns):
        args, inputs = [read(env, atom) for atom in eqn.invars], variables(eqn.invars)
        weight = next((v for v in inputs if v in moments and uses[v] == 1), None)
        if from_examples.intersection(inputs):
            from_examples.update(eqn.outvars)
            if weight is not None and _has_row_per_example(eqn, weight, num_examples):
                side, noise_key = eqn.invars.index(weight), jax.random.fold_in(key, i)
                env[eqn.outvars[0]] = _noisy_product(eqn, args, side, *moments[weight], noise_key)
                continue
        elif weight is not None and _is_transparent(eqn):
            loc, scale = moments[weight]
            moments[eqn.outvars[0]] = run(eqn, [loc])[0], run(eqn, [scale])[0]
        env.update(zip(eqn.outvars, run(eqn, args), strict=True))
    return jax.tree.map(lambda atom: read(env, atom), traced.outputs)


def _is_transparent(eqn: core.JaxprEqn) -> bool:
    """Whether a weight may take this step on its way to the product: it keeps loc and scale."""
    if eqn.primitive is primitives.convert_element_type_p:
        return jnp.issubdtype(eqn.params["new_dtype"], jnp.floating)
    return eqn.primitive is primitives.transpose_p


def _has_row_per_example(eqn: Any, weight: Any, num_examples: int) -> bool:
    if eqn.primitive is not primitives.dot_general_p:
        return False
    contracted, batched = eqn.params["dimension_numbers"]
    shapes = [atom.aval.shape for atom in eqn.invars]
    if batched[0] or len(contracted[0]) != 1 or any(len(shape) != 2 for shape in shapes):
        return False
    other = 1 - eqn.invars.index(weight)
    return shapes[other][1 - contracted[other][0]] == num_examples


def _noisy_product(
    eqn: core.JaxprEqn, args: list[Array], side: int, loc: Array, scale: Array, key: Array
) -> Array:
    def ordered(x: Array, weight: Array) -> tuple[Array, Array]:
        return (x, weight) if side else (weight, x)

    x = args[1 - side]
    (mean,) = run(eqn, ordered(x, loc))
    dtype = jnp.promote_types(mean.dtype, jnp.float32)
    squares = ordered(x.astype(dtype) ** 2, scale.astype(dtype) ** 2)
    variance = lax.dot_general(*squares, eqn.params["dimension_numbers"], eqn.params["precision"])
    stddev = safe_sqrt(variance)  # A row of zeros has no variance.
    return (mean + stddev * samplers.normal(key, mean.shape, dtype)).astype(mean.dtype)
