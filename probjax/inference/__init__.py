"""Posteriors without variational training: the Laplace approximation, and MCMC."""

from probjax.inference._laplace import laplace_posterior
from probjax.inference._log_posterior import LogPosterior, log_posterior
from probjax.inference._mcmc.posterior import mcmc_posterior

__all__ = ["laplace_posterior", "log_posterior", "mcmc_posterior"]
