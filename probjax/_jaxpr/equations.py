"""What every walk over a jaxpr needs."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from jax.extend import core

from probjax._jaxpr.jax_internals import names

# Elementwise operations that count as one each.
ARITHMETIC = names(
    "abs acos acosh acospi add add_any asin asinh asinpi atan atan2 atan2pi atanh atanpi "
    "bessel_i0e bessel_i1e cbrt ceil cos cosh cospi digamma div eq erf erf_inv erfc exp exp2 "
    "exp2m1 expm1 floor ge gt igamma igammac integer_pow is_finite le lgamma log log1p log2 log2p1 "
    "logistic lt max min mul ne neg nextafter polygamma pow regularized_incomplete_beta rem round "
    "rsqrt sign sin sinh sinpi sqrt square sub tan tanh tanpi zeta"
)


def read(env: Mapping[Any, Any], atom: Any) -> Any:
    """The value of a variable or a literal."""
    return atom.val if isinstance(atom, core.Literal) else env[atom]


def variables(atoms: Iterable[Any]) -> list[Any]:
    """``atoms`` without the literals, which cannot be hashed."""
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def bodies(eqn: core.JaxprEqn) -> list[Any]:
    """The jaxprs among the parameters of an equation."""
    values = (v for p in eqn.params.values() for v in (p if isinstance(p, tuple) else (p,)))
    return [value for value in values if isinstance(value, core.Jaxpr | core.ClosedJaxpr)]


def walk(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    """All the equations of a jaxpr, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for body in bodies(eqn):
            yield from walk(body)


def is_position(axis: Any) -> bool:
    """Whether an axis is one of an array's own, and not a named one."""
    return isinstance(axis, int | np.integer)
