from typing import Self

import jax.numpy as jnp
from jax import Array

from probjax._checks import Values
from probjax.constraints import real, real_vector
from probjax.distributions._base import Distribution, Param, param
from probjax.distributions._multivariate.matrices import check_event_sizes, gram
from probjax.distributions._structured.batching import over_batch
from probjax.distributions._structured.sequences.random_walk import NormalInnovations, padded
from probjax.distributions._structured.sequences.scans import scan


class _Lags(Distribution):
    coefficients: Param = param(real_vector)


class AutoregressiveProcess(NormalInnovations, _Lags):
    """Autoregressive process, AR(p): each value is a regression on the ``p`` before it.

    ``x[t] - loc`` is ``Σ_i coefficients[i] (x[t - 1 - i] - loc)`` plus ``Normal(0, scale)``. It
    need not be stationary.

    >>> AutoregressiveProcess([0.5], 1.0, 3, initial=[8.0]).mean().tolist()
    [4.0, 2.0, 1.0]

    Args:
        coefficients: Of shape ``(..., p)``, from the shortest lag to the longest.
        scale, num_steps: The standard deviation of the noise, and the length of a value.
        loc: The level that a stationary process returns to.
        initial: The ``p`` values before the first, in the order of time; by default ``loc``.
    """

    loc: Param = param(real, default=0.0, kw_only=True)
    initial: Param = param(real_vector, default=None, kw_only=True)

    _data_params = ("initial",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.initial is not None:
            check_event_sizes(self, coefficients="p", initial="p")

    def forecast(self, x: Values, num_steps: int) -> Self:
        """The joint predictive distribution of the values that follow ``x``.

        Args:
            x: Ending in ``event_shape``. Its leading axes broadcast with the batch.
            num_steps: How many steps to look ahead.

        Returns:
            The same process, started from the end of ``x``.
        """
        initial = self._with_history(self._value(x, self.support))[..., self.num_steps :]
        model = self.coefficients, self.scale, num_steps
        return type(self)(*model, loc=self.loc, initial=initial, validate_args=self.validate_args)

    @property
    def _history(self) -> Array:
        if self.initial is None:
            return jnp.broadcast_to(self.loc[..., None], self.coefficients.shape)
        return self.initial

    def _with_history(self, x: Array) -> Array:
        return padded(self._history, 0, self.num_steps) + padded(x, self._history.shape[-1], 0)

    def _driven_by(self, innovations: Array) -> Array:
        args = self.coefficients, self._history - self.loc[..., None], innovations
        return self.loc[..., None] + over_batch(_respond, args, (1, 1, 1))

    @property
    def _impulse_response(self) -> Array:
        impulse = jnp.zeros(self.num_steps, self.dtype).at[0].set(1)
        args = self.coefficients, jnp.zeros_like(self.coefficients), impulse
        return self.scale[..., None] * over_batch(_respond, args, (1, 1, 1))

    def _innovations(self, x: Array) -> Array:
        p, x = self.coefficients.shape[-1], self._with_history(x) - self.loc[..., None]
        lagged = (self.coefficients[..., i, None] * x[..., p - 1 - i : -1 - i] for i in range(p))
        return x[..., p:] - sum(lagged)

    def _variance(self) -> Array:
        return (self._impulse_response**2).cumsum(-1)

    def _covariance(self) -> Array:
        lags = jnp.arange(self.num_steps)[:, None] - jnp.arange(self.num_steps)
        return gram(jnp.tril(self._impulse_response[..., lags]))


def _respond(coefficients: Array, history: Array, noise: Array) -> Array:
    """The deviations from ``loc`` of one series."""

    def step(past: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        x = (now[0] * past).sum() + now[1]
        return jnp.append(past, x)[1:], x

    return scan(step, history, (coefficients[None, ::-1], noise))
