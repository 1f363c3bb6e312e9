"""The probability of an interval, however short it is or far out in a tail."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax._jaxpr import fused
from probjax.distributions._base import Distribution, Shape
from probjax.distributions._base.arithmetic import gauss_legendre, log_sum_exp, where_needed
from probjax.distributions._continuous.hazard import HazardBase


def log_mass(d: Distribution, a: Array, b: Array) -> Array:
    """``log P(a < X <= b)``, as a difference of the smaller tails."""
    whole, cut = d._log_tails_around(a, b)
    kept = _log_kept(whole, cut)
    if d.support.is_discrete:
        return whole + kept
    short = (kept < -3) & (a < b) & jnp.isfinite(b - a) & jnp.isfinite(whole)

    # The difference cancels on a short interval, where the density can be integrated instead.
    # That fails beside a pole, so it is trusted only within the difference's rounding error.
    @jax.checkpoint  # Or a gradient would set aside all that this needs, even if it is skipped.
    def integrate() -> Array:
        stand_in = jax.lax.stop_gradient(d.support.feasible_like(a))
        start, width = jnp.where(short, a, stand_in), jnp.where(short, b - a, 0)
        nodes, weights = gauss_legendre(4, a.dtype, width.ndim)
        terms = d.log_prob(start + width * nodes) + jnp.log(weights)
        integral = log_sum_exp(terms, 0) + jnp.log(jnp.where(short, width, 1))
        error = jnp.abs(jnp.exp(integral - whole) - jnp.exp(kept))
        trusted = error <= 32 * jnp.finfo(a.dtype).eps * (1 - whole)
        return jnp.where(trusted, integral, whole + kept)

    return where_needed(short, integrate, whole + kept)


def plain_log_mass(d: Distribution, a: Array, b: Array) -> Array:
    """``log_mass`` where a difference of tails keeps its digits, and else NaN. It can be fused."""
    # A cumulative hazard is relatively accurate near 0 too, so one tail serves both sides.
    by_hazard = isinstance(d, HazardBase)
    whole, cut = (d.log_sf(a), d.log_sf(b)) if by_hazard else d._log_tails_around(a, b)
    keeps_digits = (whole - cut > jnp.minimum(-cut, 1) / 20) & (cut < -1e-20)
    return jnp.where(keeps_digits, whole + special.log1mexp(cut - whole), jnp.nan)


def fill_in(plain: Array | None, careful: Callable[[], Array], shape: Shape) -> Array:
    """``plain``, which ``per_member`` gave, with ``careful()`` where that is NaN or missing."""
    if plain is None:
        return careful()
    values = jnp.broadcast_to(plain, shape)
    # A mask outside the branch would have XLA compute `plain` again for it.
    return jax.lax.cond(
        jnp.isnan(plain.sum()),
        lambda: jnp.where(jnp.isnan(values), jax.checkpoint(careful)(), values),
        lambda: values,
    )


@fused
def _log_kept(whole: Array, cut: Array) -> Array:
    """``log(1 - exp(cut - whole))``."""
    return jnp.where(cut >= whole, -jnp.inf, special.log1mexp(cut - whole))
