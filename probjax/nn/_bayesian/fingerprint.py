"""Finds the compiled program for a function of a model, from a trace of one forward pass.

A program of moments, or of many draws, takes far longer to trace than to run. But all of the
user's code that it holds, with whatever that closes over, shows in one pass at the posterior mean.
"""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.extend import backend

from probjax._checks import is_key, is_traced
from probjax._jaxpr import (
    NoKeyError,
    Traced,
    bodies,
    cached_jit,
    exact_key,
    internals,
    opened,
    run,
    walk,
)
from probjax.nn._bayesian.ensemble import Ensemble
from probjax.nn._bayesian.posterior_variables import PosteriorVariables
from probjax.posteriors import PointMass, WeightPosterior

_T = TypeVar("_T")
_MOST_REMEMBERED = 64


class FlatModel:
    """A model as a list of ``arrays``, which a program takes as an argument."""

    def __init__(self, model: nnx.Module, prepare: Callable[[Any], None] | None = None) -> None:
        self._graphdef, state = nnx.split(model)
        self.arrays, self.structure = jax.tree.flatten(state)
        self._prepare = prepare

    def build(self, arrays: list[Any]) -> Any:
        """A new model that holds ``arrays``, once ``prepare`` has set its mode."""
        model = nnx.merge(self._graphdef, jax.tree.unflatten(self.structure, arrays), copy=True)
        if self._prepare is not None:
            self._prepare(model)
        return model


class Fingerprint:
    """What ``call(model, x)`` computes at the posterior mean, and the kinds of its posteriors.

    Attributes:
        output: The shapes of what it returns.
        is_transparent: Whether the trace shows all that it does, as none of a callback can.
        largest_array: The size of the largest that it computes.
    """

    def __init__(self, call: Callable[[Any, Any], Any], model: FlatModel, x: Any) -> None:
        self._call, self._model, self._settings = call, model, list[Hashable]()
        jaxpr, self.output = jax.make_jaxpr(self._at_mean, return_shape=True)(model.arrays, x)
        self._constants: dict[Hashable, Any] = {}
        self._key: Hashable = None
        self._unshared: dict[Hashable, Callable[..., Any]] = {}  # For want of a key.
        eqns = list(walk(jaxpr))
        with contextlib.suppress(NoKeyError):
            traces = [*map(self._describe, [jaxpr, *_derivative_rules(eqns)])]
            # Rules for moments are registered by function.
            names = [internals.traced_name(body) for eqn in eqns for body in bodies(eqn)]
            structures = model.structure, jax.tree.structure(self.output)
            self._key = *traces, *names, *structures, *self._settings, internals.jit_context()
        sizes = (getattr(y.aval, "size", 0) for eqn in eqns for y in eqn.outvars)
        self.largest_array = max((n for n in sizes if isinstance(n, int)), default=0)
        is_opaque = any(eqn.primitive.name in internals.OPAQUE_CALLS for eqn in eqns)
        self.is_transparent = not (self._key is None or is_opaque or jaxpr.effects)

    def at_mean(self, x: Any) -> Any:
        """The function that was traced."""
        return self._at_mean(self._model.arrays, x)

    def remembered(self, request: Hashable, compute: Callable[[], _T]) -> _T:
        """``compute()``, or what it gave for this ``request`` and an equal fingerprint."""
        if self._key is None:
            return compute()
        if not (slot := _slot((request, self._key))):
            slot.append(compute())
        return slot[0]

    def call(self, request: Hashable, f: Callable[..., Any], *args: Any) -> Any:
        """``jit(f)(*args)``, where ``request`` has all that ``f`` depends on beside the model."""
        if self._key is None:
            return self._unshared.setdefault(request, cached_jit(f))(*args)
        leaves, structure = jax.tree.flatten(args)
        request = request, structure, *map(jax.typeof, leaves)
        program = self.remembered(request, lambda: _Program(Traced.of(f, *args), self._constants))
        return program(self._constants, leaves)

    def _at_mean(self, arrays: list[Any], x: Any) -> Any:
        model, self._settings = self._model.build(arrays), []
        for _, module in nnx.iter_modules(model):
            if isinstance(module, Ensemble):
                self._settings.append(module.vectorize)
            elif isinstance(module, PosteriorVariables):
                posterior = module.weight_posterior
                self._settings += type(module), module.use_mean, jax.tree.structure(posterior)
                if _is_built_in(posterior):
                    module._use(PointMass(posterior.mean()))
        return self._call(model, x)

    def _describe(self, jaxpr: Any) -> Hashable:
        digests = list(map(_digest, constants := opened(jaxpr)[1]))
        self._constants.update(zip(digests, constants, strict=True))
        return exact_key(jaxpr), *digests


class _Program:
    """A traced function that holds none of the user's ``constants``: each call brings them."""

    def __init__(self, traced: Traced, constants: dict[Hashable, Any]) -> None:
        self._digests = list(map(_digest, traced.captured.values()))
        own = zip(self._digests, traced.captured.values(), strict=True)
        self._own = {digest: x for digest, x in own if digest not in constants}
        bare = dataclasses.replace(traced, captured=dict.fromkeys(traced.captured))
        internals.copy_literals(walk(bare))

        def outputs(captured: list[Any], leaves: list[Any]) -> Any:
            return bare(*leaves, captured=captured)

        self._run = cached_jit(outputs)

    def __call__(self, constants: dict[Hashable, Any], leaves: list[Any]) -> Any:
        known = constants | self._own
        return self._run([_uncommitted(known[digest]) for digest in self._digests], leaves)


@functools.lru_cache(_MOST_REMEMBERED)
def _slot(key: Hashable) -> list[Any]:
    return []


backend.register_backend_cache(_slot, "probjax fingerprints")  # For `jax.clear_caches`.


def _is_built_in(posterior: WeightPosterior) -> bool:
    """Whether its type says how it draws. The code of a user's own has to be traced."""
    return type(posterior).__module__.startswith("probjax.")


def _derivative_rules(eqns: list[Any]) -> Iterator[Any]:
    """A trace of each custom derivative that is not JAX's own, since linearizing applies them."""

    def pulled_back(eqn: Any, *args: Array) -> Any:
        def floats(*args: Array) -> list[Array]:
            return [y for y in run(eqn, args) if jnp.issubdtype(y.dtype, jnp.inexact)]

        results, pullback = jax.vjp(floats, *args)
        return pullback(results)

    for eqn in eqns:
        is_custom = eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        if is_custom and not internals.has_rule_from_jax(eqn):
            try:
                rule = functools.partial(pulled_back, eqn)
                yield jax.make_jaxpr(rule)(*(atom.aval for atom in eqn.invars))
            except Exception as error:  # A rule may refuse an argument that nothing varies.
                raise NoKeyError(eqn.primitive.name) from error


def _digest(x: Any) -> Hashable:
    if is_traced(x) or not getattr(x, "is_fully_addressable", True):
        raise NoKeyError(type(x).__name__)
    with jax.ensure_compile_time_eval():
        values = np.asarray(jax.random.key_data(x) if is_key(x) else x)
    return jax.typeof(x), hashlib.sha256(values.tobytes()).digest()


def _uncommitted(x: Any) -> Any:
    """A closed-over array, as an argument that may follow the others to their devices."""
    return np.asarray(x) if getattr(x, "committed", False) and not is_key(x) else x
