from jax import Array

from probjax.constraints import open_interval, positive
from probjax.distributions._base import Param, param
from probjax.distributions._continuous.beta import BetaBase


class BetaProportion(BetaBase):
    """Beta distribution by its mean and precision, as in beta regression.

    Its shapes are ``mean concentration`` and ``(1 - mean) concentration`` (Ferrari and Cribari-Neto
    2004).
    """

    loc: Param = param(open_interval(0, 1), alias="mean")
    concentration: Param = param(positive)

    @property
    def _shapes(self) -> tuple[Array, Array]:
        return self.loc * self.concentration, (1 - self.loc) * self.concentration

    def _mean(self) -> Array:
        return self.loc

    def _variance(self) -> Array:
        return self.loc * (1 - self.loc) / (self.concentration + 1)
