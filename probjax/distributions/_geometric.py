import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax._checks import Shape
from probjax.constraints import Constraint, nonnegative_integer
from probjax.distributions._arithmetic import weigh
from probjax.distributions._probs import BinaryProbs


class Geometric(BinaryProbs):
    """The number of failures before the first success; SciPy's ``geom(probs, -1)``."""

    support = nonnegative_integer

    def _further_constraints(self) -> dict[str, Constraint]:
        return self._excluding(0)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return jnp.floor(
            jnp.log(samplers.open_uniform(key, shape, self._float_dtype)) / self._log_q
        )

    def _log_prob(self, x: Array) -> Array:
        return weigh(x, self._log_q) + self._log_p

    def _log_cdf(self, x: Array) -> Array:
        return special.log1mexp(self._log_sf(x))

    def _log_sf(self, x: Array) -> Array:
        return (x + 1) * self._log_q

    def _mean(self) -> Array:
        return self._q / self.probs

    def _variance(self) -> Array:
        return self._mean() / self.probs

    def _mode(self) -> Array:
        return jnp.zeros_like(self.probs)

    def _entropy(self) -> Array:
        return -self._log_p - weigh(self._mean(), self._log_q)
