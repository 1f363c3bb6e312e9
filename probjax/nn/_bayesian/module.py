"""A posterior over the parameters of any model."""

import inspect
import math
import numbers
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.extend.core import get_opaque_trace_state

from probjax._checks import as_key, check_choice
from probjax.distributions import Distribution, Normal
from probjax.losses import Losses, is_per_dataset
from probjax.moments import MuVar
from probjax.nn._bayesian.ensemble import holds_ensemble
from probjax.nn._bayesian.local_reparameterization import call_with_local_noise
from probjax.nn._bayesian.moments import model_moments
from probjax.nn._bayesian.priors import Prior, prior_for, weight_kl
from probjax.nn._layers.deferred import check_built
from probjax.nn._network.adapters import as_nnx
from probjax.nn._network.blueprint import Blueprint, Leaf, leaves_of
from probjax.nn._network.collect import call_layer
from probjax.nn._network.reuse import earlier_use, is_shared, pin_draws
from probjax.nn._network.select import choose
from probjax.nn._network.signature import mode_flags, open_parameters, with_key
from probjax.nn._network.state import track_updates, variables_of, write


class Fixed(nnx.Variable):
    """State that no optimiser should touch."""


def bayesianize(
    model: Any,
    *,
    prior: Prior | None = None,
    init_scale: float = 1e-3,
    select: Any = ...,
    estimator: Literal["weights", "local"] = "weights",
    params: Any = None,
) -> "Bayesian":
    """Gives each weight of ``model`` an independent normal posterior, centred on its value.

    >>> model = bayesianize(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    >>> y, losses = model(jnp.ones((5, 3)), key=jax.random.key(0))
    >>> y.shape, list(losses)
    ((5, 2), ['weight_kl'])

    Args:
        model: An NNX module; or, with ``params``, a Linen module or a function
            ``apply(params, x)``. It is left unchanged.
        prior: A distribution that broadcasts to every selected array, or a function
            ``(name, starting weights) -> distribution``. By default ``Normal(0, 1)``.
        init_scale: The posterior's standard deviation at the start.
        select: Which parameters are random; the others are trained as usual. A part of a name such
            as ``"head"`` or ``"layers/*/kernel"``, a submodule, an NNX filter such as a function
            of ``(path, variable)``, or a list of those. By default all.
        estimator: ``"weights"`` draws the weights once for a batch. ``"local"`` draws, in training,
            the results of dense products for each example instead, where that is the same model.
        params: The variables of a Linen module, or the parameters of a function.
    """
    check_choice(estimator, ("weights", "local"), "estimator", "bayesianize")
    if not (isinstance(init_scale, numbers.Real | Array) and 0 < init_scale < math.inf):
        raise ValueError(f"bayesianize: init_scale must be positive and finite, got {init_scale!r}")
    model = as_nnx(model, params)
    check_built(model, "bayesianize")
    if any(isinstance(module, Bayesian) for _, module in nnx.iter_modules(model)):
        raise ValueError(
            f"bayesianize: model must not be Bayesian already, got a {type(model).__name__} that "
            "is or holds such a block. Start from its mean_model()"
        )
    if holds_ensemble(model):
        raise ValueError(
            f"bayesianize: model must not be or hold an Ensemble, got a {type(model).__name__} "
            "that does. Use Ensemble(bayesianize(member) for member in members)"
        )
    leaves = list(leaves_of(variables_of(model)))
    chosen = choose(model, list(filter(is_trainable, leaves)), select)
    return Bayesian(Blueprint.of(model), leaves, chosen, prior, float(init_scale), estimator)


def is_trainable(leaf: Leaf) -> bool:
    is_float = jnp.issubdtype(jax.dtypes.result_type(leaf.value), jnp.floating)
    return isinstance(leaf.variable, nnx.Param) and is_float


