import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from probjax._pytree import alias
from probjax.constraints import Constraint, IntervalSet, nonnegative, real
from probjax.distributions._base import BothTails, Shape, quadrature
from probjax.distributions._base.arithmetic import log_add_exp
from probjax.distributions._base.quadrature import Bound, Integrand, Integrator
from probjax.distributions._combinators.composite import Wrapper, check_no_atoms, check_univariate
from probjax.distributions._combinators.interval_mass import log_mass


class Folded(Wrapper, BothTails):
    """Folded distribution: ``abs`` of a univariate ``base``, such as the folded normal.

    >>> from probjax import Normal
    >>> print(f"{Folded(Normal(1.0, 2.0)).mean():.4f}")
    1.7912
    """

    batch_shape = alias("base.batch_shape")
    has_grad = alias("base.has_grad")

    def __post_init__(self) -> None:
        check_univariate(self.base, "Folded: base")
        check_no_atoms(self.base, "Folded: base")
        super().__post_init__()

    @property
    def support(self) -> Constraint:
        whole = self.base._range("Folded")
        if whole is real:
            return nonnegative
        low = jnp.maximum(jnp.maximum(whole.low, -whole.high), 0)
        return IntervalSet(low, jnp.maximum(whole.high, -whole.low), integer=whole.is_discrete)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return jnp.abs(self.base.sample(key, self._sample_shape(shape)))

    def _log_prob(self, x: Array) -> Array:
        whole = self.base._range("Folded")  # Narrower than the support of a periodic density.
        right = jnp.where((whole.low <= x) & (x <= whole.high), self.base.log_prob(x), -jnp.inf)
        has_mirror = (whole.low <= -x) & (-x <= whole.high) & ((x > 0) | (not whole.is_discrete))
        return log_add_exp(right, jnp.where(has_mirror, self.base.log_prob(-x), -jnp.inf))

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, self.batch_shape))
        before, zero = -x - 1 if self.support.is_discrete else -x, jnp.zeros_like(x)
        # In two parts, since a density often has a kink at 0.
        halves = log_mass(self.base, jnp.stack([before, zero]), jnp.stack([zero, x]))
        return log_add_exp(*halves), log_add_exp(self.base.log_cdf(before), self.base.log_sf(x))

    def _integrator(self, low: Bound, high: Bound) -> Integrator:
        if self.support.is_discrete:
            return super()._integrator(low, high)
        low, high = (jnp.asarray(end, self._float_dtype) for end in (low, high))
        low = jnp.where(low > 0, low, 0)
        sides = self.base._integrator(low, high), self.base._integrator(-high, -low)
        return Partial(_of_size, quadrature.combine(sides))


def _of_size(integrate: Integrator, f: Integrand) -> Array:
    return integrate(lambda x: f(jnp.abs(x)))
