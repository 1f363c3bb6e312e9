"""What Gaussian and Student's t processes share: a kernel at some points, and observed data."""

import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import Shape, Values, as_array, eagerly, wide_dtype
from probjax._pytree import Field
from probjax.constraints import independent, nonnegative, real, real_vector
from probjax.distributions._base import Distribution, Param, param
from probjax.distributions._base.batched import Batched, common_batch_shape
from probjax.distributions._base.validation import require
from probjax.distributions._multivariate.matrices import diagonal_matrix, gram, matmul
from probjax.distributions._structured.batching import everywhere
from probjax.distributions._structured.point_function import PointFunction
from probjax.distributions._structured.roots import as_cholesky
from probjax.special import cholesky, solve_lower

_ATTEMPTS = 3  # At a factorization, each with ten times the jitter.


class Observations(Batched):
    """The data that a process is conditioned on."""

    points: Param = param(independent(real, 2))
    values: Param = param(real_vector)
    noise: Param = param(independent(nonnegative, 1))

    _data_params = ("points", "values", "noise")


class Regression(NamedTuple):
    """In the data's whitened coordinates: their covariance with each point, and their residuals."""

    cross: Array
    residuals: Array


class Factorized(NamedTuple):
    """A covariance with its noise and jitter, and the Cholesky factor."""

    matrix: Array
    tril: Array


class KernelProcess(Distribution):
    """A random function's values at ``index_points``, with covariances from a ``kernel``."""

    kernel: Any
    index_points: Param = param(independent(real, 2))
    mean_fn: Any = None
    observation_noise_variance: Param = param(nonnegative, default=0.0)
    _data: Any = Field(default=None, init=False)

    support = real_vector
    _data_params = ("index_points",)

    def __post_init__(self) -> None:
        subject = f"{type(self).__name__}: index_points"
        points = as_array(vars(self)["index_points"], subject, promote_integers=True)
        with eagerly():
            self._set(index_points=points[:, None] if points.ndim == 1 else points)
        super().__post_init__()

    def _broadcast_params(self) -> None:
        family, points = type(self).__name__, self.index_points
        point = jnp.zeros_like(points, wide_dtype(points.dtype), points.shape[-1:])
        self._set(kernel=PointFunction.of(self.kernel, f"{family}: kernel", point, point))
        if self.mean_fn is not None:
            self._set(mean_fn=PointFunction.of(self.mean_fn, f"{family}: mean_fn", point))
        super()._broadcast_params()
        self._set(**{name: f.broadcast_to(self.batch_shape) for name, f in self._functions.items()})

    @property
    def _functions(self) -> dict[str, PointFunction]:
        return {n: f for n, f in vars(self).items() if isinstance(f, PointFunction)}

    def _param_batch_shapes(self) -> dict[str, Shape]:
        return super()._param_batch_shapes() | {
            n: f.batch_shape for n, f in self._functions.items()
        }

    @property
    def event_shape(self) -> Shape:
        return self.index_points.shape[-2:-1]

    def condition(
        self,
        observations: Values,
        index_points: Values | None = None,
        *,
        observation_noise_variance: Values | None = None,
    ) -> Self:
        """Regression: the posterior predictive process, given the values at this one's points.

        Args:
            observations: Ending in ``event_shape``. Their leading axes broadcast with the batch.
            index_points: Where to predict; by default, at the same points.
            observation_noise_variance: That of the new values; by default, as before. With 0, the
                result is the posterior of the function itself.

        Returns:
            A process of the same kind, which can be conditioned again.
        """
        family, n = type(self).__name__, self.event_shape[0]
        values = self._value(observations, real_vector, "observations")
        if self.validate_args is not False:
            require(real, values, f"{family}.condition: observations")
        changes: dict[str, Any] = {
            "index_points": index_points,
            "observation_noise_variance": observation_noise_variance,
        }
        fields = {name: vars(self)[name] for name, f in self._fields.items() if f.init}
        new = type(self)(**fields | {n: x for n, x in changes.items() if x is not None})
        if new.index_points.shape[-1] != (size := self.index_points.shape[-1]):
            raise ValueError(
                f"{family}.condition: index_points must end in the {size} features of the observed "
                f"points, got shape {new.index_points.shape}"
            )
        shapes = {"observations": values.shape[:-1], "the new process": new.batch_shape}
        shape = common_batch_shape(shapes, f"{family}.condition")
        noise = jnp.repeat(self.observation_noise_variance[..., None], n, -1)
        data = Observations(self.index_points, values, noise, validate_args=self.validate_args)
        if self._data is not None:
            both = (d.broadcast_to(shape) for d in (self._data, data))
            data = jax.tree.map(lambda *xs: jnp.concatenate(xs, len(shape)), *both)
        return new._broadcast_batch(shape)._replace(_data=data._broadcast_batch(shape))

    @functools.partial(jax.jit, static_argnums=1, inline=True)
    def _derive(self, hook: str) -> Any:
        """The distribution that a hook makes, compiled and checked."""
        d = getattr(self._prepare()[0], hook)()._replace(validate_args=self.validate_args)
        return jax.tree.map(lambda x: x.astype(self.dtype), d)

    def _prior_mean(self, points: Array) -> Array:
        if self.mean_fn is None:
            return jnp.zeros_like(points[..., 0])
        return jax.vmap(self.mean_fn, -2, -1)(points).astype(points.dtype)

    def _prior_variance(self, points: Array) -> Array:
        return jax.vmap(lambda x: self.kernel(x, x), -2, -1)(points).astype(points.dtype)

    def _prior_covariance(self, rows: Array, columns: Array) -> Array:
        table = jax.vmap(jax.vmap(self.kernel, (None, -2), -1), (-2, None), -2)
        return table(rows, columns).astype(rows.dtype)

    def _regression(self) -> Regression:
        if (data := self._data) is None:
            nothing = self.index_points[..., :0].mT
            return Regression(nothing, nothing.sum(-1, keepdims=True))
        points = data.points
        tril = self._factor(self._prior_covariance(points, points), points, data.noise).tril
        residuals = (data.values - self._prior_mean(points))[..., None]
        cross = self._prior_covariance(points, self.index_points)
        return Regression(solve_lower(tril, cross), solve_lower(tril, residuals))

    def _factor(self, covariance: Array, points: Array, noise: Array) -> Factorized:
        variances = self._prior_variance(points)
        return _stable_cholesky(covariance, variances, noise, self.kernel.dtype)

    def _location(self, fit: Regression) -> Array:
        return self._prior_mean(self.index_points) + matmul(fit.residuals.mT, fit.cross)[..., 0, :]

    def _function_covariance(self, fit: Regression) -> Array:
        return self._prior_covariance(self.index_points, self.index_points) - gram(fit.cross.mT)

    def _factorized(self, fit: Regression) -> Factorized:
        noise = self.observation_noise_variance[..., None]
        return self._factor(self._function_covariance(fit), self.index_points, noise)

    def _gaussian_variance(self, fit: Regression) -> Array:
        prior, info = self._prior_variance(self.index_points), jnp.finfo(self.kernel.dtype)
        left = jnp.maximum(prior - (fit.cross**2).sum(-2), info.eps * prior + info.tiny)
        return jnp.where(prior < 0, jnp.nan, left) + self.observation_noise_variance[..., None]

    def _joint(self) -> Distribution:
        """The same distribution, by its location and Cholesky factor."""
        raise NotImplementedError

    def _sample(self, key: Array, shape: Shape) -> Array:
        return self._joint()._sample(key, shape)

    def _entropy(self) -> Array:
        return self._joint()._entropy()

    def _mean(self) -> Array:
        return self._location(self._regression())

    _mode = _mean

    def _variance(self) -> Array:
        return self._gaussian_variance(self._regression())

    def _covariance(self) -> Array:
        fit = self._regression()
        on_diagonal = jnp.eye(self.event_shape[0], dtype=bool)
        variances = self._gaussian_variance(fit)[..., None]
        return jnp.where(on_diagonal, variances, self._function_covariance(fit))


