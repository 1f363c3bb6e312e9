"""Layers whose output is a latent variable."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from probjax._checks import as_key, check_count
from probjax._promotion import standard_promotion_in_methods
from probjax.bijectors import ImageSet
from probjax.constraints import Constraint, JoinedSet, unwrap_independent
from probjax.distributions import (
    Distribution,
    Independent,
    IntervalWithAtoms,
    Joint,
    Masked,
    MultivariateNormalDiag,
    Normal,
    TransformedDistribution,
    check_distribution_type,
    has_steady_grad,
    is_distribution,
    kl_divergence,
)
from probjax.losses import Losses
from probjax.nn._layers.distribution_source import check_not_hidden, distribution_from, hold
from probjax.nn._layers.relaxed import as_discrete, is_relaxed, relaxed_draw
from probjax.nn._network.reports import Reporter, report


class _LatentLayer(nnx.Module, Reporter):
    """What the layers share: a draw from the posterior, and its KL divergence from the prior.

    Attributes:
        use_mean: Gives the posterior's mean in place of a draw; set by ``predict(method="mean")``.
        sample_kl: Reports ``"sampled_kl"``, which is ``log q(z | x) - log p(z)`` at the draw, in
            place of ``"kl"``; set by ``importance_weighted``.
    """

    def __init__(self) -> None:
        self.use_mean = False
        self.sample_kl = False

    def _draw(self, q: Any, p: Any, key: Array, batch_ndims: int) -> tuple[Any, Losses]:
        def per_example(x: Array) -> Array:
            return x.sum(range(batch_ndims, x.ndim))

        key = as_key(key, type(self).__name__)
        kl = None if self.sample_kl else _closed_form_kl(as_discrete(q, like=p), p)
        is_pathwise = has_steady_grad(q) if self.sample_kl else q.has_grad
        if is_relaxed(q, p):
            z, log_ratio = relaxed_draw(q, p, key)
        elif kl is not None:
            z = q.sample(key)
        elif is_pathwise:
            z, log_q = q.sample_and_log_prob(key)
            log_ratio = log_q - p.log_prob(z)
        else:
            z = jax.lax.stop_gradient(q.sample(key))
            log_q = q.log_prob(z)
            log_ratio = log_q - p.log_prob(z)
        term = per_example(log_ratio if kl is None else kl)

        if self.use_mean:
            return _mean(q), {"kl": term}
        if not self.sample_kl:
            return z, {"kl": term if q.has_grad else term + _refuse_gradient(q)}
        if is_pathwise:
            return z, {"sampled_kl": term}
        score = per_example(log_q - jax.lax.stop_gradient(log_q))
        return z, {"sampled_kl": term, "score_function": score}


@standard_promotion_in_methods
class Latent(_LatentLayer):
    """A latent variable layer: samples ``z ~ q(z | x)``, and reports ``KL(q || prior)``.

    The loss ``"kl"`` is per example, in closed form where there is one, and else estimated from the
    draw. A relaxed (Gumbel-softmax) posterior may have a discrete prior: then the KL is that of the
    classes, and in evaluation mode the draws are discrete too.

    >>> from probjax import Laplace
    >>> layer = Latent(lambda x: Laplace(x, 1.0), Laplace())
    >>> z, losses = layer(jnp.zeros((5, 3)), key=jax.random.key(0))
    >>> z.shape, losses["kl"].shape
    ((5, 3), (5,))

    Args:
        posterior: A module or a function from the layer's inputs to a distribution, such as a
            conditional flow.
        prior: A distribution, which stays fixed; or a module that gives one when called with no
            argument, such as ``trainable(...)`` or a flow, which is trained too.
        batch_ndims: How many leading axes of ``z`` run over examples. The KL is summed over the
            others.
    """

    def __init__(
        self,
        posterior: Callable[..., Distribution],
        prior: Distribution | Callable[[], Distribution],
        *,
        batch_ndims: int = 1,
    ) -> None:
        super().__init__()
        if not callable(posterior) or isinstance(posterior, type):
            raise TypeError(
                "Latent: posterior must be a module or a function from the inputs to a "
                f"distribution, got {posterior!r}"
            )
        check_not_hidden(posterior, "Latent: posterior")
        self.posterior = posterior
        self.prior_source = hold(prior, "Latent: prior")
        self.batch_ndims = check_count(batch_ndims, "batch_ndims", "Latent", minimum=0)
        self.deterministic = False

    def prior(self) -> Distribution:
        """``p(z)``."""
        return distribution_from(self.prior_source, "Latent: prior")

    def __call__(self, *inputs: Any, key: Array) -> tuple[Any, Losses]:
        q = self.posterior(*inputs)
        check_distribution_type(q, "Latent: what posterior returns")
        z, losses = self._draw_parts(q, self.prior(), as_key(key, "Latent"))
        return z, report(losses, self)

    def _draw_parts(self, q: Distribution, p: Distribution, key: Array) -> tuple[Any, Losses]:
        q, p = _align(q, p)
        if isinstance(q, Joint) and isinstance(p, Joint):
            (ours, structure), (theirs, _) = q._flatten(), p._flatten()
            draws = list(map(self._draw_parts, ours, theirs, jax.random.split(key, len(ours))))
            total: Losses = {}
            for _, losses in draws:
                total |= {name: total.get(name, 0) + loss for name, loss in losses.items()}
            return structure.unflatten(z for z, _ in draws), total
        if len(q.batch_shape) < self.batch_ndims:
            raise ValueError(
                f"Latent: the posterior must have batch_ndims={self.batch_ndims} axes of examples, "
                f"got batch shape {q.batch_shape}. For a single example, use batch_ndims=0"
            )
        if self.deterministic and is_relaxed(q, p):
            z, losses = self._draw(as_discrete(q, like=p), p, key, self.batch_ndims)
            return z.astype(q.dtype), losses
        return self._draw(q, p, key, self.batch_ndims)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Follows ``nnx.view``."""
        if deterministic is not None:
            self.deterministic = deterministic


