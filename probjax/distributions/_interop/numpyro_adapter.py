"""Our distributions, constraints and bijectors behind NumPyro's interfaces."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from numpyro import distributions as theirs
from numpyro.distributions import constraints, transforms

from probjax import constraints as c
from probjax._checks import Shape
from probjax._pytree import alias
from probjax.bijectors import Bijector, biject_to
from probjax.distributions._base import Distribution
from probjax.distributions._combinators.independent import Independent
from probjax.distributions._continuous.normal import Normal
from probjax.distributions._kl.registry import kl_divergence
from probjax.distributions._structured.joint_latent import has_point_masses, is_circular

# NumPyro's reparameterizers, guides and mixtures know its own sets by their types.
_SAME_SETS = {
    type(c.simplex): constraints.simplex,
    type(c.ordered): constraints.ordered_vector,
    type(c.sphere): constraints.sphere,
    type(c.lower_cholesky): constraints.lower_cholesky,
    type(c.corr_cholesky): constraints.corr_cholesky,
    type(c.corr_matrix): constraints.corr_matrix,
    type(c.positive_definite): constraints.positive_definite,
}
_SAME_INTERVALS = {
    (-math.inf, math.inf, False): constraints.real,
    (0, math.inf, False): constraints.positive,
    (0, 1, False): constraints.unit_interval,
    (0, 1, True): constraints.boolean,
    (0, math.inf, True): constraints.nonnegative_integer,
}


class Adapter(theirs.Distribution):
    """What ``to_numpyro`` returns. Its shapes come from the leaves, as those of ours do."""

    pytree_data_fields = ("distribution",)
    batch_shape = alias("distribution.batch_shape")
    event_shape = alias("distribution.event_shape")
    has_rsample = alias("distribution.has_grad")
    entropy = alias("distribution.entropy")
    cdf = alias("distribution.cdf")
    log_cdf = alias("distribution.log_cdf")
    icdf = alias("distribution.icdf")

    def __init__(self, distribution: Distribution) -> None:
        self.distribution = distribution
        super().__init__(distribution.batch_shape, distribution.event_shape)

    @property
    def support(self) -> constraints.Constraint:
        if is_circular(self.distribution):
            return _independent(constraints.circular, self.event_dim)
        return _own_set(self.distribution.support) or Support(self.distribution.support)

    @property
    def has_enumerate_support(self) -> bool:
        return self.distribution.has_enumerate_support and not self.event_shape

    @property
    def mean(self) -> Array:
        return self.distribution.mean()

    @property
    def variance(self) -> Array:
        return self.distribution.variance()

    @property
    def mode(self) -> Array:
        return self.distribution.mode()

    def sample(self, key: Any, sample_shape: Shape = ()) -> Array:
        return self.distribution.sample(key, sample_shape)

    def sample_with_intermediates(self, key: Any, sample_shape: Shape = ()) -> tuple[Array, list]:
        """A guide's draw keeps its density, which may be costly or inexact to recover from it."""
        if not self.has_rsample:
            return self.sample(key, sample_shape), []
        x, log_prob = self.distribution.sample_and_log_prob(key, sample_shape)
        return x, [log_prob]

    def log_prob(self, value: Any, intermediates: list | None = None) -> Array:
        return intermediates[0] if intermediates else self.distribution.log_prob(value)

    def enumerate_support(self, expand: bool = True) -> Array:
        values = self.distribution.enumerate_support()
        return values if expand else values[:, *[slice(1)] * len(self.batch_shape)]

    # NumPyro's own wrappers would hide that a `Support` may move with other sites.

    def expand(self, batch_shape: Sequence[int]) -> theirs.Distribution:
        expanded = super().expand(batch_shape)
        if not isinstance(self.support, Support):
            return expanded
        return Adapter(self.distribution._broadcast_batch(expanded.batch_shape))

    def to_event(self, reinterpreted_batch_ndims: int | None = None) -> theirs.Distribution:
        joined = super().to_event(reinterpreted_batch_ndims)
        if not isinstance(self.support, Support):
            return joined
        return Adapter(Independent(self.distribution, joined.event_dim - self.event_dim))

    def __repr__(self) -> str:
        return f"to_numpyro({self.distribution})"