def _stable_cholesky(
    covariance: Array, variances: Array, noise: Array, dtype: np.dtype
) -> Factorized:
    """Factorizes ``covariance + diag(noise)``, with noise no less than rounding calls for.

    A smooth kernel's matrix is singular within rounding. Errors in ``dtype``, relative to the prior
    ``variances``, move its eigenvalues by about ``sqrt(n)`` if random, and ``n`` if they line up.
    """
    n, info = covariance.shape[-1], jnp.finfo(dtype)
    variances += info.eps * variances.max(-1, keepdims=True, initial=0)
    least = (8 * math.sqrt(n) + n / 8) * info.eps * variances + info.tiny

    def matrix(boost: Array) -> Array:
        return covariance + diagonal_matrix(jnp.maximum(noise, boost[..., None] * least))

    def has_failed(tril: Array) -> Array:
        return jnp.isnan(tril[..., -1:, -1:].sum((-2, -1)))

    def attempt(state: tuple[int, Array, Array]) -> tuple[int, Array, Array]:
        count, boost, tril = state
        boost = jnp.where(has_failed(tril), 10.0**count, boost).astype(boost.dtype)
        return count + 1, boost, cholesky(jax.lax.stop_gradient(matrix(boost)))

    def goes_on(state: tuple[int, Array, Array]) -> Array:
        return (state[0] < _ATTEMPTS) & ~everywhere(~has_failed(state[2]))

    failed = jnp.full_like(matrix(jnp.ones((), covariance.dtype)), jnp.nan)
    _, boost, tril = jax.lax.while_loop(goes_on, attempt, (0, failed.sum((-2, -1)), failed))
    return Factorized(final := matrix(boost), as_cholesky(final, tril))
