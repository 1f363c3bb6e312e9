import math
import numbers
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from probjax._checks import check_choice, widen
from probjax._promotion import standard_promotion
from probjax.nn._bayesian.ensemble import Ensemble
from probjax.nn._bayesian.module import Bayesian
from probjax.nn._bayesian.priors import Prior, prior_for
from probjax.nn._layers.deferred import check_built
from probjax.nn._network.adapters import adapt
from probjax.nn._network.network import Network
from probjax.nn._network.state import holds
from probjax.posteriors import MeanField


@standard_promotion
def bayesianize(
    model: Any,
    *,
    prior: Prior | None = None,
    init_scale: float = 1e-3,
    select: Any = ...,
    estimator: Literal["weights", "local"] = "weights",
    params: Any = None,
) -> Bayesian:
    """Converts a Flax model to a Bayesian neural network with a mean-field Gaussian posterior.

    Training it with ``elbo`` is Bayes by Backprop (Blundell and others 2015).

    >>> import jax
    >>> from flax import nnx
    >>> model = bayesianize(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    >>> y, losses = model(jnp.ones((5, 3)), key=jax.random.key(0))
    >>> y.shape, list(losses)
    ((5, 2), ['weight_kl'])

    Args:
        model: An NNX or Equinox module, new or pretrained; or, with ``params``, a Linen module or
            a function ``apply(params, x)``. It is left unchanged.
        prior: A distribution that broadcasts to every selected array, or a function
            ``(name, starting weights) -> distribution``. By default ``Normal(0, 1)``.
        init_scale: The posterior's standard deviation at the start. The default barely changes a
            trained model's predictions. In ``fit`` and ``train_step`` the data soon take over.
        select: Which parameters are random; the others are trained as usual. A part of a name such
            as ``"head"`` or ``"layers/*/kernel"``, a submodule, an NNX filter such as a function
            of ``(path, variable)``, or a list of those. By default all.
        estimator: ``"weights"`` draws the weights once for a batch. ``"local"`` trains with the
            local reparameterization trick (Kingma and others 2015), where that is the same model.
        params: The variables of a Linen module, the parameters of a function, or the
            ``eqx.nn.State`` of an Equinox model that has one.

    Returns:
        A stochastic module whose posterior is centred on the weights of ``model``.
    """
    check_choice(estimator, ("weights", "local"), "estimator", "bayesianize")
    if not (isinstance(init_scale, numbers.Real | Array) and 0 < init_scale < math.inf):
        raise ValueError(f"bayesianize: init_scale must be positive and finite, got {init_scale!r}")
    model = adapt(model, params, "bayesianize")
    check_built(model, "bayesianize")
    if holds(model, Bayesian):
        raise ValueError(
            f"bayesianize: model must not be Bayesian already, got a {type(model).__name__} that "
            "is or holds such a block. Start from its mean_model()"
        )
    if holds(model, Ensemble):
        raise ValueError(
            f"bayesianize: model must not be or hold an Ensemble, got a {type(model).__name__} "
            "that does. Use Ensemble(bayesianize(member) for member in members)"
        )
    network, weights = Network.split(model, select)
    loc = {name: widen(w) for name, w in weights.items()}
    log_scale = {name: jnp.full_like(w, math.log(init_scale)) for name, w in loc.items()}
    priors = {name: prior_for(prior, name, w) for name, w in loc.items()}
    return Bayesian(network, MeanField(loc, log_scale), priors, estimator)
