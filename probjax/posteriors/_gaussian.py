import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers
from probjax._checks import as_key, widen
from probjax.moments import MuVar
from probjax.posteriors._posterior import WeightPosterior, Weights, as_weights


class GaussianPosterior(WeightPosterior):
    """The base of Gaussian posteriors: ``loc + R ε`` for standard normal ``ε``.

    A subclass defines ``apply_root``, ``log_det_covariance`` and ``stddev``, and need never form
    the covariance ``R Rᵀ``.
    """

    loc: Weights

    def __post_init__(self) -> None:
        # An update of 1e-3 times a weight is lost in bfloat16, so the posterior is kept wider.
        self._set(loc=jax.tree.map(widen, as_weights(self.loc, f"{type(self).__name__}: loc")))

    def apply_root(self, noise: Weights) -> Weights:
        """The product ``R ε`` of the covariance's root with ``noise``, which is like ``loc``."""
        raise NotImplementedError(f"{type(self).__name__} must define apply_root")

    def log_det_covariance(self) -> Array:
        """The log-determinant of the covariance of all the weights."""
        raise NotImplementedError(f"{type(self).__name__} must define log_det_covariance")

    def mean(self) -> Weights:
        return self.loc

    def sample(self, key: Array) -> Weights:
        keys = jax.random.split(as_key(key, f"{type(self).__name__}.sample"), len(self.loc))
        arrays = zip(sorted(self.loc.items()), keys, strict=True)
        return self._from_noise({n: samplers.normal(k, w.shape, w.dtype) for (n, w), k in arrays})

    def _factors(self) -> tuple[dict[str, MuVar], Callable[[Weights], Weights]]:
        noise = {n: MuVar._of(jnp.zeros_like(w), jnp.ones_like(w)) for n, w in self.loc.items()}
        return noise, self._from_noise

    @functools.partial(jax.jit, inline=True)  # An eager draw then rounds as a compiled one.
    def _from_noise(self, noise: Weights) -> Weights:
        return jax.tree.map(jnp.add, self.loc, self.apply_root(noise))
