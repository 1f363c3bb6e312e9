"""Keeps convolutions fast on a CPU.

XLA's fast CPU kernels take one order of axes. It transposes other convolutions into that order only
at the top level of a program: in a loop they run element by element, many times slower. The
derivatives of every convolution have another order. And where an image is smaller than the kernel,
as in a ResNet's last stage for up to 64 pixels, XLA swaps the two, which is as slow anywhere.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim
from jax.extend import core

from probjax._jaxpr.jax_internals import bind
from probjax._jaxpr.logarithms import opaque
from probjax._jaxpr.rewriting import call_rewritten

_F = TypeVar("_F", bound=Callable[..., Any])
_SLOWDOWN = 20  # Of each multiplication in a swapped convolution, which needs fewer of them.


def with_fast_convolutions(f: _F) -> _F:
    """``f``, a function of trees of arrays, with all its convolutions in the fast order."""
    if jax.default_backend() != "cpu":
        return f

    def rewritten(*args: Any) -> Any:
        return call_rewritten(f, args, _is_slow, lambda eqn: [_reordered(eqn)])

    return cast(_F, rewritten)


def _is_slow(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive is not lax.conv_general_dilated_p or eqn.params.get("out_sharding"):
        return False
    given = eqn.params["dimension_numbers"]
    return given != _fast_order(len(given.out_spec)) or _has_small_image(eqn)


def _has_small_image(eqn: core.JaxprEqn) -> bool:
    operands: Any = zip(eqn.invars, eqn.params["dimension_numbers"], strict=False)
    image, kernel = (math.prod(x.aval.shape[i] for i in spec[2:]) for x, spec in operands)
    return not is_symbolic_dim(image * kernel) and image < kernel < _SLOWDOWN * image


def _fast_order(ndim: int) -> lax.ConvDimensionNumbers:
    """Such as NHWC, HWIO and NHWC."""
    images = (0, ndim - 1, *range(1, ndim - 1))
    return lax.ConvDimensionNumbers(images, (ndim - 1, ndim - 2, *range(ndim - 2)), images)


def _reordered(eqn: core.JaxprEqn) -> core.JaxprEqn:
    """One equation that takes the place of a convolution."""
    given = eqn.params["dimension_numbers"]
    fast = _fast_order(len(given.out_spec))

    def move(x: Array, source: Any, destination: Any) -> Array:
        return lax.transpose(x, np.take(source, np.argsort(destination)))

    @jax.jit
    def convolve(lhs: Array, rhs: Array) -> Array:
        lhs, rhs = map(move, (lhs, rhs), given, fast)
        params: Any = eqn.params | {"dimension_numbers": fast}
        if _has_small_image(eqn):  # Once padded it is large enough.
            axes = zip(params["padding"], params["lhs_dilation"], strict=True)
            widths = [(0, 0, 0), *((low, high, n - 1) for (low, high), n in axes), (0, 0, 0)]
            lhs, rank = opaque(lax.pad(lhs, np.zeros((), lhs.dtype), widths)), lhs.ndim - 2
            params |= {"padding": ((0, 0),) * rank, "lhs_dilation": (1,) * rank}
        (result,) = bind(eqn.primitive, (lhs, rhs), params)
        return move(result, fast.out_spec, given.out_spec)

    with eqn.ctx.manager, jax.disable_jit(False):
        (call,) = jax.make_jaxpr(convolve)(*(atom.aval for atom in eqn.invars)).eqns
    return eqn.replace(primitive=call.primitive, params=call.params)
