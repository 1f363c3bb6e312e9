import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import Shape
from probjax.constraints import Constraint, _Independent, _Interval
from probjax.distributions._arithmetic import safe_log1m, weigh
from probjax.distributions._categorical import Categorical
from probjax.distributions._distribution import Distribution, check_distribution_type


class MixtureSameFamily(Distribution):
    """Density ``Σ_k mixing.probs[..., k] components[..., k].prob(x)``.

    The last batch axis of ``components`` runs over the components.

    >>> from probjax import Normal
    >>> d = MixtureSameFamily(Categorical(probs=[0.25, 0.75]), Normal([0.0, 4.0], 1.0))
    >>> float(d.mean())
    3.0
    """

    mixing: Categorical
    components: Distribution
    has_grad = False  # The choice of a component is discrete.

    def __post_init__(self) -> None:
        super().__post_init__()
        mixing, components = self.mixing, self.components
        if not isinstance(mixing, Categorical):
            raise TypeError(
                f"MixtureSameFamily: mixing must be a Categorical, got {type(mixing).__name__}"
            )
        check_distribution_type(components, "MixtureSameFamily: components")
        if components.batch_shape[-1:] != (mixing.num_classes,):
            raise ValueError(
                "MixtureSameFamily: the batch shape of components must end in the "
                f"{mixing.num_classes} classes of mixing, got {components.batch_shape}"
            )
        try:
            shape = jnp.broadcast_shapes(mixing.batch_shape, components.batch_shape[:-1])
        except ValueError:
            raise ValueError(
                "MixtureSameFamily: batch shapes must broadcast together, got mixing "
                f"{mixing.batch_shape} and components {components.batch_shape[:-1]}"
            ) from None
        self._set(
            mixing=mixing.broadcast_to(shape),
            components=components._widen_batch((*shape, mixing.num_classes)),
        )

    @property
    def batch_shape(self) -> Shape:
        return self.mixing.batch_shape

    @property
    def event_shape(self) -> Shape:
        return self.components.event_shape

    @property
    def support(self) -> Constraint:
        return _hull(self.components.support, axis=len(self.batch_shape))

    @property
    def dtype(self) -> np.dtype:
        dtype = self.components.dtype
        return self._float_dtype if jnp.issubdtype(dtype, jnp.floating) else dtype

    def _sample(self, key: Array, shape: Shape) -> Array:
        choice_key, value_key = jax.random.split(key)
        shape, rank = self._sample_shape(shape), len(self.event_shape)
        choice = jnp.expand_dims(self.mixing.sample(choice_key, shape), range(-rank - 1, 0))
        values = self.components.sample(value_key, shape)
        return jnp.take_along_axis(values, choice, -rank - 1, mode="clip").squeeze(-rank - 1)

    def _log_mix(self, method: Callable[[Array], Array], x: Array) -> Array:
        return self.mixing._log_expectation(method(jnp.expand_dims(x, -len(self.event_shape) - 1)))

    def _average(self, x: Array, rank: int = 0) -> Array:
        """The mean over components of ``x``, which has ``rank`` axes after theirs."""
        return weigh(jnp.expand_dims(self.mixing.probs, range(-rank, 0)), x).sum(-rank - 1)

    def _log_prob(self, x: Array) -> Array:
        return self._log_mix(self.components.log_prob, x)

    def _cdf(self, x: Array) -> Array:
        return jnp.minimum(self._average(self.components.cdf(x[..., None])), 1)

    def _sf(self, x: Array) -> Array:
        return jnp.minimum(self._average(self.components.sf(x[..., None])), 1)

    def _log_cdf(self, x: Array) -> Array:
        rest = self._sf(x)
        return jnp.where(rest < 0.5, safe_log1m(rest), self._log_mix(self.components.log_cdf, x))

    def _log_sf(self, x: Array) -> Array:
        rest = self._cdf(x)
        return jnp.where(rest < 0.5, safe_log1m(rest), self._log_mix(self.components.log_sf, x))

    def _mean(self) -> Array:
        return self._average(self.components.mean(), len(self.event_shape))

    def _offsets(self) -> Array:
        """Each component's mean less the mixture's. Centring first avoids ``E[x²] - E[x]²``."""
        return self.components.mean() - jnp.expand_dims(self._mean(), len(self.batch_shape))

    def _variance(self) -> Array:
        spread = self.components.variance() + self._offsets() ** 2
        return self._average(spread, len(self.event_shape))

    def _covariance(self) -> Array:
        within = self.components.covariance()
        flat = self._offsets().reshape(*self.components.batch_shape, math.prod(self.event_shape))
        between = (flat[..., :, None] * flat[..., None, :]).reshape(within.shape)
        return self._average(within + between, 2 * len(self.event_shape))


def _hull(support: Constraint, axis: int) -> Constraint:
    """A set that holds the supports of all components, where bounds differ along ``axis``."""
    if isinstance(support, _Independent):
        return support._replace(base=_hull(support.base, axis))
    if isinstance(support, _Interval) and (jnp.ndim(support.low) or jnp.ndim(support.high)):
        low, high = jnp.broadcast_arrays(support.low, support.high)
        return support._replace(low=low.min(axis), high=high.max(axis))
    return support
