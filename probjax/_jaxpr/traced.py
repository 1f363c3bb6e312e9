"""A function as a list of equations, which can be pruned and moved out of a loop."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from probjax._jaxpr.equations import read, variables
from probjax._jaxpr.jax_internals import opened, run_in_scopes


@dataclasses.dataclass(frozen=True)
class Traced:
    """A function of trees of arrays, traced once. What it closed over is in ``captured``.

    Calling it runs no more of the user's Python, so it may be called under any transformation and
    after the scopes that it was traced in, such as a binding of symbols, have ended.
    """

    eqns: Sequence[Any]
    captured: dict[Any, Any]
    invars: Sequence[Any]
    outputs: Any  # A tree of variables and literals.

    @classmethod
    def of(cls, f: Callable[..., Any], *args: Any) -> "Traced":
        closed, shapes = jax.make_jaxpr(f, return_shape=True)(*args)
        jaxpr, consts = opened(closed)
        captured = dict(zip(jaxpr.constvars, consts, strict=True))
        outputs = jax.tree.unflatten(jax.tree.structure(shapes), jaxpr.outvars)
        return cls(jaxpr.eqns, captured, jaxpr.invars, outputs)

    def __call__(self, *args: Any, captured: Iterable[Any] | None = None) -> Any:
        """The outputs, optionally with other values for those in ``captured``."""
        values = self.captured.values() if captured is None else captured
        env = dict(zip(self.captured, values, strict=True))
        env.update(zip(self.invars, jax.tree.leaves(args), strict=True))
        for eqn in self.eqns:
            _apply(eqn, env)
        return jax.tree.map(lambda atom: read(env, atom), self.outputs)

    def only(self, outputs: Any) -> "Traced":
        """With only these of its outputs and the equations that they need, so no side effects."""
        needed, eqns = set(variables(jax.tree.leaves(outputs))), []
        for eqn in reversed(self.eqns):
            if needed.intersection(eqn.outvars):
                needed.update(variables(eqn.invars))
                eqns.append(eqn)
        return dataclasses.replace(self, eqns=eqns[::-1], outputs=outputs)

    def hoisted(self) -> "Traced":
        """With all that does not depend on the arguments computed now, and captured."""
        known, eqns = dict(self.captured), []
        for eqn in self.eqns:
            if eqn.effects or any(var not in known for var in variables(eqn.invars)):
                eqns.append(eqn)
            else:
                _apply(eqn, known)
        atoms = [*(atom for eqn in eqns for atom in eqn.invars), *jax.tree.leaves(self.outputs)]
        captured = {var: known[var] for var in variables(atoms) if var in known}
        return dataclasses.replace(self, eqns=eqns, captured=captured)


def _apply(eqn: Any, env: dict[Any, Any]) -> None:
    results = run_in_scopes(eqn, [read(env, atom) for atom in eqn.invars])
    env.update(zip(eqn.outvars, results, strict=True))


def partition(
    tree: Any, select: Callable[[Any], bool], is_leaf: Callable[[Any], bool] | None = None
) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """The selected leaves, and a function that gives ``tree`` with others in their place."""
    leaves, structure = jax.tree.flatten(tree, is_leaf)

    def merge(values: Iterable[Any]) -> Any:
        given = iter(values)
        return jax.tree.unflatten(structure, [next(given) if select(x) else x for x in leaves])

    return list(filter(select, leaves)), merge
