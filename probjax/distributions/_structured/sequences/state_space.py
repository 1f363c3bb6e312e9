import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax import samplers
from probjax._checks import Values, as_array, wide_dtype
from probjax._pytree import static
from probjax.constraints import Constraint, boolean, independent, real
from probjax.distributions._base import Param, Shape, param
from probjax.distributions._multivariate.matrices import matmul, matvec
from probjax.distributions._multivariate.normal import MultivariateNormal, MultivariateNormalBase
from probjax.distributions._structured.batching import over_batch
from probjax.distributions._structured.roots import normal_from_root
from probjax.distributions._structured.sequences import kalman
from probjax.distributions._structured.sequences.riccati import Dynamics
from probjax.distributions._structured.sequences.sequence import LatentChain
from probjax.special import all_last, diagonal

_MATRIX = independent(real, 2)


class LinearGaussianStateSpace(LatentChain[MultivariateNormal]):
    """Linear Gaussian state-space model (LGSSM), with a square-root Kalman filter and smoother.

    ::

        z[0] ~ initial
        z[t + 1] = transition_matrix @ z[t] + selection_matrix @ transition_noise
        x[t] = observation_matrix @ z[t] + observation_noise

    A value ``x`` has the shape ``(num_steps, m)``. The three distributions are multivariate normals
    of any kind, and the means of the noises act as offsets.

    >>> unit = MultivariateNormal(0.0, [[1.0]])
    >>> level = LinearGaussianStateSpace(2, [[1.0]], unit, [[1.0]], unit, unit)
    >>> print(level.filter([[2.0], [6.0]]).mean().round(3).tolist())
    [[1.0], [4.0]]

    Args:
        num_steps: The length of a sequence.
        transition_matrix, transition_noise: Of shape ``(n, n)``, and of size ``n``.
        observation_matrix, observation_noise: Of shape ``(m, n)``, and of size ``m``.
        initial: The first state, of size ``n``.
        selection_matrix: Of shape ``(n, k)``, for a ``transition_noise`` of size ``k``. It makes
            process noise singular, as for a fixed slope or a seasonal cycle.
        mask: True for what is observed, as in the methods: for each entry if it ends in
            ``(num_steps, m)``, and else for each step.
        parallel: Whether to use an associative scan: several times the work, in ``log(num_steps)``
            rounds, which suits accelerators.
        time_varying: The names of the matrices and noises whose last batch axis is time: of size
            ``num_steps`` for those of the observation, and one less for the others.
    """

    num_steps: int = static()
    transition_matrix: Param = param(_MATRIX)
    transition_noise: MultivariateNormalBase
    observation_matrix: Param = param(_MATRIX)
    observation_noise: MultivariateNormalBase
    initial: MultivariateNormalBase
    selection_matrix: Param = param(_MATRIX, default=None, kw_only=True)
    mask: Param = param(independent(boolean, 2), default=None, kw_only=True)

    support = _MATRIX
    _of_steps = ("observation_matrix", "observation_noise")
    _of_transitions = ("transition_matrix", "transition_noise")
    _state_rank = 1
    _data_params = ("selection_matrix",)

    @property
    def arg_constraints(self) -> dict[str, Constraint]:
        rules = super().arg_constraints
        return rules | {name: independent(real, 3) for name in self.time_varying if name in rules}

    def _check_parts(self) -> None:
        family = type(self).__name__
        for name in ("transition_noise", "observation_noise", "initial"):
            if not isinstance(part := vars(self)[name], MultivariateNormalBase):
                raise TypeError(
                    f"{family}: {name} must be a MultivariateNormal, MultivariateNormalDiag or "
                    f"LowRankMultivariateNormal, got {type(part).__name__}"
                )
        (n,), (k,), m = self.initial.event_shape, self.transition_noise.event_shape, self._size
        if self.selection_matrix is None and k != n:
            raise ValueError(
                f"{family}: transition_noise must have the size {n} of initial, got {k}. For noise "
                f"in only some directions, pass a selection_matrix of shape {(n, k)}"
            )
        rules = {
            "transition_matrix": ((n, n), "the size of initial"),
            "observation_matrix": ((m, n), "the sizes of observation_noise and initial"),
            "selection_matrix": ((n, k), "the sizes of initial and transition_noise"),
        }
        for name, (shape, reason) in rules.items():
            if name in self.arg_constraints:
                got = as_array(vars(self)[name], f"{family}: {name}", may_overflow=True).shape
                if got[-2:] != shape:
                    raise ValueError(f"{family}: {name} must end in {shape}, {reason}, got {got}")
        super()._check_parts()

    @property
    def _size(self) -> int:
        return self.observation_noise.event_shape[0]

    @property
    def event_shape(self) -> Shape:
        return (self.num_steps, self._size)

    def marginals(self) -> MultivariateNormal:
        """The distribution of each step's observation, with time as the last batch axis."""
        return self._run("_marginals", 2)

    def _fit_mask(self, mask: Array) -> Array:
        if mask.shape[-2:] not in (self.event_shape, (self.num_steps, 1)):
            mask = super()._fit_mask(mask)[..., None]
        return jnp.broadcast_to(mask, (*mask.shape[:-1], self._size))

    def _observed(self, x: Values, mask: Values | None) -> tuple[Array, Array | None]:
        x = as_array(x, f"{type(self).__name__}: value")
        if self._size == 1 and x.shape[-1:] == (self.num_steps,) and x.shape[-2:] != (1, 1):
            x = x[..., None]  # A series of numbers.
        return super()._observed(x, mask)

    def _model(self) -> kalman.Model:
        def noise(name: str) -> tuple[Array, Array]:
            d = vars(self)[name]
            return self._over_time(name, d.loc, 1), self._over_time(name, d._read_tril(), 2)

        (drift, q), (bias, r) = noise("transition_noise"), noise("observation_noise")
        if self.selection_matrix is not None:
            selection = self.selection_matrix[..., None, :, :]
            drift, q = matvec(selection, drift), matmul(selection, q)
        f = self._over_time("transition_matrix", self.transition_matrix, 2)
        h = self._over_time("observation_matrix", self.observation_matrix, 2)
        mask = jnp.ones(self.event_shape, f.dtype)
        first = self.initial.loc, self.initial._read_tril()
        return kalman.Model(*first, Dynamics(f, q, h, r), drift, bias, mask)

    def _given(
        self, algorithm: Callable[..., Any], mask: Array | None, *args: tuple[Array, int]
    ) -> Any:
        """``algorithm`` for each model of the batch, and its arrays of the given ranks."""

        def run(model: kalman.Model, mask: Array | None, *arrays: Array) -> Any:
            model = model if mask is None else kalman.masked(model, mask.astype(self._float_dtype))
            return algorithm(model, *arrays, self.parallel)

        arrays = (self._model(), mask, *(x.astype(self._float_dtype) for x, _ in args))
        ranks = (kalman.RANKS, None if mask is None else 2, *(rank for _, rank in args))
        return over_batch(run, arrays, ranks)

    def _states(
        self, algorithm: Callable[..., kalman.Moments], x: Array, mask: Array | None
    ) -> MultivariateNormal:
        """With one covariance for all series that share a model and a mask."""
        mean, *matrices = self._given(algorithm, mask, (x, 2))
        shape = jnp.broadcast_shapes(self.batch_shape, () if mask is None else mask.shape[:-2])
        shape = (1,) * (x.ndim - 2 - len(shape)) + shape
        index = tuple(slice(1 if size == 1 else None) for size in shape)
        is_split = any(jax.typeof(mean).sharding.spec)  # Such an axis cannot be sliced.
        return normal_from_root(mean, *(a if is_split else a[index] for a in matrices))

    def _log_likelihood(self, x: Array, mask: Array | None) -> Array:
        log_prob = self._given(kalman.log_likelihood, mask, (jnp.where(jnp.isinf(x), 0, x), 2))
        return jnp.where(all_last(~jnp.isinf(x), 2) | jnp.isnan(log_prob), log_prob, -jnp.inf)

    def _filter(self, x: Array, mask: Array | None) -> MultivariateNormal:
        return self._states(kalman.filtered, x, mask)

    def _smooth(self, x: Array, mask: Array | None) -> MultivariateNormal:
        return self._states(kalman.smoothed, x, mask)

    def _posterior_mode(self, x: Array, mask: Array | None) -> Array:
        return self._given(kalman.smoothed, mask, (x, 2)).mean

    def _next_state(self, x: Array, mask: Array | None) -> MultivariateNormal:
        return self._states(kalman.next_state, x, mask)

    def _noise(self, key: Array, shape: Shape, dtype: np.dtype, more: int) -> tuple[Array, Array]:
        """For the first state, and for each transition with ``more`` entries besides."""
        (first_key, key), (k,) = jax.random.split(key), self.transition_noise.event_shape
        normal = functools.partial(samplers.normal, dtype=wide_dtype(dtype))
        first = normal(first_key, shape + self.initial.event_shape)
        return first, normal(key, (*shape, self.num_steps, k + more))

    def _posterior_noise(self, key: Array, shape: Shape, dtype: np.dtype) -> tuple[Array, Array]:
        return self._noise(key, shape, dtype, 0)

    def _posterior_sample(self, x: Array, mask: Array | None, noise: tuple[Array, Array]) -> Array:
        return self._given(kalman.posterior_sample, mask, (x, 2), (noise[0], 1), (noise[1], 2))

    def _sample(self, key: Array, shape: Shape) -> Array:
        first, noise = self._noise(key, shape[:-2], self.dtype, self._size)
        return self._given(kalman.sample, None, (first, 1), (noise, 2))

    def _marginals(self) -> MultivariateNormal:
        return normal_from_root(*self._given(kalman.marginals, None))

    def _mean(self) -> Array:
        return self._given(kalman.marginals, None).mean

    _mode = _mean

    def _variance(self) -> Array:
        return diagonal(self._given(kalman.marginals, None).covariance)

    def _entropy(self) -> Array:
        return self._given(kalman.entropy, self.mask)
