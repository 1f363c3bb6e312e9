import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import Shape
from probjax.bijectors._image import entrywise
from probjax.constraints import Constraint, _Interval, independent, real
from probjax.distributions._arithmetic import safe_log1m, weigh
from probjax.distributions._atoms import IntervalWithAtoms, is_atom
from probjax.distributions._categorical import Categorical
from probjax.distributions._composite import Collection, check_array_valued
from probjax.distributions._distribution import Distribution
from probjax.distributions._quantile import search_quantile


class MixtureBase(Distribution):
    """The formulas of a mixture of ``_members``, one of which ``_choice`` picks."""

    has_grad = False  # The choice of a member is discrete.

    @property
    def _choice(self) -> Categorical:
        raise NotImplementedError

    @property
    def _members(self) -> Sequence[Distribution]:
        raise NotImplementedError

    @property
    def support(self) -> Constraint:
        supports = [member.support for member in self._members]
        entries = [entrywise(support) for support in supports]
        intervals = [entry for entry in entries if isinstance(entry, _Interval)]
        rank = len(self.event_shape)
        if len(intervals) < len(entries):
            same = len({jax.tree.structure(support) for support in supports}) == 1
            return (
                supports[0] if same and not jax.tree.leaves(supports) else independent(real, rank)
            )
        low = functools.reduce(jnp.minimum, [entry.low for entry in intervals])
        high = functools.reduce(jnp.maximum, [entry.high for entry in intervals])
        atoms = tuple(a for e in entries if isinstance(e, IntervalWithAtoms) for a in e.atoms)
        discrete = any(entry.is_discrete for entry in entries)
        if atoms and not discrete:
            return independent(IntervalWithAtoms(low, high, atoms=atoms), rank)
        return independent(_Interval(low, high, integer=discrete), rank)

    def _each(self, method: str, *args: Array) -> Array:
        """The results of all members, along a new last axis."""
        results = (getattr(member, method)(*args) for member in self._members)
        return jnp.stack(jnp.broadcast_arrays(*results), -1)

    def _average(self, x: Array, rank: int = 0) -> Array:
        """The mean over the last axis of ``x``, which follows ``rank`` event axes."""
        return weigh(jnp.expand_dims(self._choice.probs, range(-rank - 1, -1)), x).sum(-1)

    def _sample(self, key: Array, shape: Shape) -> Array:
        choice_key, *keys = jax.random.split(key, 1 + len(self._members))
        shape, rank = self._sample_shape(shape), len(self.event_shape)
        choice = jnp.expand_dims(self._choice.sample(choice_key, shape), range(-rank, 0))
        draws = [
            member.sample(key, shape).astype(self.dtype)
            for member, key in zip(self._members, keys, strict=True)
        ]
        return jnp.select([choice == k for k in range(len(draws))], draws)

    def _log_prob(self, x: Array) -> Array:
        log_probs = self._each("log_prob", x)
        if isinstance(self.support, IntervalWithAtoms):  # Beside a mass, a density is nothing.
            atoms = jnp.broadcast_arrays(*(is_atom(m.support, x) for m in self._members))
            mass = jnp.stack(atoms, -1) & (log_probs + self._choice.logits > -jnp.inf)
            log_probs = jnp.where(mass.any(-1, keepdims=True) & ~mass, -jnp.inf, log_probs)
        return self._choice._log_expectation(log_probs)

    def _cdf(self, x: Array) -> Array:
        return jnp.minimum(self._average(self._each("cdf", x)), 1)

    def _sf(self, x: Array) -> Array:
        return jnp.minimum(self._average(self._each("sf", x)), 1)

    def _log_cdf(self, x: Array) -> Array:
        rest, direct = self._sf(x), self._choice._log_expectation(self._each("log_cdf", x))
        return jnp.where(rest < 0.5, safe_log1m(rest), direct)

    def _log_sf(self, x: Array) -> Array:
        rest, direct = self._cdf(x), self._choice._log_expectation(self._each("log_sf", x))
        return jnp.where(rest < 0.5, safe_log1m(rest), direct)

    def _icdf(self, p: Array) -> Array:
        return self._search(p, upper=False)

    def _isf(self, p: Array) -> Array:
        return self._search(p, upper=True)

    def _search(self, p: Array, *, upper: bool) -> Array:
        if not isinstance(support := self.support, IntervalWithAtoms):
            return search_quantile(self, p, upper=upper)
        # A quantile moves with the atom that it is on, and elsewhere against the CDF.
        x = search_quantile(*jax.lax.stop_gradient((self, p)), upper=upper)
        density = jax.lax.stop_gradient(jnp.where(is_atom(support, x), 1, self.prob(x)))
        excess = p - self.sf(x) if upper else self.cdf(x) - p
        smooth = x - (excess - jax.lax.stop_gradient(excess)) / jnp.where(density > 0, density, 1)
        return functools.reduce(lambda y, a: jnp.where(x == a, a, y), support.atoms, smooth)

    def _mean(self) -> Array:
        return self._average(self._each("mean"), len(self.event_shape))

    def _offsets(self) -> Array:
        """Each member's mean less the mixture's. Centring first avoids ``E[x²] - E[x]²``."""
        return self._each("mean") - self._mean()[..., None]

    def _variance(self) -> Array:
        within = self._each("variance")
        spread = jnp.where(within == jnp.inf, within, within + self._offsets() ** 2)
        total = self._average(spread, len(self.event_shape))
        diverges = self._average(within, len(self.event_shape)) == jnp.inf
        return jnp.where(diverges, jnp.inf, total)

    def _covariance(self) -> Array:
        if not self.event_shape:
            return self._variance()
        within, size = self._each("covariance"), math.prod(self.event_shape)
        flat = self._offsets().reshape(*self.batch_shape, size, len(self._members))
        between = (flat[..., :, None, :] * flat[..., None, :, :]).reshape(within.shape)
        return self._average(within + between, 2 * len(self.event_shape))


