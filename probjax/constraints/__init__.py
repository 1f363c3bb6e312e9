"""Sets that parameters and values live in.

>>> import jax.numpy as jnp
>>> positive.check(jnp.array([1.0, 0.0, jnp.nan])).tolist()
[True, False, False]
"""

from probjax.constraints._combinators import (
    _Independent,
    _Joined,
    cat,
    entrywise,
    independent,
    stack,
)
from probjax.constraints._constraint import Constraint, check_constraint_type, dependent
from probjax.constraints._layout import Layout, concatenated, stacked
from probjax.constraints._matrices import (
    corr_cholesky,
    invertible_lower,
    invertible_upper,
    lower_cholesky,
    lower_triangular,
    positive_definite,
)
from probjax.constraints._scalars import _Interval as _Interval
from probjax.constraints._scalars import (
    boolean,
    extended_real,
    greater_than,
    greater_than_eq,
    half_open_interval,
    integer,
    integer_greater_than,
    integer_greater_than_eq,
    integer_half_open_interval,
    integer_interval,
    integer_less_than,
    integer_less_than_eq,
    integer_open_interval,
    interval,
    less_than,
    less_than_eq,
    nonnegative,
    nonnegative_integer,
    nonzero,
    open_interval,
    positive,
    positive_integer,
    real,
    unit_interval,
)
from probjax.constraints._vectors import _Simplex as _Simplex
from probjax.constraints._vectors import (
    log_weights,
    multinomial,
    one_hot,
    ordered,
    permutation,
    real_vector,
    simplex,
    sphere,
    weights,
)

__all__ = [
    "Constraint",
    "boolean",
    "cat",
    "corr_cholesky",
    "dependent",
    "extended_real",
    "greater_than",
    "greater_than_eq",
    "half_open_interval",
    "independent",
    "integer",
    "integer_greater_than",
    "integer_greater_than_eq",
    "integer_half_open_interval",
    "integer_interval",
    "integer_less_than",
    "integer_less_than_eq",
    "integer_open_interval",
    "interval",
    "less_than",
    "less_than_eq",
    "log_weights",
    "lower_cholesky",
    "lower_triangular",
    "multinomial",
    "nonnegative",
    "nonnegative_integer",
    "nonzero",
    "one_hot",
    "open_interval",
    "ordered",
    "permutation",
    "positive",
    "positive_definite",
    "positive_integer",
    "real",
    "real_vector",
    "simplex",
    "sphere",
    "stack",
    "unit_interval",
    "weights",
]
