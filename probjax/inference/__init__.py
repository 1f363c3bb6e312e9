"""Posteriors for trained models: the Laplace approximation, and the log-posterior for MCMC."""

from probjax.inference._laplace import laplace_posterior
from probjax.inference._log_posterior import LogPosterior, log_posterior

__all__ = ["laplace_posterior", "log_posterior"]
