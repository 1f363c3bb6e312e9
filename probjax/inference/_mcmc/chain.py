"""One Markov chain: its warm start, its steps, and the adaptation of its step size and metric."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from blackjax.mcmc.integrators import IntegratorState
from jax import Array

from probjax.inference._mcmc.kernels import Kernel, Tuning
from probjax.inference._mcmc.target import Target

_LEARNING_RATE = 0.01
_MAX_RESCALING = 10.0  # Of one coordinate beside the others, at the end of one window.


class Window(NamedTuple):
    """Sums over the steps since the metric last changed. Positions count from ``origin``."""

    steps: Array
    origin: Array
    offsets: Array
    squared_offsets: Array
    squared_gradients: Array

    @classmethod
    def at(cls, position: Array) -> "Window":
        zeros = jnp.zeros_like(position)
        return cls(jnp.zeros((), position.dtype), position, zeros, zeros, zeros)

    def add(self, state: IntegratorState) -> "Window":
        offset = state.position - self.origin
        sums = self.offsets + offset, self.squared_offsets + offset**2
        gradients = self.squared_gradients + state.logdensity_grad**2
        return Window(self.steps + 1, self.origin, *sums, gradients)


class Chain(NamedTuple):
    """All that a chain carries from one compiled call to the next."""

    state: IntegratorState
    tuning: Tuning
    window: Window
    cursor: Array
    divergences: Array


def warm_start(
    target: Target, climbed: Target, start: Array, key: Array, steps: Array, step_size: float
) -> Chain:
    """A chain on ``target``, at the last finite point of Adam's climb from ``start``.

    ``climbed`` is the same density, perhaps on smaller batches.
    """
    adam = optax.scale_by_adam()

    def step(i: Array, carry: Any) -> Any:
        state, position, moments, cursor = carry
        value, gradient = jax.value_and_grad(climbed.log_density)(position, cursor)
        is_finite = jnp.isfinite(value + gradient.sum())
        new = state._replace(position=position, logdensity=value, logdensity_grad=gradient)
        state = jax.tree.map(lambda a, b: jnp.where(is_finite, a, b), new, state)
        direction, moments = adam.update(jnp.where(is_finite, gradient, 0), moments)
        rate = _LEARNING_RATE * (1 + jnp.cos(jnp.pi * i / steps)) / 2
        position = state.position + rate.astype(start.dtype) * direction
        return state, position, moments, climbed.after(cursor)

    momentum_key, cursor_key = jax.random.split(key)
    momentum = jax.random.normal(momentum_key, start.shape, start.dtype) / start.size**0.5
    cursor = jax.random.randint(cursor_key, (), 0, target.posterior._num_rows, jnp.int32)
    zero = jnp.zeros((), start.dtype)
    state = IntegratorState(start, momentum, zero - jnp.inf, jnp.zeros_like(start))
    state, *_, cursor = jax.lax.fori_loop(0, steps, step, (state, start, adam.init(start), cursor))
    if climbed is not target:
        value, gradient = jax.value_and_grad(target.log_density)(state.position, cursor)
        state = state._replace(logdensity=value, logdensity_grad=gradient)
    tuning = Tuning(zero + step_size, jnp.ones_like(start), zero)
    return Chain(state, tuning, Window.at(state.position), cursor, jnp.zeros((), jnp.int32))


def advance(
    target: Target, kernel: Kernel, chain: Chain, key: Array, steps: Array, ends_window: Array
) -> Chain:
    """``chain`` after ``steps`` more steps.

    The step size follows the kernel's signal at a rate that dies away (Robbins and Monro 1951), and
    never quite stops: a network's curvature changes as the chain moves.
    """

    def step(i: Array, chain: Chain) -> Chain:
        def density(position: Array) -> Array:
            return target.log_density(position, chain.cursor)

        state, signal, diverged = kernel(
            jax.random.fold_in(key, i), chain.state, density, chain.tuning
        )
        factor = jnp.exp(0.3 * signal / (1 + chain.window.steps) ** 0.6)
        tuning = chain.tuning._replace(step_size=chain.tuning.step_size * factor)
        cursor, divergences = target.after(chain.cursor), chain.divergences + diverged
        return Chain(state, tuning, chain.window.add(state), cursor, divergences)

    chain = jax.lax.fori_loop(0, steps, step, chain)
    return jax.lax.cond(ends_window, _with_new_metric, lambda chain: chain, chain)


def _with_new_metric(chain: Chain) -> Chain:
    """Scales each coordinate by the geometric mean of its spread and its inverse gradient.

    For a normal target both are its standard deviation (Seyboldt, Carlson and Carpenter 2026).
    The gradient's is known after a few steps, and the spread's only once the chain has mixed.
    """
    (step_size, scale, _), window = chain.tuning, chain.window
    variance = window.squared_offsets / window.steps - (window.offsets / window.steps) ** 2
    variance = jnp.maximum(variance, 0)

    def as_stiff(new: Array) -> Array:
        """``new``, times the factor at which the step size still suits it."""
        before, after = (s**2 @ window.squared_gradients for s in (scale, new))
        return new * jnp.sqrt(before / after)

    wanted = (variance / window.squared_gradients) ** 0.25
    wanted = as_stiff(jnp.where((wanted > 0) & jnp.isfinite(wanted), wanted, 0))
    new = as_stiff(jnp.clip(wanted, scale / _MAX_RESCALING, scale * _MAX_RESCALING))
    new = jnp.where(jnp.isfinite(new), new, scale)
    tuning = Tuning(step_size, new, jnp.sqrt(jnp.sum(variance / new**2)))
    return chain._replace(tuning=tuning, window=Window.at(chain.state.position))