class Support(constraints.interval):
    """A set that NumPyro lacks, or one with arrays as bounds, which may be infinite or traced.

    It poses as an interval with such bounds, since only then does NumPyro's MCMC run the model
    again for each draw that it maps back, as bounds that depend on other sites need.
    """

    event_dim = alias("set_.event_dim")
    is_discrete = alias("set_.is_discrete")

    def __init__(self, set_: c.Constraint) -> None:
        self.set_ = set_

    @property
    def lower_bound(self) -> Array:
        return jnp.asarray(getattr(c.unwrap_independent(self.set_), "low", -math.inf))

    @property
    def upper_bound(self) -> Array:
        return jnp.asarray(getattr(c.unwrap_independent(self.set_), "high", math.inf))

    def __call__(self, x: Any) -> Array:
        return self.set_.check(x)

    def feasible_like(self, prototype: Any) -> Array:
        return self.set_.feasible_like(jnp.asarray(prototype))

    def eq(self, other: object, static: bool = False) -> bool:
        return isinstance(other, Support) and other.set_ is self.set_

    def tree_flatten(self) -> Any:
        return (self.set_,), (("set_",), {})

    def __repr__(self) -> str:
        return f"Support({self.set_})"


class Constraining(transforms.Transform):
    """Our bijection from unconstrained numbers onto a ``Support``."""

    forward_shape = alias("bijector.forward_shape")
    inverse_shape = alias("bijector.inverse_shape")
    _inverse = alias("bijector.inverse")

    def __init__(self, support: Support) -> None:
        if has_point_masses(support.set_):
            raise ValueError(
                "to_numpyro: a latent site must be continuous or discrete, got one with both a "
                f"density and point masses, on values that are {support.set_}"
            )
        self.support = support

    @property
    def bijector(self) -> Bijector:
        return biject_to(self.support.set_)

    @property
    def domain(self) -> constraints.Constraint:
        return _independent(constraints.real, self.bijector.event_dim)

    @property
    def codomain(self) -> constraints.Constraint:
        return self.support

    def __call__(self, x: Any) -> Array:
        return self.bijector(x)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return self.bijector.log_det_jacobian(x)

    def tree_flatten(self) -> Any:
        return (self.support,), (("support",), {})


def _independent(set_: constraints.Constraint, ndims: int) -> constraints.Constraint:
    return constraints.independent(set_, ndims) if ndims else set_


def _own_set(set_: c.Constraint) -> constraints.Constraint | None:
    """NumPyro's form of a set, if it has one that is the same in every run of a model."""
    if isinstance(set_, c.IndependentSet):
        base = _own_set(set_.base)
        return base and _independent(base, set_.ndims)
    if isinstance(set_, c.ZeroSumSet):
        return constraints.zero_sum(set_.ndims)
    if type(set_) is c.IntervalSet and set_._has_plain_bounds:
        if set_.integer and (set_.open_low or (set_.open_high and set_.high < math.inf)):
            return None
        same = _SAME_INTERVALS.get((set_.low, set_.high, set_.integer))
        if same is constraints.positive and not set_.open_low:
            return constraints.nonnegative
        if same is None and math.isfinite(set_.high - set_.low):
            kind = constraints.integer_interval if set_.integer else constraints.interval
            return kind(set_.low, set_.high)
        return same
    return _SAME_SETS.get(type(set_))


def _divergence(p: Any, q: Any) -> Array:
    """A ``NotImplementedError`` makes NumPyro's mean-field ELBO fall back on sampling."""
    p, q = (d.distribution if isinstance(d, Adapter) else Normal(d.loc, d.scale) for d in (p, q))
    return kl_divergence(p, q)


transforms.biject_to.register(Support, Constraining)
for _pair in (Adapter, Adapter), (Adapter, theirs.Normal), (theirs.Normal, Adapter):
    theirs.kl_divergence.add(_pair, _divergence)