@standard_promotion_in_methods
class GaussianLatent(_LatentLayer):
    """The Gaussian latent layer of a variational autoencoder (VAE; Kingma and Welling 2014).

    It samples ``z ~ q(z | x)`` by the reparameterization trick, and reports ``KL(q || N(0, I))``
    per example, as ``"kl"``. With ``use_mean`` set, as ``predict(method="mean")`` does, ``z`` is
    the mean of ``q``.
    """

    def __init__(self, in_features: int, features: int, *, rngs: nnx.Rngs) -> None:
        super().__init__()
        self.loc = nnx.Linear(in_features, features, rngs=rngs)
        self.raw_scale = nnx.Linear(in_features, features, rngs=rngs)

    def posterior(self, x: Array) -> Normal:
        """``q(z | x)``."""
        return Normal(self.loc(x), jax.nn.softplus(self.raw_scale(x)) + 1e-6)

    def prior(self) -> Normal:
        """``p(z)``."""
        return Normal(jnp.zeros(self.loc.out_features), 1.0)

    def __call__(self, x: Array, *, key: Array) -> tuple[Array, Losses]:
        z, losses = self._draw(self.posterior(x), Normal(), key, jnp.ndim(x) - 1)
        return z, report(losses, self)


def _align(q: Distribution, p: Distribution) -> tuple[Distribution, Distribution]:
    """The two with one event shape, which is the smallest that both allow."""
    if isinstance(q, Joint) or isinstance(p, Joint):
        if q.event_shape != p.event_shape:
            raise ValueError(
                "Latent: the posterior and the prior must have the same event shapes, "
                f"got {q.event_shape} and {p.event_shape}"
            )
        return q, p
    shape, own = q.batch_shape + q.event_shape, p.batch_shape + p.event_shape
    ends = zip(own[::-1], shape[::-1], strict=False)
    if (
        len(own) > len(shape)
        or any(size not in (1, target) for size, target in ends)
        or p.event_shape != shape[len(shape) - len(p.event_shape) :]
    ):
        raise ValueError(
            f"Latent: the prior must broadcast to the shape {shape} of the posterior's samples, "
            f"got batch shape {p.batch_shape} and event shape {p.event_shape}"
        )
    q, p = _unwrapped(q), _unwrapped(p)
    if isinstance(q, Masked) and not isinstance(p, Masked):  # What is left out has no cost.
        if q.event_shape != p.event_shape:
            raise ValueError(
                "Latent: a masked posterior and its prior must have one event shape, "
                f"got {q.event_shape} and {p.event_shape}"
            )
        p = Masked(p, q.mask)
    if not is_relaxed(q, p) and _kind(q.support) != _kind(p.support):
        # Their densities would not be comparable.
        raise ValueError(
            "Latent: the posterior and the prior must have values of one kind, got a "
            f"{type(q).__name__} ({_kind(q.support)}) and a {type(p).__name__} ({_kind(p.support)})"
        )
    rank = max(len(q.event_shape), len(p.event_shape))

    def lift(d: Distribution) -> Distribution:
        if not (extra := rank - len(d.event_shape)):
            return d
        axes = shape[len(shape) - rank :][:extra]
        d = d._broadcast_batch(jnp.broadcast_shapes(d.batch_shape, axes))
        if type(d) is Normal and extra == 1:  # This family has closed forms with other vectors.
            return MultivariateNormalDiag(d.loc, d.scale, validate_args=d.validate_args)
        return Independent(d, extra)

    return lift(q), lift(p)


def _kind(support: Constraint) -> str:
    support = unwrap_independent(support)
    if support.is_discrete:
        return "one-hot vectors or counts" if support.event_dim else "integers"
    if isinstance(support, IntervalWithAtoms):
        return "real numbers with point masses"
    if not support._is_lower_dimensional or isinstance(support, JoinedSet):
        return "real numbers"
    if isinstance(support, ImageSet):
        return _kind(support.inputs if support.step._rearranges else support.step.codomain)
    return str(support)


def _mean(q: Distribution) -> Array:
    try:
        return q.mean()
    except NotImplementedError as error:
        raise NotImplementedError(
            f'Latent: method="mean" needs the mean of the posterior, but {error}. '
            'Use method="sample"'
        ) from None


def _unwrapped(d: Distribution) -> Distribution:
    return _unwrapped(d.base) if isinstance(d, Independent) else d


def _closed_form_kl(q: Distribution, p: Distribution) -> Array | None:
    # The rule for two transformed distributions holds only while their bijectors are equal.
    if _is_transformed(q) and _is_transformed(p):
        return None
    try:
        return kl_divergence(q, p)
    except NotImplementedError:
        return None


def _is_transformed(d: Distribution) -> bool:
    parts = jax.tree.leaves(d._parts, is_leaf=is_distribution)
    return isinstance(d, TransformedDistribution) or any(map(_is_transformed, parts))


@jax.custom_jvp
def _refuse_gradient(q: Distribution) -> Array:
    """Zero. Training would follow the KL alone, and never learn from the reconstruction."""
    return jnp.zeros((), q._float_dtype)


@_refuse_gradient.defjvp
def _(primals: tuple[Distribution], tangents: Any) -> Any:
    raise ValueError(
        f"Latent: samples of the posterior, a {type(_unwrapped(primals[0])).__name__}, carry no "
        "gradient. Train with importance_weighted, which uses the score function, or give a "
        "relaxed or straight-through posterior, and call train() so that its draws are relaxed"
    )
