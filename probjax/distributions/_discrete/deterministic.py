import jax.numpy as jnp
from jax import Array

from probjax.constraints import Constraint
from probjax.distributions._base import Centered, IntervalWithAtoms, Shape
from probjax.distributions._base.quadrature import Bound, Integrator, at_points


class Deterministic(Centered):
    """Point mass (Dirac delta) at ``loc``, where ``log_prob`` is 0.

    >>> Deterministic(2.0).cdf([1.0, 2.0]).tolist()
    [0.0, 1.0]
    """

    @property
    def support(self) -> Constraint:
        return IntervalWithAtoms(self.loc, self.loc, atoms=(self.loc,))

    def _sample(self, key: Array, shape: Shape) -> Array:
        return jnp.broadcast_to(self.loc, shape)

    # Hooks see only x = loc.

    def _log_prob(self, x: Array) -> Array:
        return jnp.zeros_like(x)

    def _log_cdf(self, x: Array) -> Array:
        return jnp.zeros_like(x)

    def _log_sf(self, x: Array) -> Array:
        return jnp.full_like(x, -jnp.inf)

    def _invert_tail(self, p: Array, *, upper: bool) -> Array:
        return self.loc

    def _integrator(self, low: Bound, high: Bound) -> Integrator:
        is_inside = (low < self.loc) & (self.loc <= high)
        return at_points(self.loc[None], is_inside[None].astype(self.loc.dtype))

    def _variance(self) -> Array:
        return jnp.zeros_like(self.loc)

    def _stddev(self) -> Array:
        return jnp.zeros_like(self.loc)

    def _entropy(self) -> Array:
        return jnp.zeros_like(self.loc)
