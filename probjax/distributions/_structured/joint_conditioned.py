"""A ``JointNamed`` given its observed parts, as a log-density on unconstrained space."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import Shape, as_array, drop_trailing_ones, eagerly, is_traced, widen
from probjax._pytree import Pytree
from probjax.bijectors import Bijector, Split, biject_to
from probjax.constraints import independent, open_interval
from probjax.distributions._base import Distribution
from probjax.distributions._base.validation import require
from probjax.distributions._structured.joint_graph import (
    Graph,
    Named,
    as_parent,
    whole_shape,
    with_leading_axes,
)
from probjax.distributions._structured.joint_latent import has_point_masses, is_circular

_NAME = "JointNamed.condition"
_PRIOR_DRAWS = 31  # Whose median is a candidate for the start.
_SEARCH = np.geomspace(0.5, 30, 62)  # How far from it the further candidates lie.


class UnconstrainedDensity(Pytree):
    """The function that ``JointNamed.condition`` returns.

    A position is a dictionary with an array of any real numbers for each latent part, or one
    vector of ``size`` numbers. Leading axes are a batch.

    Attributes:
        observed: The data, by name.
        split: The bijector from a position's vector to its dictionary.
    """

    _graph: Graph
    observed: Named
    split: Split

    @property
    def size(self) -> int:
        """The number of unconstrained coordinates."""
        return self.split.size

    @property
    def position(self) -> Named:
        """A position to start from, where the log-density and its gradient are finite.

        It is the likelier of the origin and the prior's median, or else the result of a search.
        """
        position, is_found = _start(self)
        if not is_traced(is_found) and not is_found:
            faulty = [name for name, t in self._run(position)[1].items() if not jnp.isfinite(t)]
            raise ValueError(
                f"{_NAME}: the log-density and its gradient must be finite somewhere, but no such "
                f"position was found. Check the data and parameters of {faulty or 'each part'}"
            )
        return position

    def __call__(self, position: Any) -> Array:
        """``log p(latent, observed)`` plus the log-determinants of the constraining maps."""
        return self._map(lambda free: sum(self._run(free)[1].values()), *self._position(position))

    def constrain(self, position: Any) -> Named:
        """The values of the latent and the derived parts, at a position or at stacked draws."""
        values = self._map(lambda free: self._run(free)[0], *self._position(position))
        return {name: x for name, x in values.items() if name not in self.observed}

    def unconstrain(self, values: Mapping[str, Any]) -> Named:
        """The position of values of the latent parts. Those of other parts are ignored."""
        subject = "unconstrain: values"
        likes = jax.eval_shape(self.constrain, jnp.zeros(self.size))
        shapes = {name: likes[name].shape for name in self.split.shapes}
        given = with_leading_axes(self._graph.check_names(values, subject), shapes, (), subject)
        return self._map(lambda given: self._pull_back(lambda name, _: given[name]), *given)

    def _position(self, position: Any) -> tuple[Named, Shape]:
        if not isinstance(position, Mapping):
            position = self.split(position)
        return with_leading_axes(position, self.split.shapes, (), "position")

    @staticmethod
    def _map(f: Callable[[Named], Any], values: Named, leading: Shape) -> Any:
        for _ in leading:
            f = jax.vmap(f)
        return f(values)

    def _run(self, free: Named) -> tuple[Named, Named]:
        """The value of each part, and its term of the log-density."""
        terms = {}

        def visit(name: str, d: Distribution) -> Array:
            if name in self.observed:
                terms[name] = widen(d.log_prob(self.observed[name])).sum()
                return as_parent(d, self.observed[name])
            x, log_det = _constraining(name, d).forward_and_log_det(free[name])
            terms[name] = widen(d.log_prob(x)).sum() + widen(log_det).sum()
            return x

        return self._graph.walk(visit), terms

    def _pull_back(self, choose: Callable[[str, Distribution], Array]) -> Named:
        """The position at which each latent part is ``choose(name, distribution)``."""
        free = {}

        def visit(name: str, d: Distribution) -> Array:
            if name in self.observed:
                return as_parent(d, self.observed[name])
            x = choose(name, d)
            require(d.support, x, f"unconstrain: {name}")
            free[name] = _constraining(name, d).inverse(x)
            return as_parent(d, x)

        self._graph.walk(visit)
        return free

    def __repr__(self) -> str:
        return f"UnconstrainedDensity({self.split.shapes} given {sorted(self.observed)})"


def condition(graph: Graph, observed: Mapping[str, Any]) -> UnconstrainedDensity:
    data = {name: as_array(x, f"{_NAME}: {name}") for name, x in observed.items()}
    latent: dict[str, Shape] = {}
    matched: dict[str, Shape] = {}

    def look(name: str, d: Distribution) -> Shape | None:
        if name not in data:
            latent[name] = _constraining(name, d).inverse_shape(whole_shape(d))
            return None
        matched[name] = _matched_shape(name, data[name].shape, whole_shape(d))
        with eagerly():
            x = data[name].reshape(matched[name])
        require(d.support, d._fill_ignored(x), f"{_NAME}: {name}")
        return matched[name]

    graph.survey(look)
    if derived := sorted(data.keys() - matched.keys()):
        raise ValueError(f"{_NAME}: observed parts must not be Deterministic, got {derived}")
    if not latent:
        raise ValueError(f"{_NAME}: some part must be left unobserved, got all of {sorted(data)}")
    data = {name: x.reshape(matched[name]) for name, x in data.items()}
    return UnconstrainedDensity(graph, data, Split(latent))


def _matched_shape(name: str, given: Shape, own: Shape) -> Shape:
    """The shape in which data line up with a part: a column does with a vector."""
    if drop_trailing_ones(given) == drop_trailing_ones(own):
        return own
    pairs = zip(given[::-1], own[::-1], strict=False)
    if len(given) < len(own) or any(size not in (1, wanted) for wanted, size in pairs):
        raise ValueError(f"{_NAME}: {name} must end in the shape {own} of that part, got {given}")
    return given


def _constraining(name: str, d: Distribution) -> Bijector:
    """The map from unconstrained numbers onto the support of a latent part."""
    if has_point_masses(d.support):
        raise ValueError(
            f"{_NAME}: {name!r} must be observed or continuous, got a {type(d).__name__} with "
            "point masses. To sum out a discrete part, use a mixture such as MixtureSameFamily"
        )
    if is_circular(d):
        turn = open_interval(d.mean() - math.pi, d.mean() + math.pi)
        return biject_to(independent(turn, len(d.event_shape)))
    try:
        return biject_to(d.support)
    except NotImplementedError as error:
        raise NotImplementedError(f"{_NAME}: {name!r} must be observed, since {error}") from None


@jax.jit
def _start(density: UnconstrainedDensity) -> tuple[Named, Array]:
    """The best candidate for a start, and whether it will do."""

    def prior_draw(keys: Array) -> Array:
        own = dict(zip(density.split.shapes, keys, strict=True))
        return density.split.inverse(density._pull_back(lambda name, d: d.sample(own[name])))

    def score(x: Array) -> Array:
        value, slope = jax.value_and_grad(density)(x)
        return jnp.where(jnp.isfinite(value + 0 * slope.sum()), value, -jnp.inf)

    prior_key, key = jax.random.split(jax.random.key(0))
    median = origin = jnp.zeros(density.size)
    with contextlib.suppress(NotImplementedError):  # An improper prior has no draws.
        keys = jax.random.split(prior_key, (_PRIOR_DRAWS, len(density.split.shapes)))
        median = jnp.nan_to_num(jnp.median(jax.vmap(prior_draw)(keys), 0), posinf=0, neginf=0)
    # A shift that all coordinates share finds room for data under many bounds at once.
    noise = jax.random.normal(key, (len(_SEARCH), density.size + 1))
    further = median + _SEARCH[:, None] * (noise[:, :1] + noise[:, 1:] / 2)
    candidates = jnp.vstack([origin, median, further])
    scores = jax.lax.map(score, candidates)
    usable = scores > -jnp.inf
    best = jnp.where(usable[:2].any(), scores[:2].argmax(), usable.argmax())
    return density.split(candidates[best]), usable[best]
