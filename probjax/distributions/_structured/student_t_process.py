import math

import jax.numpy as jnp
from jax import Array

from probjax.constraints import IntervalSet
from probjax.distributions._base import Distribution, Param, param
from probjax.distributions._continuous.student_t import StudentT
from probjax.distributions._multivariate.matrices import sum_of_squares
from probjax.distributions._multivariate.student_t import MultivariateStudentT
from probjax.distributions._structured.process import KernelProcess, Regression


class _FiniteVariance(Distribution):
    df: Param = param(IntervalSet(2.0, math.inf, open_low=True))


class StudentTProcess(KernelProcess, _FiniteVariance):
    """Student's t-process: a Gaussian process with an uncertain overall scale, and heavy tails.

    Its covariance is that of the ``GaussianProcess`` with the same arguments. Given data, its
    spread follows the size of their residuals. From Shah, Wilson and Ghahramani (2014), "Student-t
    processes as alternatives to Gaussian processes".

    Args:
        df: The degrees of freedom, above 2. Infinity gives the Gaussian process.
        kernel, index_points, mean_fn, observation_noise_variance: As for ``GaussianProcess``.
    """

    def joint(self) -> MultivariateStudentT:
        """The same distribution as a ``MultivariateStudentT``."""
        return self._derive("_joint")

    def marginals(self) -> StudentT:
        """The distribution at each point, along the last batch axis."""
        return self._derive("_marginals")

    def _posterior_df(self, fit: Regression) -> Array:
        return self.df + fit.residuals.shape[-2]

    def _inflation(self, fit: Regression, less: int) -> Array:
        """Beside a Gaussian process: the squared scale if ``less`` is 0, the variance if 2."""
        excess = sum_of_squares(fit.residuals) - fit.residuals.shape[-2] - 2 + less
        return (1 + excess / (self._posterior_df(fit) - less))[..., None]

    def _joint(self) -> MultivariateStudentT:
        fit = self._regression()
        tril = jnp.sqrt(self._inflation(fit, 0))[..., None] * self._factorized(fit).tril
        df = self._posterior_df(fit)
        return MultivariateStudentT(df, self._location(fit), tril, validate_args=False)

    def _marginals(self) -> StudentT:
        fit = self._regression()
        scale = jnp.sqrt(self._inflation(fit, 0) * self._gaussian_variance(fit))
        return StudentT(self._posterior_df(fit)[..., None], self._location(fit), scale)

    def _log_prob(self, x: Array) -> Array:
        return self._joint()._log_prob(x)

    def _variance(self) -> Array:
        return self._inflation(self._regression(), 2) * super()._variance()

    def _covariance(self) -> Array:
        return self._inflation(self._regression(), 2)[..., None] * super()._covariance()
