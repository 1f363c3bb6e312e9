"""BlackJAX's transition kernels behind one interface, each with a signal to tune its step by."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import blackjax
import jax
import jax.numpy as jnp
from blackjax.mcmc.hmc import HMCState
from blackjax.mcmc.integrators import IntegratorState
from blackjax.sgmcmc import diffusions
from jax import Array

LogDensity: TypeAlias = Callable[[Array], Array]

_ACCEPTANCE = 0.8  # Of NUTS.
_FRICTION = 0.1  # The share of its momentum that SGHMC loses in a step.
_STIFFNESS = 0.08  # Of SGHMC: the step size squared, times a typical eigenvalue of E[g gᵀ].
_BLOWN_UP = 1e3  # Times the error that the step size is tuned to.
_SHRINK = -4.0  # The signal after a step that failed, and the lowest of any.


class Tuning(NamedTuple):
    """What a chain adapts.

    Attributes:
        scale: The diagonal preconditioner: the root of the inverse mass matrix.
        width: The radius of the posterior in units of ``scale``, as far as it has been explored.
    """

    step_size: Array
    scale: Array
    width: Array


class Move(NamedTuple):
    """The result of a step.

    Attributes:
        signal: Positive if the step could have been longer, negative if it was too long.
        diverged: Whether the step met a NaN, or its energy error blew up. It was then undone.
    """

    state: IntegratorState
    signal: Array
    diverged: Array


Kernel: TypeAlias = Callable[[Array, IntegratorState, LogDensity, Tuning], Move]


def mclmc(
    key: Array, state: IntegratorState, log_density: LogDensity, tuning: Tuning, tolerance: Array
) -> Move:
    """Microcanonical Langevin Monte Carlo (Robnik and Seljak 2023).

    It has no Metropolis step. Its bias is bounded through the variance of a step's energy error,
    which is tuned to ``tolerance``.
    """
    length = jnp.maximum(tuning.width, 10 * tuning.step_size)
    kernel = blackjax.mcmc.mclmc.build_kernel()
    new, info = kernel(key, state, log_density, tuning.scale**2, length, tuning.step_size)
    # No step is short enough to bring the error below the rounding of the log-density.
    rounding = 4 * jnp.finfo(state.position.dtype).eps * state.logdensity
    excess = info.energy_change**2 / jnp.maximum(tolerance, rounding**2)
    diverged = ~info.nonans | (excess > _BLOWN_UP)
    return _move(state._replace(momentum=-state.momentum), new, 1 - excess, diverged)


def nuts(key: Array, state: IntegratorState, log_density: LogDensity, tuning: Tuning) -> Move:
    """The No-U-Turn sampler (Hoffman and Gelman 2014), which itself discards what diverges."""
    start = HMCState(state.position, state.logdensity, state.logdensity_grad)
    kernel = blackjax.nuts.build_kernel()
    new, info = kernel(key, start, log_density, tuning.step_size, tuning.scale**2)
    signal = -_SHRINK * (jnp.nan_to_num(info.acceptance_rate) - _ACCEPTANCE)
    return Move(state._replace(**new._asdict()), signal, info.is_divergent)


def sghmc(key: Array, state: IntegratorState, log_density: LogDensity, tuning: Tuning) -> Move:
    """Stochastic-gradient Hamiltonian Monte Carlo (Chen, Fox and Guestrin 2014).

    Both the curvature and the noise of the gradients heat the chain, by as much as they add to
    ``E[g gᵀ]``. The product of two successive gradients measures that matrix where it is largest.
    """
    step_size, scale = tuning.step_size, tuning.scale
    position = state.position + step_size * scale * state.momentum
    value, gradient = jax.value_and_grad(log_density)(position)
    # BlackJAX takes the gradient before it moves. One from after the move keeps the step stable.
    integrator = diffusions.sghmc(alpha=_FRICTION / step_size)
    momentum = integrator(key, position, state.momentum, scale * gradient, step_size)[1]
    now, before = (step_size * scale * g for g in (gradient, state.logdensity_grad))
    excess = jnp.square(now @ before) / (now @ now) / _STIFFNESS
    diverged = ~jnp.isfinite(value + momentum @ momentum) | (excess > _BLOWN_UP)
    new = IntegratorState(position, momentum, value, gradient)
    undone = state._replace(momentum=-state.momentum)
    return _move(undone, new, 1 - jnp.nan_to_num(excess), diverged)


def _move(old: IntegratorState, new: IntegratorState, signal: Array, diverged: Array) -> Move:
    state = jax.tree.map(lambda a, b: jnp.where(diverged, a, b), old, new)
    return Move(state, jnp.where(diverged, _SHRINK, jnp.maximum(signal, _SHRINK)), diverged)


def kernel_for(method: str, tolerance: Array) -> Kernel:
    if method == "mclmc":
        return functools.partial(mclmc, tolerance=tolerance)
    return nuts if method == "nuts" else sghmc
