"""Layers whose output is a latent variable."""

import jax
from flax import nnx
from jax import Array

from probjax.distributions import Normal, kl_divergence
from probjax.losses import Losses


class GaussianLatent(nnx.Module):
    """Samples ``z ~ q(z | x)`` and reports ``KL(q || N(0, I))`` per example, as ``"kl"``.

    With ``use_mean`` set, as ``predict(method="mean")`` does, ``z`` is the mean of ``q``.
    """

    def __init__(self, in_features: int, features: int, *, rngs: nnx.Rngs) -> None:
        self.loc = nnx.Linear(in_features, features, rngs=rngs)
        self.raw_scale = nnx.Linear(in_features, features, rngs=rngs)
        self.use_mean = False

    def posterior(self, x: Array) -> Normal:
        """``q(z | x)``."""
        return Normal(self.loc(x), jax.nn.softplus(self.raw_scale(x)) + 1e-6)

    def __call__(self, x: Array, *, key: Array) -> tuple[Array, Losses]:
        q = self.posterior(x)
        z = q.mean() if self.use_mean else q.sample(key)
        return z, {"kl": kl_divergence(q, Normal()).sum(-1)}
