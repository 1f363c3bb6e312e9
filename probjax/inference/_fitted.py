"""Laplace posteriors for any scale of the prior and of the noise, from one pass over the data."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from probjax.distributions import Distribution, Normal
from probjax.inference._accumulate import Totals
from probjax.inference._curvature import Spectrum, flat
from probjax.inference._noise import with_noise_times
from probjax.inference._tuning import noise_by_evidence, scale_by_evidence
from probjax.nn import Bayesian, Linearized, Network
from probjax.posteriors import GaussianPosterior, Weights


@dataclasses.dataclass(frozen=True)
class Fitted:
    """All that the pass has found.

    Attributes:
        priors: The user's. By default they are ``Normal(0, scale)``.
        noise: The name of the ``LearnedNoise`` that is tuned.
        as_trained: Its value before that.
        is_rowwise: Whether a row's output is known to be a function of that row alone.
    """

    weights: Weights
    network: Network
    spectrum: Spectrum
    totals: Totals
    priors: dict[str, Distribution] | None
    noise: str | None
    as_trained: Weights
    is_linearized: bool
    is_rowwise: bool

    def by_evidence(self) -> tuple[float, float]:
        """The prior's scale and the noise's factor that maximize the marginal likelihood."""
        eigenvalues = self.spectrum.eigenvalues
        if self.priors is not None:
            return 1.0, noise_by_evidence(eigenvalues / self.spectrum.prior_precisions, self.totals)
        trained_norm = np.square(flat(self.weights)).sum()

        def norm_at(ratio: float) -> float:
            if (found := self._at_the_weights) is None:
                return trained_norm
            weights, score = found
            return np.square((eigenvalues * weights + score) / (eigenvalues + 1 / ratio)).sum()

        return scale_by_evidence(eigenvalues, norm_at, trained_norm, self.totals)

    def posterior(self, scale: float, noise: float) -> GaussianPosterior:
        return self.spectrum.posterior(self._precisions(scale, noise) ** -0.5)

    def model(self, scale: float, noise: float) -> Bayesian:
        """The posterior in evaluation mode."""
        posterior = self.posterior(scale, noise)
        network, priors = self.network, self._priors(scale)
        if self.noise is not None:
            network = with_noise_times(network, self.noise, self._noise_factors(noise))
        if self.is_linearized:
            model: Bayesian = Linearized(
                network, posterior, priors, self.as_trained, self.is_rowwise
            )
        else:
            model = Bayesian(network, posterior, priors, "weights")
        model.eval()
        return model

    def log_evidence(self, scale: float, noise: float) -> float:
        """Laplace's estimate: the joint density at its mode, times the posterior's volume."""
        totals, factors = self.totals, self._noise_factors(noise)
        changes = totals.squares * (1 - factors**-2) / 2 - totals.targets * np.log(factors)
        precisions = self._precisions(scale, noise)
        log_det, rise = np.log(precisions * scale**2).sum(), 0.0
        if (found := self._at_the_weights) is not None:
            weights, score = found
            rise = np.sum((score / noise**2 - weights / scale**2) ** 2 / precisions) / 2
        log_prior = log_prior_term(self._priors(scale), self.weights)
        return float(totals.log_likelihood + changes.sum() + log_prior + rise - log_det / 2)

    @functools.cached_property
    def _at_the_weights(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The weights less the prior's mean, and the log-likelihood's gradient, in the eigenbasis.

        With the whole matrix and a normal likelihood, one Newton step from the trained weights
        finds the mode of the linearized model. Those weights would overstate the prior's scale by
        all that no data determine, such as their initial values (Antorán and others 2022). In other
        cases the step cannot be trusted, and they stand in for the mode.
        """
        priors, vectors = self._priors(1.0), self.spectrum.vectors
        if vectors is None or not self.totals.score or {*map(type, priors.values())} != {Normal}:
            return None
        normals: Any = [(name, priors[name], w.shape) for name, w in self.weights.items()]
        locs = flat({name: np.broadcast_to(d.loc, shape) for name, d, shape in normals})
        scales = flat({name: np.broadcast_to(d.scale, shape) for name, d, shape in normals})
        weights, score = (flat(self.weights) - locs) / scales, flat(self.totals.score) * scales
        return weights @ vectors, score @ vectors

    def _precisions(self, scale: float, noise: float) -> np.ndarray:
        return self.spectrum.eigenvalues / noise**2 + self.spectrum.prior_precisions / scale**2

    def _priors(self, scale: float) -> dict[str, Distribution]:
        dtypes = {name: w.dtype.type for name, w in self.weights.items()}
        return self.priors or {name: Normal(t(0), t(scale)) for name, t in dtypes.items()}

    def _noise_factors(self, noise: float) -> np.ndarray:
        """``noise`` on the whole, shared among the features as their residuals are."""
        totals = self.totals
        if (scales := totals.residual_scales()) is None:
            return np.full_like(totals.squares, noise)
        return noise * scales / np.sqrt(totals.squares.sum() / totals.targets.sum())


def log_prior_term(priors: dict[str, Distribution], weights: Weights) -> float:
    """The log of the prior's density at ``weights`` over the peak of a normal of its variance."""
    total = 0.0
    for name, w in weights.items():
        d: Any = priors[name]
        if type(d) is Normal:
            standardized = (np.asarray(w, float) - np.asarray(d.loc)) / np.asarray(d.scale)
            total -= np.square(standardized).sum() / 2
        else:
            variances = np.broadcast_to(np.asarray(d.variance(), float), w.shape)
            total += float(jnp.sum(d.log_prob(w))) + np.log(2 * np.pi * variances).sum() / 2
    return float(total)