class Bayesian(nnx.Module):
    """A model with a posterior over its weights. Made by ``bayesianize``.

    It holds arrays by name and no live model, so plain JAX transformations cannot untie shared
    weights. It holds no random stream either: dropout follows the key of the call.

    Attributes:
        loc: The posterior means, by name.
        log_scale: The logs of the posterior standard deviations.
        point: The parameters that were not selected.
        state: Everything else, such as the statistics of batch normalisation.
        use_mean: Whether a call uses the posterior means instead of a draw.
    """

    # Set on the copies that `moments` traces.
    _pinned_kl: Array | None = None
    _unpinned_loc: dict[str, Array] | None = None

    def __init__(
        self,
        blueprint: Blueprint,
        leaves: list[Leaf],
        chosen: list[Leaf],
        prior: Prior | None,
        init_scale: float,
        estimator: str,
    ) -> None:
        weights = {leaf.name: jnp.asarray(leaf.value) for leaf in chosen}
        # An update of 1e-3 times a weight is lost in bfloat16, so the posterior is kept wider.
        locs = {n: w.astype(jnp.promote_types(w.dtype, jnp.float32)) for n, w in weights.items()}
        self.loc = nnx.data({n: nnx.Param(w) for n, w in locs.items()})
        self.log_scale = nnx.data(
            {n: nnx.Param(jnp.full_like(w, math.log(init_scale))) for n, w in locs.items()}
        )
        self.priors = nnx.data({n: Fixed(prior_for(prior, n, w)) for n, w in locs.items()})
        point, state = {}, {}
        for leaf in leaves:
            if leaf.name in weights or isinstance(leaf.variable, nnx.RngState):
                continue
            if is_trainable(leaf):
                point[leaf.name] = nnx.Param(leaf.value)
            else:
                kind = nnx.BatchStat if isinstance(leaf.variable, nnx.BatchStat) else Fixed
                state[leaf.name] = kind(leaf.value)
        self.point, self.state = nnx.data(point), nnx.data(state)
        self._blueprint = blueprint
        self._dtypes = tuple((name, w.dtype) for name, w in weights.items())
        self.estimator = estimator
        self.use_mean = False
        # `train()` and `eval()` set these. Until then the model stays in the mode it came in.
        self.deterministic: bool | None = None
        self.use_running_average: bool | None = None

    def posterior(self) -> dict[str, Normal]:
        """The distribution of each array of random weights, by name."""
        scales = {name: jnp.exp(log) for name, log in _values(self.log_scale).items()}
        # Valid by construction, and too large to check at every step.
        return {n: Normal(w, scales[n], validate_args=False) for n, w in _values(self.loc).items()}

    def prior(self) -> dict[str, Distribution]:
        """The prior of each array of random weights, by name. It takes no gradient."""
        return jax.lax.stop_gradient(_values(self.priors))

    def mean_model(self) -> Any:
        """A new plain model at the posterior mean, in this one's mode."""
        return self._build(self._unpinned_loc or _values(self.loc), jax.random.key(0))

    def sample_model(self, key: Array) -> Any:
        """A new plain model, with the weights that a call with ``key`` draws."""
        key = as_key(key, "sample_model")
        return self._build(_draw(self.posterior(), key), _part(key, "streams"))

    def __call__(self, *args: Any, key: Array, **kwargs: Any) -> tuple[Any, Losses]:
        """The model's output for one draw of its weights, and their KL as ``"weight_kl"``.

        In training mode, statistics such as those of batch normalisation are updated in place.
        """
        key = as_key(key, "a Bayesian model")
        first = earlier_use(self, key)
        if first and first.trace != get_opaque_trace_state():
            raise RuntimeError(
                "a Bayesian block used by two layers of a StochasticSequential must share one draw "
                "of its weights, which cannot cross the JAX transformation around one of its uses"
            )
        posterior = self.posterior()
        is_pinned = self._pinned_kl is not None
        weights_key = first.key if first else key
        draws = {} if is_pinned else _draw(posterior, weights_key)

        def run(weights: dict[str, Array], inputs: Any) -> tuple[Any, Losses, dict[str, Array]]:
            args, kwargs = inputs
            model = self._build(weights, _part(key, "streams"))
            pin_draws(model, _part(weights_key, "noise"))
            changes = track_updates(model)
            kwargs = kwargs | self._mode_arguments(args, kwargs)
            output, losses = call_layer(model, args, _part(key, "model"), **kwargs)
            return output, losses, {leaf.name: leaf.value for leaf in leaves_of(changes())}

        if self.use_mean or is_pinned:
            output, losses, updates = run(_values(self.loc), (args, kwargs))
        elif self.estimator == "local" and not self.deterministic and not is_shared(self):
            output, losses, updates = call_with_local_noise(
                run, draws, posterior, (args, kwargs), _part(key, "local")
            )
        else:
            output, losses, updates = run(draws, (args, kwargs))

        if not self.deterministic:
            kept = updates.keys() & self.state.keys()
            write(self, {("state", name): self.state[name].replace(updates[name]) for name in kept})
        if first:
            losses = {name: loss for name, loss in losses.items() if not is_per_dataset(name)}
            return output, losses | {"weight_kl": jnp.zeros(())}
        kl = self._kl(draws) if self._pinned_kl is None else self._pinned_kl
        return output, losses | {"weight_kl": losses.get("weight_kl", jnp.zeros(())) + kl}

    def moments(
        self, *args: Any, correlated: bool = True, covariance: bool = False, **kwargs: Any
    ) -> tuple[Any, Losses]:
        """The mean and variance of the output as a ``MuVar``, and the expected losses, in one pass.

        They are over the weights, over dropout masks in training mode, and over any argument that
        is a ``MuVar``. Positional arrays have a row for each example; keyword ones are shared.

        Args:
            correlated: Whether to keep the correlations that shared weights and inputs create.
                That costs a backward pass for each output of an example.
            covariance: Whether to return a ``MuCov``, with each example's covariance.
        """
        return model_moments(self, args, kwargs, correlated, covariance)

    def _weight_moments(self) -> dict[str, MuVar]:
        variances = {n: jnp.exp(2 * log) for n, log in _values(self.log_scale).items()}
        return {
            name: MuVar._of(loc, None if self.use_mean else variances[name])
            for name, loc in _values(self.loc).items()
        }

    def _kl(self, draws: Mapping[str, Array]) -> Array:
        priors, log_scales = self.prior(), _values(self.log_scale)
        terms = (
            weight_kl(q, log_scales[n], priors[n], draws.get(n))
            for n, q in self.posterior().items()
        )
        return sum(terms, jnp.zeros(()))

    def _pin(self, weights: Mapping[str, Array], kl: Array) -> None:
        """Makes calls use these weights in place of a draw, and report this KL."""
        self._unpinned_loc = nnx.data(self._unpinned_loc or _values(self.loc))
        for name, value in weights.items():
            self.loc[name].set_value(value)
        self._pinned_kl = nnx.data(kl)

    def set_view(
        self, deterministic: bool | None = None, use_running_average: bool | None = None
    ) -> None:
        """Follows ``nnx.view``."""
        if deterministic is not None:
            self.deterministic = deterministic
        if use_running_average is not None:
            self.use_running_average = use_running_average

    @property
    def _call_signature(self) -> inspect.Signature:
        return with_key(self._blueprint.signature)

    def _mode_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, bool]:
        """The mode, for a model that takes it as an argument such as ``train``."""
        if self.deterministic is None:
            return {}
        flags = mode_flags(self.deterministic)
        if self.use_running_average is not None:
            flags["use_running_average"] = self.use_running_average
        return {name: flags[name] for name in open_parameters(self, args, kwargs) if name in flags}

    def _build(self, weights: dict[str, Array], key: Array) -> Any:
        arrays = jax.lax.stop_gradient(_values(self.state)) | _values(self.point)
        arrays |= {name: weights[name].astype(dtype) for name, dtype in self._dtypes}
        model = self._blueprint.build(arrays, key)
        if self.deterministic is not None:
            (model.eval if self.deterministic else model.train)()
        if self.use_running_average not in (None, self.deterministic):
            model.set_attributes(
                use_running_average=self.use_running_average, raise_if_not_found=False
            )
        if self.use_mean:
            model.set_attributes(use_mean=True, raise_if_not_found=False)
        return model

    def __repr__(self) -> str:
        count = sum(map(jnp.size, jax.tree.leaves(self.loc)))
        return f"Bayesian({self._blueprint.name}, {count:,} random weights)"

    __str__ = __repr__


def _values(variables: Mapping[str, nnx.Variable]) -> dict[str, Any]:
    return {name: variable.get_value() for name, variable in variables.items()}


def _part(key: Array, purpose: str) -> Array:
    return jax.random.fold_in(key, ("weights", "streams", "model", "local", "noise").index(purpose))


def _draw(posterior: dict[str, Normal], key: Array) -> dict[str, Array]:
    keys = jax.random.split(_part(key, "weights"), len(posterior))
    return {
        name: posterior[name].sample(k) for name, k in zip(sorted(posterior), keys, strict=True)
    }
