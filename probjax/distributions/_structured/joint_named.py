from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from probjax._checks import Shape, as_array, as_key, as_shape, is_traced, widen
from probjax._pytree import Field, static
from probjax.constraints import Constraint, boolean, dependent, independent, integer
from probjax.distributions._base import Distribution
from probjax.distributions._base.validation import require
from probjax.distributions._structured.joint_conditioned import UnconstrainedDensity, condition
from probjax.distributions._structured.joint_graph import (
    Graph,
    Named,
    as_parent,
    with_leading_axes,
)


class JointNamed(Distribution):
    """Hierarchical model, or directed graphical model. Its values are dictionaries.

    Each of ``parts`` is a distribution, or a function that returns one, whose arguments name the
    parts that it depends on. All axes of a part make up one variable, and ``log_prob`` sums over
    them. A part that is ``Deterministic`` is a derived quantity: it is computed and never scored,
    and a value that is passed for it is ignored.

    >>> from probjax import HalfNormal, Normal
    >>> model = JointNamed({"tau": HalfNormal(1.0), "z": lambda tau: Normal(jnp.zeros(8), tau)})
    >>> model.event_shape
    {'tau': (), 'z': (8,)}
    >>> model.condition(z=jnp.ones(8)).size
    1
    """

    parts: Mapping[str, Any]
    _order: Any = static(init=False)
    # Zeros of the batch shape. The parts' own axes cannot be told from those that `vmap` adds.
    _batch: Any = Field(default=0.0, init=False, constraint=boolean)

    def __post_init__(self) -> None:
        graph = Graph.of(self.parts)
        self._set(parts=graph.parts, _order=graph.order)
        super().__post_init__()
        self._survey()  # Whatever does not fit raises now.

    @property
    def _graph(self) -> Graph:
        return Graph(dict(self.parts), self._order)

    def _survey(self) -> tuple[dict[str, Any], dict[str, bool]]:
        """The shape and type of each part, and whether those that are drawn have gradients."""
        shapes: dict[str, Any] = {}
        drawn: dict[str, bool] = {}

        def look(graph: Graph) -> None:
            shapes.update(graph.survey(lambda name, d: drawn.update({name: d.has_grad})))

        jax.eval_shape(lambda: self._map(look, self.batch_shape))
        return shapes, drawn

    def _map(self, f: Callable[..., Any], leading: Shape, *args: Any) -> Any:
        """``f(graph, *args)`` for each index of ``leading``, whose last axes are the batch's."""
        rank = len(self.batch_shape)
        for axis, size in enumerate(reversed(leading)):
            f = jax.vmap(f, (0 if axis < rank else None, *[0] * len(args)), axis_size=size)
        return f(self._broadcast_batch(leading[len(leading) - rank :])._graph, *args)

    def _checked(self, d: Distribution) -> Distribution:
        return d if self.validate_args is None else d._replace(validate_args=self.validate_args)

    @property
    def event_shape(self) -> Any:
        return {name: like.shape for name, like in self._survey()[0].items()}

    @property
    def dtype(self) -> Any:
        return {name: like.dtype for name, like in self._survey()[0].items()}

    @property
    def has_grad(self) -> bool:
        return all(self._survey()[1].values())

    @property
    def support(self) -> Any:
        """The set of each part; ``dependent`` if it varies with other parts, or over a batch."""
        shapes = self._survey()[0]
        graph = self._map_batch(lambda leaf, own: leaf[(0,) * (leaf.ndim - len(own))])._graph
        sets = {name: _fixed_support(graph, name, shapes) for name in shapes}
        if not self.batch_shape:
            return sets
        return {name: dependent if _has_arrays(set_) else set_ for name, set_ in sets.items()}

    def sample(
        self, key: Array, shape: int | Sequence[int] = (), *, given: Mapping[str, Any] | None = None
    ) -> Any:
        """Ancestral sampling: each part is drawn after those that it depends on.

        Args:
            key, shape: As for any distribution.
            given: Values that some parts take instead. Their leading axes follow ``shape``, so
                draws of a posterior give draws of the posterior predictive distribution.

        Returns:
            The value of every part, by name.
        """
        return self._draws(key, shape, {} if given is None else given, scored=False)[0]

    def sample_and_log_prob(self, key: Array, shape: int | Sequence[int] = ()) -> tuple[Any, Array]:
        values, terms = self._draws(key, shape, {}, scored=True)
        return values, _total(terms)

    def _draws(self, key: Array, shape: Any, given: Any, *, scored: bool) -> tuple[Named, Named]:
        def draw(graph: Graph, keys: Array, given: Named) -> tuple[Named, Named]:
            own, terms = dict(zip(sorted(graph.parts), keys, strict=True)), {}

            def visit(name: str, d: Distribution) -> Array:
                if name in given:
                    return given[name].astype(d.dtype)
                if not scored:
                    return self._checked(d).sample(own[name])
                x, log_prob = self._checked(d).sample_and_log_prob(own[name])
                terms[name] = log_prob.sum()
                return x

            return graph.walk(visit), terms

        given, leading = self._values(given, "given", every=False)
        key, shape = as_key(key, "JointNamed.sample"), as_shape(shape)
        keys = jax.random.split(key, (*shape, *leading, len(self.parts)))
        given = {name: jnp.broadcast_to(x, shape + x.shape) for name, x in given.items()}
        return self._map(draw, shape + leading, keys, given)

    def log_prob_parts(self, x: Mapping[str, Any]) -> Named:
        """The term of ``log_prob`` from each part that is not derived, by name."""

        def score(graph: Graph, values: Named) -> Named:
            terms = {}

            def visit(name: str, d: Distribution) -> Array:
                terms[name] = self._checked(d).log_prob(values[name]).sum()
                return as_parent(d, values[name])

            graph.walk(visit)
            return terms

        values, leading = self._values(x, "value", every=True)
        return self._map(score, leading, values)

    def _values(self, given: Any, name: str, *, every: bool) -> tuple[Named, Shape]:
        subject, (shapes, drawn) = f"JointNamed: {name}", self._survey()
        given = self._graph.check_names(given, subject)
        wanted = {part: shapes[part].shape for part in drawn if every or part in given}
        for part in () if every else wanted:  # A draw takes its part's type, which must not round.
            if jnp.issubdtype(shapes[part].dtype, jnp.integer):
                label = f"{subject}[{part!r}]"
                require(integer, as_array(given[part], label), label)
        return with_leading_axes(given, wanted, self.batch_shape, subject)

    def log_prob(self, x: Any) -> Array:
        return _total(self.log_prob_parts(x))

    def prob(self, x: Any) -> Array:
        return jnp.exp(self.log_prob(x))

    def condition(self, observed: Any = None, /, **more: Any) -> UnconstrainedDensity:
        """The unnormalized log-posterior on unconstrained space, for MCMC or variational inference.

        Args:
            observed, more: The data, by the names of their parts. Leading axes beyond a part's
                own hold independent observations of it.

        Returns:
            A function of the other parts, with a starting ``position``, and ``constrain`` to map
            draws back.
        """
        if self.batch_shape:
            raise ValueError(
                "JointNamed.condition: the model must have batch shape (), got "
                f"{self.batch_shape}. Index it, or condition under vmap"
            )
        graph, subject = self._graph, "JointNamed.condition: observed"
        first = {} if observed is None else graph.check_names(observed, subject)
        return condition(graph, first | graph.check_names(more, subject))

    def covariance(self) -> Array:
        return self._statistic("covariance", ())

    def _statistic(self, name: str, own_shape: Shape) -> Array:
        raise self._no_formula(f"{name}: estimate it from samples")

    def _value(self, *args: Any, **kwargs: Any) -> Array:
        raise self._no_formula("a CDF or quantiles: its values are dictionaries")

    def __repr__(self) -> str:
        parts = (
            f"{name} | {' '.join(parents)}" if parents else name for name, parents in self._order
        )
        return f"JointNamed({', '.join(parts)})"


def _total(terms: Named) -> Array:
    total = sum(map(widen, terms.values()))
    return jnp.asarray(total, jnp.result_type(*terms.values(), float))


def _has_arrays(set_: Constraint) -> bool:
    return any(isinstance(leaf, Array) for leaf in jax.tree.leaves(set_))


def _fixed_support(graph: Graph, name: str, shapes: dict[str, Any]) -> Constraint:
    """Bounds depend on the values exactly if ``vmap`` over those cannot leave them unmapped."""
    found = []

    def support(values: Named) -> Constraint:
        d = graph.distribution(name, values)
        found.append(independent(d.support, len(d.batch_shape)))
        return found[0]

    zeros = {part: jnp.zeros((1, *like.shape), like.dtype) for part, like in shapes.items()}
    try:
        unmapped = jax.vmap(support, out_axes=None)(zeros)
    except ValueError:
        return dependent
    return unmapped if is_traced(found) else found[0]
