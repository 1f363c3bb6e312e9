import jax
import jax.numpy as jnp
from jax import Array

from probjax._promotion import standard_promotion
from probjax.distributions._continuous.normal import HALF_LOG_2PI, Normal
from probjax.distributions._multivariate.matrices import (
    invert_lower,
    log_det_lower,
    matmul,
    sum_of_squares,
)
from probjax.distributions._multivariate.normal import MultivariateNormal
from probjax.distributions._structured.process import Factorized, KernelProcess
from probjax.special import solve_lower, solve_upper


class GaussianProcess(KernelProcess):
    """Gaussian process (GP): a random function's values at ``index_points``, plus normal noise.

    ``log_prob`` is the log marginal likelihood, and ``condition`` does regression. Where the noise
    is lost in the rounding of the kernel matrix, factorizations raise it to that level (jitter).

    >>> gp = GaussianProcess(lambda a, b: jnp.exp(-jnp.sum((a - b) ** 2) / 2), [0.0, 1.0])
    >>> print(f"{gp.condition([1.0, 1.0], [0.5]).mean()[0]:.3f}")
    1.099

    Args:
        kernel: The covariance of two single points, each of shape ``(d,)``. It may close over
            traced arrays, or be a pytree of them, such as a module.
        index_points: Of shape ``(..., n, d)``; or ``(n,)``, for ``d = 1``.
        mean_fn: The mean at a single point; by default 0.
        observation_noise_variance: That of independent noise, the same on each value. An array
            makes a batch of processes.
    """

    def joint(self) -> MultivariateNormal:
        """The same distribution as a ``MultivariateNormal``, for its KL divergences and CDF."""
        return self._derive("_joint")

    def marginals(self) -> Normal:
        """The distribution at each point, along the last batch axis."""
        return self._derive("_marginals")

    def _joint(self) -> MultivariateNormal:
        fit = self._regression()
        return MultivariateNormal(
            self._location(fit), scale_tril=self._factorized(fit).tril, validate_args=False
        )

    def _marginals(self) -> Normal:
        fit = self._regression()
        return Normal(self._location(fit), jnp.sqrt(self._gaussian_variance(fit)))

    def _log_prob(self, x: Array) -> Array:
        fit = self._regression()
        return _log_normal(self._factorized(fit), (x - self._location(fit))[..., None])


@jax.custom_jvp
def _log_normal(covariance: Factorized, column: Array) -> Array:
    squares = sum_of_squares(solve_lower(covariance.tril, column))
    return -squares / 2 - log_det_lower(covariance.tril) - column.shape[-2] * HALF_LOG_2PI


@_log_normal.defjvp
@standard_promotion
def _log_normal_jvp(
    primals: tuple[Factorized, Array], tangents: tuple[Factorized, Array]
) -> tuple[Array, Array]:
    """Through the matrix, which takes one solve less than through its factor."""
    ((_, tril), column), ((d_matrix, _), d_column) = primals, tangents
    score, root = solve_upper(tril.mT, solve_lower(tril, column)), invert_lower(tril)
    by_value = (score * (matmul(d_matrix, score) / 2 - d_column)).sum((-2, -1))
    return _log_normal(*primals), by_value - (matmul(root.mT, root) * d_matrix).sum((-2, -1)) / 2
