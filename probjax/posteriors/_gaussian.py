import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from probjax import samplers
from probjax._checks import as_key, widen
from probjax._jacobians import Jacobian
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

    def _footprint(self, jacobian: Jacobian) -> int:
        """About how many numbers ``_output_covariance`` holds for each direction."""
        return jacobian.footprint(jacobian.layouts()) + sum(w.size for w in self.loc.values())

    def _output_covariance(
        self, jacobian: Jacobian, args: Any, directions: Array, full: bool
    ) -> tuple[Array, Array]:
        """An example's output, and ``D J Σ Jᵀ Dᵀ`` or its diagonal for the directions ``D``."""
        transposed = jax.linear_transpose(self.apply_root, self.loc)
        output, pullback = jacobian.rows(args)
        gradients = pullback(directions)
        whitened = jax.vmap(lambda gradient: ravel_pytree(transposed(gradient))[0])(gradients)
        if full:
            return output, jnp.matmul(whitened, whitened.T, precision="highest")
        return output, jnp.square(whitened).sum(1)

    @functools.partial(jax.jit, inline=True)  # An eager draw then rounds as a compiled one.
    def _from_noise(self, noise: Weights) -> Weights:
        return jax.tree.map(jnp.add, self.loc, self.apply_root(noise))
