"""Normalizing flows: modules that make a bijector, and a distribution over a base."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from probjax._checks import Values, as_array, check_callable, check_choice, check_count
from probjax._promotion import standard_promotion_in_methods
from probjax.bijectors import Affine, Bijector, Compose, check_bijector_type
from probjax.distributions import Distribution, Normal, TransformedDistribution, check_array_valued
from probjax.nn._flows.block_autoregressive import BlockAutoregressiveLayers
from probjax.nn._flows.continuous import ContinuousLayers
from probjax.nn._flows.layers import (
    AutoregressiveLayers,
    CouplingLayers,
    FlowDistribution,
    Layers,
    Network,
    outputs_per_entry,
)
from probjax.nn._layers.distribution_source import distribution_from, hold
from probjax.nn._network.state import Fixed


@standard_promotion_in_methods
class Flow(nnx.Module):
    """A normalizing flow. It starts as the identity, and ends in a trained shift and scale.

    Args:
        features: The size of the vectors that it maps.
        transform: The map of one entry: affine, or a rational-quadratic spline.
        condition_features: The size of a condition, or 0 for none.
        num_layers: They are scanned over, so compile time does not depend on it.
        hidden: The widths of each layer's perceptron.
        activation: That of the perceptrons.
        num_bins: Of a spline.
        bound: A spline acts on ``[-bound, bound]``, and is the identity outside.
        base: A distribution of vectors or of their entries, or a module that gives one and is then
            trained too. By default the standard normal.
        final: A fixed bijector to apply last, such as ``Affine(mean, std)`` of the data or
            ``biject_to(support)``.
        rngs: For the initial weights.
    """

    _layers: ClassVar[type[Layers]]
    _forward_draws = False  # Else the layers' cheap direction is the density's.
    _kind: ClassVar[str] = "affine"

    def __init__(
        self,
        features: int,
        *,
        transform: Literal["affine", "spline"] = "affine",
        condition_features: int = 0,
        num_layers: int = 8,
        hidden: Sequence[int] = (64, 64),
        activation: Callable[[Array], Array] = jax.nn.relu,
        num_bins: int = 8,
        bound: float = 4.0,
        base: Distribution | Callable[[], Distribution] | None = None,
        final: Bijector | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        name = type(self).__name__
        if type(self) is Flow:
            raise TypeError("Flow is the base of the flows: make one such as CouplingFlow")
        self.features = check_count(features, "features", name)
        self.condition_features = check_count(condition_features, "condition_features", name, 0)
        self.num_layers = check_count(num_layers, "num_layers", name)
        check_choice(transform, ("affine", "spline"), "transform", name)
        num_bins = check_count(num_bins, "num_bins", name, minimum=2)
        self.num_bins = num_bins if transform == "spline" else None
        if not (isinstance(bound, int | float | np.floating) and 0 < bound < math.inf):
            raise ValueError(f"{name}: bound must be a positive, finite number, got {bound!r}")
        self.bound = float(bound)
        if not isinstance(hidden, Sequence):
            raise TypeError(f"{name}: hidden must be widths such as (64, 64), got {hidden!r}")
        self.hidden = tuple(check_count(width, "each of hidden", name) for width in hidden)
        check_callable(f"{name}: activation", activation)
        if isinstance(activation, nnx.Module):
            raise TypeError(f"{name}: activation must be a plain function, got a module")
        self.activation = activation
        self.base_source = None if base is None else hold(base, f"{name}: base")
        if final is not None:
            check_bijector_type(final, f"{name}: final")
        self.final = None if final is None else Fixed(final)
        if not isinstance(rngs, nnx.Rngs):
            raise TypeError(f"{name}: rngs must be such as nnx.Rngs(0), got {rngs!r}")
        self._create_weights(rngs)
        if base is not None or final is not None:  # Whatever does not fit raises now.
            condition = np.zeros(condition_features) if condition_features else None
            jax.eval_shape(self.distribution, condition)

    def _ends(self) -> tuple[int, int]:
        """How many numbers a perceptron reads besides the condition, and how many it gives."""
        inputs, entries = self._layers.sizes(self.features)
        return inputs, entries * outputs_per_entry(self.num_bins)

    def _stack(self, network: Network, condition: Array | None) -> Layers:
        return self._layers(network, condition, self.features, self.num_bins, self.bound)

    def _create_weights(self, rngs: nnx.Rngs) -> None:
        inputs, outputs = self._ends()
        sizes = [inputs + self.condition_features, *self.hidden, outputs]
        kernels, biases = _initial_weights(rngs.params(), self.num_layers, tuple(sizes))
        self.condition_kernel = nnx.Param(kernels[0][:, inputs:]) if sizes[0] > inputs else None
        self.kernels = nnx.List(map(nnx.Param, [kernels[0][:, :inputs], *kernels[1:]]))
        self.biases = nnx.List(map(nnx.Param, biases))
        self.shift = nnx.Param(jnp.zeros(self.features))
        self.log_scale = nnx.Param(jnp.zeros(self.features))

    def bijector(self, condition: Values | None = None) -> Bijector:
        """The map from the base's values to the data. Leading axes of ``condition`` are a batch."""
        kernels = tuple(kernel.get_value() for kernel in self.kernels)
        biases = tuple(bias.get_value() for bias in self.biases)
        extra = None if self.condition_kernel is None else self.condition_kernel.get_value()
        network = Network(kernels, biases, extra, self.activation)
        layers = self._stack(network, self._checked(condition))
        steps = [
            layers if self._forward_draws else layers.inv,
            Affine(self.shift.get_value(), jnp.exp(self.log_scale.get_value())),
        ]
        if self.final is not None:
            steps.append(jax.lax.stop_gradient(self.final.get_value()))
        return Compose(steps)

    def distribution(self, condition: Values | None = None) -> TransformedDistribution:
        """The base under ``bijector(condition)``."""
        return FlowDistribution(self.base(), self.bijector(condition))

    def base(self) -> Distribution:
        """The distribution of the bijector's inputs."""
        name, shape = type(self).__name__, (self.features,)
        if self.base_source is None:
            return Normal(jnp.zeros(shape, self.shift.get_value().dtype), 1.0)
        d = distribution_from(self.base_source, f"{name}: base")
        check_array_valued(d, f"{name}: base")
        if (own := d.batch_shape + d.event_shape) not in ((), shape):
            raise ValueError(f"{name}: base must have samples of shape {shape} or (), got {own}")
        return d if own else d.broadcast_to(shape)

    def __call__(self, condition: Values | None = None) -> TransformedDistribution:
        """``distribution(condition)``."""
        return self.distribution(condition)

    def _checked(self, condition: Values | None) -> Array | None:
        subject, size = f"{type(self).__name__}: condition", self.condition_features
        if condition is None and not size:
            return None
        if condition is None:
            raise ValueError(f"{subject} must be given, since condition_features is {size}")
        c = as_array(condition, subject)
        if not size:
            raise ValueError(
                f"{subject} must be None, since condition_features is 0, got shape {c.shape}"
            )
        if c.shape[-1:] != (size,):
            raise ValueError(f"{subject} must end in an axis of size {size}, got shape {c.shape}")
        return c.astype(jnp.result_type(c, float))

    def __repr__(self) -> str:
        count = sum(map(np.size, jax.tree.leaves(nnx.state(self, nnx.Param))))
        kind = self._kind if self.num_bins is None else "spline"
        return (
            f"{type(self).__name__}({self.features} features, {self.num_layers} {kind} layers, "
            f"{count:,} parameters)"
        )

    __str__ = __repr__


