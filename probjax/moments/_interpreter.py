"""Walks a jaxpr whose values are certain arrays or uncertain nodes, and applies the rules."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probjax._jaxpr import (
    CALLS,
    bodies,
    is_from_jax,
    is_position,
    opened,
    origin,
    read,
    run,
    users_line,
    walk,
)
from probjax.moments import _extrema
from probjax.moments._control import CONTROL
from probjax.moments._draws import RAW_DRAWS, averaged, has_draws
from probjax.moments._expressions import Builder, foregone, identity, settle
from probjax.moments._fallback import linearised
from probjax.moments._linear import PRODUCTS, SUMS, bilinear, summation
from probjax.moments._movement import MOVEMENTS
from probjax.moments._nodes import (
    ALONG,
    ELEMENTWISE,
    LAYOUTS,
    REDUCTIONS,
    Formula,
    Node,
    constant,
    is_node,
    is_positive,
    leaf,
)
from probjax.moments._random import Ledger, Random, UnsupportedError, mean_of
from probjax.moments._registry import apply_rule, registered
from probjax.moments._rewrites import SPLITS, hoisted, rewritten

_HELD_BACK = ELEMENTWISE | REDUCTIONS | MOVEMENTS.keys() | ALONG.keys()
_POOLS = {"reduce_window_max", "reduce_window_min"}
_IDENTITIES = {
    *("copy", "name", "optimization_barrier", "stage"),
    *("device_put", "reshard", "sharding_constraint"),
}
# These have a derivative, but choose between their arguments, and it does not show the choice.
_CHOOSING = {
    *("scatter-max", "scatter-min", "approx_top_k"),
    *("select_and_gather_add", "select_and_scatter_add"),
}


def has_rule(primitive: Any) -> bool:
    tables = _HELD_BACK, _POOLS, _IDENTITIES, SPLITS, SUMS, PRODUCTS, CALLS, CONTROL
    return any(primitive.name in table for table in tables)


@dataclasses.dataclass(eq=False)
class _Refused:
    """In place of a value whose moments are unknown. It is an error only if a result needs it."""

    error: UnsupportedError
    words: Any = None  # Those of a key, which may yet be made into a key again.


class Interpreter:
    def __init__(self, ledger: Ledger, average_draws: bool, site: Any = None) -> None:
        self.ledger, self.average_draws = ledger, average_draws
        self._site = site  # The user's equation, while inside a function of JAX's own.
        self._builder = Builder()
        self._done: dict[Any, tuple[Any, list[Any]]] = {}
        self._fills: dict[int, tuple[Any, Any]] = {}  # Arrays that repeat one scalar.

    def evaluate(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        """From certain arrays and ``Random``s to the same."""
        return list(map(settle, self.record(jaxpr, args)))

    def record(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        """From certain arrays and ``Random``s to certain arrays and nodes."""
        inputs = zip(args, opened(jaxpr)[0].invars, strict=True)
        nodes = [leaf(x, var.aval.dtype) if isinstance(x, Random) else x for x, var in inputs]
        results = self._walk(jaxpr, nodes)
        for result in results:
            if isinstance(result, _Refused):
                raise result.error
        return results

    def _walk(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        jaxpr, consts = opened(jaxpr)
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        for eqn in jaxpr.eqns:
            values = [read(env, atom) for atom in eqn.invars]
            env.update(zip(eqn.outvars, self._once(eqn, values), strict=True))
        return [read(env, atom) for atom in jaxpr.outvars]

    def _once(self, eqn: Any, args: list[Any]) -> list[Any]:
        """The same operation on the same values gives the same values, not independent ones."""
        key = eqn.primitive, tuple(map(identity, args)), tuple(eqn.params.items())
        try:
            hash(key)
        except TypeError:  # As the rules of a `custom_vjp` can be.
            key = *key[:2], tuple((name, id(value)) for name, value in eqn.params.items())
        if eqn.effects or key not in self._done:
            try:
                results = self._step(eqn, args)
            except UnsupportedError as error:
                results = [error] * len(eqn.outvars)
            pairs = zip(results, eqn.outvars, strict=True)
            self._done[key] = (args, eqn), [self._wrap(eqn, args, x, var.aval) for x, var in pairs]
        return self._done[key][1]

    def _wrap(self, eqn: Any, args: list[Any], result: Any, aval: Any) -> Any:
        if isinstance(result, UnsupportedError):
            return _Refused(self._located(eqn, result))
        if not isinstance(result, Random):
            return result
        keeps_sign = eqn.primitive.name in SUMS | PRODUCTS | _POOLS
        return leaf(result, aval.dtype, keeps_sign and all(map(is_positive, args)))

    def _located(self, eqn: Any, error: UnsupportedError) -> UnsupportedError:
        if not str(error).startswith("propagate"):
            line = users_line(self._site or eqn)
            error.args = (f"propagate cannot handle {eqn.primitive.name} at {line}: {error}",)
        return error

    def _step(self, eqn: Any, args: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if self.average_draws and (noise := self._draw(eqn, args)):
            return noise
        is_uncertain = any(isinstance(x, Node | _Refused) for x in args)
        if not is_uncertain and not (self.average_draws and any(map(has_draws, bodies(eqn)))):
            return self._certain(eqn, args)
        rule = registered(eqn) if is_uncertain else None
        if name in CALLS and not rule and not _is_solver(eqn):
            return self._call(eqn, args)
        if refused := next((x for x in args if isinstance(x, _Refused)), None):
            return [refused] * len(eqn.outvars)
        if rule:
            return apply_rule(rule, eqn, [settle(x) for x in args])
        if name in _IDENTITIES:
            return args
        if any(jnp.issubdtype(var.aval.dtype, jnp.complexfloating) for var in eqn.outvars):
            raise UnsupportedError("its result would be an uncertain complex number")
        if same := rewritten(eqn, args, _only_held_back):
            return self._inside(eqn, lambda: self._interpret(same, *args))
        if name in ("reduce_and", "reduce_or") and (outcome := foregone(args[0])) is not None:
            return run(eqn, [outcome])
        if name == "scan":
            return self._scan(eqn, args)
        if name in _HELD_BACK and (name != "sort" or len(args) == 1):
            indices = [UnsupportedError("its indices are uncertain")]
            return [self._hold_back(eqn, args), *indices][: len(eqn.outvars)]
        if name in _POOLS:
            return [_extrema.reduction(name, self._builder.sunk(args[0]), eqn.params, settle)]
        return self._settled(eqn, [settle(x) for x in args])

    def _certain(self, eqn: Any, args: list[Any]) -> list[Any]:
        name, results = eqn.primitive.name, run(eqn, args)
        if name in LAYOUTS or name == "convert_element_type":
            fill = self._fill(args[0])
            if not np.ndim(fill) and not jnp.issubdtype(results[0].dtype, jax.dtypes.extended):
                if name == "convert_element_type":
                    fill = fill if constant(fill) is None else np.asarray(fill)
                    fill = fill.astype(results[0].dtype)
                self._fills[id(results[0])] = results[0], fill
        return results

    def _fill(self, x: Any) -> Any:
        return self._fills.get(id(x), (x, x))[1]

    def _hold_back(self, eqn: Any, args: list[Any]) -> Node:
        name, aval = eqn.primitive.name, eqn.outvars[0].aval
        values = range(len(args))[MOVEMENTS.get(name, slice(None))]
        if any(is_node(x) for i, x in enumerate(args) if i not in values):
            raise UnsupportedError("its indices are uncertain")
        if name in ALONG and not args[0].is_float:
            raise UnsupportedError("its argument is an uncertain integer or boolean")
        if name in ELEMENTWISE and any(is_node(x) and x.shape == aval.shape for x in args):
            args = [self._fill(x) for x in args]
        return self._builder.node(eqn.primitive, args, eqn.params, aval.shape, aval.dtype)

    def _call(self, eqn: Any, args: list[Any]) -> list[Any]:
        (body,) = bodies(eqn)
        return self._inside(eqn, lambda: self._walk(body, args))

    def _inside(self, eqn: Any, interpret: Callable[[], list[Any]]) -> list[Any]:
        site = self._site
        # JAX traces its own functions once, so their equations point at whoever called first.
        self._site = (site or eqn) if all(map(is_from_jax, bodies(eqn))) else None
        try:
            return interpret()
        finally:
            self._site = site

    def _scan(self, eqn: Any, args: list[Any]) -> Sequence[Any]:
        """What no step changes is found before the loop, so that its noise is the same in all."""
        before, eqn = hoisted(eqn)
        args = [*self._walk(before, args[: len(before.invars)]), *args[len(before.invars) :]]
        if refused := next((x for x in args if isinstance(x, _Refused)), None):
            return [refused] * len(eqn.outvars)
        return self._settled(eqn, [settle(x) for x in args])

    def _settled(self, eqn: Any, args: list[Any]) -> Sequence[Any]:
        name, primitive, params = eqn.primitive.name, eqn.primitive, eqn.params
        if name in SUMS:
            return [summation(primitive, args, params)]
        if name in PRODUCTS:
            return [bilinear(primitive, args, params)]
        if name in CONTROL:
            return CONTROL[name](self._evaluate_inside, self.ledger, eqn, args)
        if not eqn.outvars:  # Such as `debug.print`, which sees the means.
            return run(eqn, map(mean_of, args))
        dtypes = (
            v.aval.dtype for v, x in zip(eqn.invars, args, strict=True) if isinstance(x, Random)
        )
        if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
            raise UnsupportedError("its argument is an uncertain integer or boolean")
        keys = args[: params.get("num_keys", 0)]
        if name in _CHOOSING or any(isinstance(key, Random) for key in keys):
            raise UnsupportedError("it chooses by uncertain values")
        if "axis_name" in params or not all(map(is_position, params.get("axes") or ())):
            raise UnsupportedError(
                "values elsewhere along a named axis may share this one's noise. Propagate the "
                "mapped function, instead of mapping the propagated one"
            )
        if bodies(eqn) and name not in CALLS and not name.startswith("scatter"):
            raise UnsupportedError("it holds a function that cannot be interpreted")
        return linearised(lambda *means: run(eqn, means), args)

    def _evaluate_inside(self, jaxpr: Any, args: Sequence[Any], ledger: Ledger) -> list[Any]:
        return Interpreter(ledger, self.average_draws, self._site).evaluate(jaxpr, args)

    def _draw(self, eqn: Any, args: list[Any]) -> list[Any]:
        """The results of a step of a random draw, or none if this is another step."""
        name = eqn.primitive.name
        if name == "random_wrap" and getattr(args[0], "words", None) is not None:
            args[0] = args[0].words
        if (name in MOVEMENTS or name in SPLITS) and getattr(args[0], "words", None) is not None:
            words = [getattr(x, "words", x) for x in args]
            if not any(x is None or is_node(x) for x in words):
                return [_Refused(args[0].error, part) for part in run(eqn, words)]
        if name not in RAW_DRAWS:
            noise = averaged(eqn, args, self.ledger, self._interpret) if name == "jit" else None
            return [noise] if noise else []
        error = UnsupportedError("only normal, Bernoulli and uniform draws can be averaged over")
        if name != "random_unwrap" or isinstance(args[0], _Refused):
            raise error
        return [_Refused(self._located(eqn, error), run(eqn, args)[0])]

    def _interpret(self, f: Callable[..., Any], *args: Any) -> list[Any]:
        shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) if is_node(x) else x for x in args)
        return self._walk(jax.make_jaxpr(f)(*shapes), args)


def _only_held_back(jaxpr: Any) -> bool:
    """Whether all of a function would become one expression."""
    names = _HELD_BACK | _IDENTITIES | CALLS | SPLITS | {"iota", "cond"}
    return all(eqn.primitive.name in names for eqn in walk(jaxpr))


def _is_solver(eqn: Any) -> bool:
    """Whether this calls one of JAX's matrix factorisations, which are smooth only as a whole."""
    (body,) = bodies(eqn)
    if not is_from_jax(body) or "linalg.py" not in origin(body):
        return False
    return not all(
        has_rule(inner.primitive) or inner.primitive.name == "iota" for inner in walk(body)
    )


def formula_of(f: Callable[[Any], Any]) -> Formula:
    """An elementwise function, as the interpreter would record it."""
    x = Node((2,), jnp.float32)
    return Formula.of(Interpreter(Ledger(False), False)._interpret(f, x)[0], [x])[0]
