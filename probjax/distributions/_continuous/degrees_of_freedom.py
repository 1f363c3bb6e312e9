"""The base of Student's families, which are normal at infinite degrees of freedom."""

import math

import jax.numpy as jnp
from jax import Array

from probjax.constraints import IntervalSet
from probjax.distributions._base import Distribution, Param, param

degrees_of_freedom = IntervalSet(0, math.inf, open_low=True, text="positive")


class StudentBase(Distribution):
    df: Param = param(degrees_of_freedom)

    @property
    def _finite_df(self) -> Array:
        return jnp.where(self.df == jnp.inf, 1, self.df)

    def _unless_normal(self, value: Array, normal: Array | float) -> Array:
        return jnp.where(self.df == jnp.inf, normal, value)

    def _second_moment(self, of_normal: Array, diverging: Array | float = math.inf) -> Array:
        df = jnp.expand_dims(self.df, range(self.df.ndim, of_normal.ndim))
        finite = of_normal * (1 + 2 / jnp.where(df > 2, df - 2, 1))
        return jnp.where(df > 2, finite, jnp.where(df > 1, diverging, jnp.nan))