class CouplingFlow(Flow):
    """A normalizing flow of coupling layers: RealNVP, or with splines a neural spline flow.

    Half of the entries choose the map of the others, so densities and draws take one pass each.
    From Dinh and others (2017), and Durkan and others (2019). ``Flow`` lists the arguments.

    >>> flow = CouplingFlow(3, condition_features=2, num_layers=2, rngs=nnx.Rngs(0))
    >>> d = flow.distribution(np.ones((5, 2)))
    >>> d.batch_shape, d.event_shape
    ((5,), (3,))
    """

    _layers = CouplingLayers


class MaskedAutoregressiveFlow(Flow):
    """A masked autoregressive flow (MAF; Papamakarios and others 2017), for density estimation.

    This normalizing flow takes one pass for a density, and one for each entry of a draw. ``Flow``
    lists the arguments.
    """

    _layers = AutoregressiveLayers


class InverseAutoregressiveFlow(Flow):
    """An inverse autoregressive flow (IAF; Kingma and others 2016), for variational posteriors.

    This normalizing flow takes one pass for a draw with its density, and one for each entry for the
    density of another value. ``Flow`` lists the arguments.
    """

    _layers = AutoregressiveLayers
    _forward_draws = True


class BlockAutoregressiveFlow(Flow):
    """A block neural autoregressive flow (BNAF; De Cao and others 2019), for density estimation.

    The map of each entry in this normalizing flow is itself a monotone network, so one layer can
    make several modes. A density takes one pass, and a draw about 40 for each entry, by bisection.
    It starts near the identity.

    Args:
        features, condition_features, num_layers, base, final, rngs: As for ``Flow``.
        blocks: How many units each entry has, in each hidden layer.
        invert: Whether a draw with its density takes the one pass, for variational inference.
    """

    _layers = BlockAutoregressiveLayers
    _kind = "monotone"

    def __init__(
        self,
        features: int,
        *,
        condition_features: int = 0,
        num_layers: int = 2,
        blocks: Sequence[int] = (16, 16),
        invert: bool = False,
        base: Distribution | Callable[[], Distribution] | None = None,
        final: Bijector | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        name = type(self).__name__
        if not isinstance(blocks, Sequence) or not blocks:
            raise TypeError(f"{name}: blocks must be sizes such as (16, 16), got {blocks!r}")
        features, self._forward_draws = check_count(features, "features", name), bool(invert)
        super().__init__(
            features,
            condition_features=condition_features,
            num_layers=num_layers,
            hidden=[features * check_count(size, "each of blocks", name) for size in blocks],
            activation=jnp.tanh,
            base=base,
            final=final,
            rngs=rngs,
        )


class ContinuousFlow(Flow):
    """A continuous normalizing flow (CNF; Chen and others 2018): a neural ODE from noise to data.

    Densities and draws both take one solve, by an adaptive Runge-Kutta method of order 5. The trace
    in a density is exact, not FFJORD's estimate, and costs one more pass for each entry.

    Args:
        features, condition_features, hidden, base, final, rngs: As for ``Flow``.
        activation: It should be smooth, or the solver takes many steps.
        tolerance: Of the error in one step: relative, and absolute below 1.
        max_steps: A row that needs more is NaN. Under ``vmap`` all of them are computed, so pass
            batches instead.
    """

    _kind = "continuous"

    def __init__(
        self,
        features: int,
        *,
        condition_features: int = 0,
        hidden: Sequence[int] = (64, 64),
        activation: Callable[[Array], Array] = jnp.tanh,
        tolerance: float = 1e-5,
        max_steps: int = 128,
        base: Distribution | Callable[[], Distribution] | None = None,
        final: Bijector | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        name = type(self).__name__
        if not (isinstance(tolerance, float | np.floating) and 0 < tolerance < 1):
            raise ValueError(f"{name}: tolerance must be between 0 and 1, got {tolerance!r}")
        self.tolerance, self.max_steps = float(tolerance), check_count(max_steps, "max_steps", name)
        super().__init__(
            features,
            condition_features=condition_features,
            num_layers=1,
            hidden=hidden,
            activation=activation,
            base=base,
            final=final,
            rngs=rngs,
        )

    def _ends(self) -> tuple[int, int]:
        return self.features + 1, self.features  # It reads the time too.

    def _stack(self, network: Network, condition: Array | None) -> Layers:
        settings = self.tolerance, self.max_steps
        return ContinuousLayers(network, condition, self.features, None, self.bound, *settings)


@jax.jit(static_argnums=(1, 2))
def _initial_weights(
    key: Array, num_layers: int, sizes: tuple[int, ...]
) -> tuple[list[Array], list[Array]]:
    """Uniform within one over the root of the fan-in, and zeros in the last layer."""
    kernels, biases = [], []
    for i, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
        limit = 0 if i == len(sizes) - 2 else max(inputs, 1) ** -0.5
        shape = (num_layers, inputs + 1, outputs)
        both = jax.random.uniform(jax.random.fold_in(key, i), shape, float, -limit, limit)
        kernels.append(both[:, :-1])
        biases.append(both[:, -1])
    return kernels, biases
