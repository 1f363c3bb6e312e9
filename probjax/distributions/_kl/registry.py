"""Divergences between distributions, and the registry of their closed forms."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from probjax._checks import as_key, check_count, is_traced, wide_dtype
from probjax._promotion import standard_promotion
from probjax._sharing import jit_shared, unrepeat
from probjax.distributions._base import Distribution, Shape
from probjax.distributions._base.distribution import check_distribution_type, pair_batches
from probjax.distributions._base.members import per_member
from probjax.distributions._base.validation import nan_unless_valid
from probjax.distributions._combinators.mixture_base import has_steady_grad

_Rule = Callable[[Any, Any], Array]
_R = TypeVar("_R", bound=_Rule)

_RULES: dict[tuple[type, type], _Rule] = {}


def register_kl(P: type[Distribution], Q: type[Distribution]) -> Callable[[_R], _R]:
    """Registers a closed form of the Kullback-Leibler (KL) divergence between two families.

    It serves their subclasses too, unless a more specific rule exists, and replaces an earlier
    rule for the same pair. It is traced, and sees parameters of float32 or wider.

    Args:
        P, Q: The classes of ``p`` and ``q`` in ``KL(p || q)``.

    Returns:
        A decorator for the function ``rule(p, q)``.
    """
    for name, family in (("P", P), ("Q", Q)):
        if not (isinstance(family, type) and issubclass(family, Distribution)):
            raise TypeError(f"register_kl: {name} must be a distribution class, got {family!r}")

    def register(rule: _R) -> _R:
        _RULES[P, Q] = rule
        _compiled_divergence.clear_cache()  # type: ignore[attr-defined]
        return rule

    return register


@standard_promotion
def kl_divergence(p: Distribution, q: Distribution) -> Array:
    """Kullback-Leibler (KL) divergence ``KL(p || q)``, or relative entropy, in closed form.

    Args:
        p, q: Distributions with one event shape, and batch shapes that broadcast.

    Returns:
        The divergence in nats, in the broadcast batch shape.

    Raises:
        NotImplementedError: If there is no formula for the two.

    >>> from probjax import Normal
    >>> float(kl_divergence(Normal(1.0, 1.0), Normal(0.0, 1.0)))
    0.5
    """
    p, q, _ = _aligned(p, q, "kl_divergence")
    return _divergence(p, q)


@standard_promotion
def cross_entropy(p: Distribution, q: Distribution) -> Array:
    """Cross-entropy ``-E_p[log q]``, for the pairs that ``kl_divergence`` knows.

    Args:
        p, q: Distributions with one event shape, and batch shapes that broadcast.

    Returns:
        The cross-entropy in nats, in the broadcast batch shape.
    """
    p, q, _ = _aligned(p, q, "cross_entropy")
    dtype = jnp.result_type(p._float_dtype, q._float_dtype)
    wide, ok = p._prepare(dtype)
    return nan_unless_valid(_divergence(wide, q) + wide.entropy(), ok).astype(dtype)


@standard_promotion
def empirical_kl(p: Distribution, q: Distribution, *, key: Array, num_samples: int = 1) -> Array:
    """Unbiased Monte Carlo estimate of the KL divergence ``KL(p || q)``, for any two families.

    Its gradient is unbiased too: by the reparameterization trick if ``p.has_grad`` and has no
    mixture in it, else by the score function estimator (REINFORCE).

    Args:
        p, q: Distributions with one event shape, and batch shapes that broadcast.
        key, num_samples: The PRNG key, and the number of draws of ``p`` to average over.

    Returns:
        The estimate in nats, in the broadcast batch shape.
    """
    p, q, shape = _aligned(p, q, "empirical_kl")
    check_count(num_samples, "num_samples", "empirical_kl")
    key = as_key(key, "empirical_kl")
    dtype = jnp.result_type(p._float_dtype, q._float_dtype)
    (p, p_ok), (q, q_ok) = p._broadcast_batch(shape)._prepare(dtype), q._prepare(dtype)
    if has_steady_grad(p):
        x, log_p = p.sample_and_log_prob(key, num_samples)
        gaps = log_p - q.log_prob(x)
    else:
        x = jax.lax.stop_gradient(p.sample(key, num_samples))
        log_p = p.log_prob(x)
        # The factor is 1, and its derivative is the score (Foerster and others 2018, "DiCE").
        gaps = (log_p - q.log_prob(x)) * jnp.exp(log_p - jax.lax.stop_gradient(log_p))
    return nan_unless_valid(nan_unless_valid(gaps.mean(0), p_ok), q_ok).astype(dtype)


def _divergence(p: Distribution, q: Distribution) -> Array:
    kl = _compiled_divergence(p, q)
    if p._parts and not is_traced(kl) and jnp.isnan(kl).any():
        _apply_rule(p, q)  # Outside `jit`, a rule that holds only for some values can raise.
    return kl


@jit_shared
def _compiled_divergence(p: Distribution, q: Distribution) -> Array:
    dtype = jnp.result_type(p._float_dtype, q._float_dtype)
    # A composite's rule may have a derivative only where two parameters move together.
    is_composite = p._parts or q._parts
    kl = None if is_composite else per_member(_apply_rule_to_scalars, wide_dtype(dtype), p, q)
    kl = _apply_rule(p, q) if kl is None else kl
    return jnp.broadcast_to(kl, jnp.broadcast_shapes(p.batch_shape, q.batch_shape)).astype(dtype)


def _apply_rule(p: Distribution, q: Distribution) -> Array:
    dtype = wide_dtype(jnp.result_type(p._float_dtype, q._float_dtype))
    kl = _find_rule(type(p), type(q))(p._prepare_shared(dtype), q._prepare_shared(dtype))
    return nan_unless_valid(nan_unless_valid(kl.astype(dtype), p._validity()), q._validity())


def _apply_rule_to_scalars(p: Distribution, q: Distribution) -> Array:
    """In forward mode, a last factor of NaN is enough to reach every derivative."""
    kl = _apply_rule(p._unchecked(), q._unchecked())
    checks = [ok for ok in (p._validity(), q._validity()) if ok is not None]
    return nan_unless_valid(kl, functools.reduce(jnp.logical_and, checks) if checks else None)


def no_rule(P: type, Q: type) -> NotImplementedError:
    return NotImplementedError(
        f"kl_divergence: no closed form is registered for ({P.__name__}, {Q.__name__}). Estimate "
        "it with empirical_kl(p, q, key=key), or add a rule with register_kl"
    )


def _find_rule(P: type, Q: type) -> _Rule:
    matches = [pair for pair in _RULES if issubclass(P, pair[0]) and issubclass(Q, pair[1])]
    names = f"{P.__name__}, {Q.__name__}"
    if not matches:
        raise no_rule(P, Q)
    for a, b in matches:
        if all(issubclass(a, c) and issubclass(b, d) for c, d in matches):
            return _RULES[a, b]
    listed = " and ".join(f"({a.__name__}, {b.__name__})" for a, b in matches)
    raise TypeError(
        f"kl_divergence: none of the rules for {listed} is the most specific. "
        f"Choose with register_kl({names})"
    )


def _aligned(
    p: Distribution, q: Distribution, caller: str
) -> tuple[Distribution, Distribution, Shape]:
    """``p`` and ``q`` as the rules take them, and their common batch shape."""
    check_distribution_type(p, f"{caller}: p")
    check_distribution_type(q, f"{caller}: q")
    if p.event_shape != q.event_shape:
        raise ValueError(
            f"{caller}: p and q must have the same event shape, "
            f"got {p.event_shape} and {q.event_shape}"
        )
    p, q = pair_batches(*unrepeat((p, q)))
    try:
        return p, q, jnp.broadcast_shapes(p.batch_shape, q.batch_shape)
    except ValueError:
        raise ValueError(
            f"{caller}: the batch shapes of p and q must broadcast together, "
            f"got {p.batch_shape} and {q.batch_shape}"
        ) from None
