import jax.numpy as jnp
from jax import Array

from probjax.constraints import positive
from probjax.distributions._base import Param, param
from probjax.distributions._continuous.gamma import GammaBase


class Chi2(GammaBase):
    """Chi-squared distribution: the sum of ``df`` squared standard normals; SciPy's ``chi2``."""

    df: Param = param(positive)

    @property
    def _a(self) -> Array:
        return self.df / 2

    @property
    def _rate(self) -> Array:
        return jnp.full_like(self.df, 0.5)
