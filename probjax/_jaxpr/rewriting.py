"""Replaces equations of one kind in a function, at any depth."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from probjax._jaxpr.equations import walk
from probjax._jaxpr.jax_internals import opened


def call_rewritten(
    f: Callable[..., Any],
    args: Sequence[Any],
    select: Callable[[core.JaxprEqn], bool],
    replace: Callable[[core.JaxprEqn], Sequence[core.JaxprEqn]],
) -> Any:
    """``f(*args)``, with ``replace(eqn)`` in place of each selected equation."""
    # JAX would cache the structure of the arguments, which may hold a user's model.
    leaves, tree = jax.tree.flatten(args)
    trace = jax.make_jaxpr(lambda *flat: f(*jax.tree.unflatten(tree, flat)), return_shape=True)
    closed, shapes = trace(*leaves)
    outputs = core.jaxpr_as_fun(_Rewriter(select, replace).rewrite(closed))(*leaves)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


@dataclasses.dataclass
class _Rewriter:
    """Not a recursive closure, whose cycle would keep a trace alive: see ``cached_jit``."""

    select: Callable[[core.JaxprEqn], bool]
    replace: Callable[[core.JaxprEqn], Sequence[core.JaxprEqn]]
    # A function that is called twice is still lowered once.
    done: dict[int, Any] = dataclasses.field(default_factory=dict)

    def rewrite(self, value: Any) -> Any:
        """A jaxpr, or any other parameter of an equation, which may hold some."""
        if type(value) is tuple:
            return tuple(map(self.rewrite, value))
        if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return value
        if id(value) not in self.done:
            is_affected = any(map(self.select, walk(value)))
            self.done[id(value)] = self._rebuild(value) if is_affected else value
        return self.done[id(value)]

    def _rebuild(self, value: Any) -> Any:
        jaxpr = opened(value)[0]
        eqns: list[core.JaxprEqn] = []
        for eqn in jaxpr.eqns:
            params = {name: self.rewrite(param) for name, param in eqn.params.items()}
            eqns += self.replace(eqn) if self.select(eqn) else [eqn.replace(params=params)]
        changed = jaxpr.replace(eqns=eqns)
        return changed if jaxpr is value else value.replace(jaxpr=changed)
