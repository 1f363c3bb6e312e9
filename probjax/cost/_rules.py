"""The cost of each primitive that holds no jaxpr, from the shapes of its operands and results."""

import functools
from collections.abc import Callable, Mapping
from math import prod
from typing import Any, NamedTuple

from probjax._jaxpr import ARITHMETIC, internals, names
from probjax.cost._tracing import Size


class Operation(NamedTuple):
    """An equation, with its sizes as integers or expressions."""

    inputs: list[tuple[Size, ...]]
    outputs: list[tuple[Size, ...]]
    params: Mapping[str, Any]

    @property
    def size(self) -> Size:
        """The number of elements in the first result."""
        return prod(self.outputs[0])


def largest(*sizes: Size) -> Size:
    """The greatest of some integers or expressions."""
    if all(isinstance(size, int) for size in sizes):
        return max(sizes)
    import sympy

    return sympy.Max(*sizes)


def _log2(n: Size) -> Size:
    """Rounded up."""
    if isinstance(n, int):
        return max(n - 1, 0).bit_length()
    import sympy

    return sympy.ceiling(sympy.log(n, 2))


def _product(op: Operation) -> Size:
    (contracted, _), _ = op.params["dimension_numbers"]
    return 2 * op.size * prod(op.inputs[0][axis] for axis in contracted)


def _ragged_product(op: Operation) -> Size:
    axes = op.params["ragged_dot_dimension_numbers"]
    (_, contracted), (_, batch) = axes.dot_dimension_numbers
    paired = {*contracted, *batch, *axes.rhs_group_dimensions}
    return 2 * prod(op.inputs[0]) * prod(n for i, n in enumerate(op.inputs[1]) if i not in paired)


def _convolution(op: Operation) -> Size:
    _, *summed = op.params["dimension_numbers"].rhs_spec
    count = 2 * op.size * prod(op.inputs[1][axis] for axis in summed)
    # A transposed convolution, as in the gradient of a strided one, spreads its input among zeros.
    holes = prod(op.params["lhs_dilation"])
    return count if holes == 1 else count // holes


def _windows(op: Operation, shape: tuple[Size, ...]) -> Size:
    return prod(shape) * prod(op.params["window_dimensions"])


def _fft(op: Operation) -> Size:
    """Cooley and Tukey's ``5 n log2 n``, and half of it for real data."""
    axes, shapes = len(op.params["fft_lengths"]), (op.inputs[0], op.outputs[0])
    kind = op.params["fft_type"].name
    shape = shapes[kind == "IRFFT"]
    count = 5 * prod(shape) * _log2(prod(shape[len(shape) - axes :]))
    return count // 2 if "RFFT" in kind else count


def _factorisation(count: Callable[[Size, Size], Size], op: Operation) -> Size:
    """From the ``count`` for one matrix, given its longer side and its shorter."""
    *batch, rows, columns = op.inputs[0]
    longer = largest(rows, columns)
    return prod(batch) * count(longer, rows + columns - longer)


def _svd(op: Operation) -> Size:
    if op.params["compute_uv"]:
        return _factorisation(lambda m, n: 14 * m * n**2 + 8 * n**3, op)
    return _factorisation(lambda m, n: (12 * m * n**2 - 4 * n**3) // 3, op)


def _each(text: str, rule: Callable[[Operation], Size]) -> dict[str, Callable[[Operation], Size]]:
    return dict.fromkeys(names(text), rule)


def _matrices(text: str, count: Callable[[Size, Size], Size]) -> dict[str, Any]:
    return _each(text, functools.partial(_factorisation, count))


_ELEMENTWISE = "conj eq_to le_to lt_to igamma_grad_a random_gamma random_gamma_grad"
_REDUCTIONS = """
    approx_top_k argmax argmin cumlogsumexp cummax cummin cumprod cumsum pmax pmin psum
    psum_invariant reduce_max reduce_min reduce_prod reduce_scatter reduce_sum top_k
"""
_MOVEMENTS = """
    all_gather all_to_all bitcast_convert_type broadcast_in_dim complex concatenate
    convert_element_type dynamic_slice dynamic_update_slice gather imag iota pad ppermute
    probjax_boundary real reduce_precision reshape rev rng_uniform select_n slice split squeeze
    stack stop_gradient tile transpose unstack
"""

# These count for every dtype.
PRODUCTS = {
    "dot_general": _product,
    "ragged_dot_general": _ragged_product,
    "conv_general_dilated": _convolution,
}

RULES: dict[str, Callable[[Operation], Size]] = {
    **PRODUCTS,
    **dict.fromkeys(names(_MOVEMENTS) | internals.BOOKKEEPING, lambda op: 0),
    **dict.fromkeys(names(_ELEMENTWISE) | ARITHMETIC, lambda op: op.size),
    **_each("clamp fma fmuladd one_minus_square", lambda op: 2 * op.size),
    **_each(_REDUCTIONS, lambda op: sum(map(prod, op.inputs))),
    **_each(
        "reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add",
        lambda op: _windows(op, op.outputs[0]),
    ),
    "addupdate": lambda op: prod(op.inputs[1]),
    "polynomial": lambda op: 2 * (len(op.inputs) - 2) * op.size,
    "select_and_scatter_add": lambda op: _windows(op, op.inputs[0]) + prod(op.inputs[0]),
    "sort": lambda op: prod(op.inputs[0]) * _log2(op.inputs[0][op.params["dimension"]]),
    "fft": _fft,
    **_each("triangular_solve symmetric_product", lambda op: op.inputs[0][-1] * op.size),
    "cholesky_update": lambda op: 3 * op.size,
    "tridiagonal_solve": lambda op: 8 * op.size,
    # The textbook leading terms. Those of the iterative methods, from `eigh` on, are typical ones.
    **_matrices("cholesky", lambda m, n: n**3 // 3),
    **_matrices("lu", lambda m, n: (3 * m * n**2 - n**3) // 3),
    **_matrices("geqrf geqp3 householder_product", lambda m, n: (6 * m * n**2 - 2 * n**3) // 3),
    **_matrices("qr", lambda m, n: (12 * m * n**2 - 4 * n**3) // 3),
    **_matrices("tridiagonal", lambda m, n: 4 * n**3 // 3),
    **_matrices("hessenberg", lambda m, n: 10 * n**3 // 3),
    **_matrices("eigh", lambda m, n: 9 * n**3),
    **_matrices("eig schur", lambda m, n: 25 * n**3),
    "svd": _svd,
}