class Mixture(Collection, MixtureBase):
    """Density ``Σ_k mixing.probs[..., k] components[k].prob(x)``, of any families.

    The components share an event shape, and are all discrete or none.

    >>> from probjax import Exponential, Normal
    >>> float(Mixture(Categorical(probs=[0.5, 0.5]), [Normal(3.0), Exponential(1.0)]).mean())
    2.0
    """

    mixing: Categorical
    components: Sequence[Distribution]

    def __post_init__(self) -> None:
        mixing, components = self.mixing, self.components
        if not isinstance(mixing, Categorical):
            raise TypeError(f"Mixture: mixing must be a Categorical, got {type(mixing).__name__}")
        if not isinstance(components, list | tuple):
            raise TypeError(f"Mixture: components must be a list, got {type(components).__name__}")
        if len(components) != mixing.num_classes:
            raise ValueError(
                f"Mixture: there must be a component for each of the {mixing.num_classes} classes "
                f"of mixing, got {len(components)}"
            )
        for index, component in enumerate(components):
            check_array_valued(component, f"Mixture: components[{index}]")
        if len(shapes := {c.event_shape for c in components}) > 1:
            raise ValueError(f"Mixture: components must share an event shape, got {sorted(shapes)}")
        if len({c.support.is_discrete for c in components}) > 1:
            names = " and ".join(type(c).__name__ for c in components)
            raise ValueError(f"Mixture: components must be all discrete or none, got {names}")
        self._set(components=tuple(components))
        super().__post_init__()

    @property
    def _choice(self) -> Categorical:
        return self.mixing

    @property
    def _members(self) -> Sequence[Distribution]:
        return self.components

    @property
    def event_shape(self) -> Shape:
        return self.components[0].event_shape

    @property
    def dtype(self) -> np.dtype:
        dtype = jnp.result_type(*(component.dtype for component in self.components))
        return self._float_dtype if jnp.issubdtype(dtype, jnp.floating) else dtype
