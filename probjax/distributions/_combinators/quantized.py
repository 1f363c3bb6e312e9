import jax.numpy as jnp
from jax import Array

from probjax._pytree import alias
from probjax.constraints import IntervalSet
from probjax.distributions._base import Shape
from probjax.distributions._base.members import per_member
from probjax.distributions._combinators.composite import check_no_atoms
from probjax.distributions._combinators.interval_mass import fill_in, log_mass, plain_log_mass
from probjax.distributions._combinators.restricted import Bounded


class Quantized(Bounded):
    """Quantized (discretized) distribution: a continuous ``base``, rounded up to an integer.

    ``k`` has the mass of ``(k - 1, k]``, and each bound also the mass beyond it, as in TensorFlow
    Probability. To round to the nearest integer, shift the base by -0.5.

    >>> from probjax import Logistic
    >>> print(f"{Quantized(Logistic(0.0, 10.0), low=0, high=255).prob(0):.2f}")
    0.50
    """

    _has_integer_bounds = True
    _cdf = alias("base.cdf")
    _sf = alias("base.sf")
    _log_cdf = alias("base.log_cdf")
    _log_sf = alias("base.log_sf")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_no_atoms(self.base, "Quantized: base")
        if self.base.support.is_discrete:
            raise ValueError(f"Quantized: base must be continuous, got {type(self.base).__name__}")

    @property
    def support(self) -> IntervalSet:
        whole = self.base._range("Quantized")
        ends = jnp.floor(whole.low) + 1, jnp.ceil(whole.high)
        low, high = (jnp.clip(end, *self._bounds) for end in ends)
        return IntervalSet(low, high, integer=True)

    def _sample(self, key: Array, shape: Shape) -> Array:
        x, support = self.base.sample(key, self._sample_shape(shape)), self.support
        return jnp.clip(jnp.ceil(x), support.low, support.high)

    def _bin(self, x: Array) -> tuple[Array, Array, Array]:
        """Its ends, and whether floats resolve them. Where they skip integers, 1 is as nothing."""
        low, high = self._bounds
        a, b = jnp.where(x <= low, -jnp.inf, x - 1), jnp.where(x >= high, jnp.inf, x)
        return a, b, (jnp.abs(x) <= 2 / jnp.finfo(x.dtype).eps) | jnp.isinf(b - a)

    def _log_prob(self, x: Array) -> Array:
        plain = per_member(Quantized._plain_log_prob, x.dtype, self, x)
        shape = jnp.broadcast_shapes(x.shape, self.batch_shape)
        return fill_in(plain, lambda: self._careful_log_prob(x), shape)

    def _plain_log_prob(self, x: Array) -> Array:
        a, b, is_resolved = self._bin(x)
        return jnp.where(is_resolved, plain_log_mass(self.base, a, b), jnp.nan)

    def _careful_log_prob(self, x: Array) -> Array:
        a, b, is_resolved = self._bin(x)
        return jnp.where(is_resolved, log_mass(self.base, a, b), self.base.log_prob(x))
