"""What every walk over a jaxpr needs."""

import contextlib
import os
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

# Primitives that only call the jaxpr that they hold.
CALLS = {
    *("jit", "closed_call", "core_call", "eval_jaxpr", "remat2", "xla_metadata_call"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
}


def read(env: Mapping[Any, Any], atom: Any) -> Any:
    """The value of a variable or a literal."""
    return atom.val if isinstance(atom, core.Literal) else env[atom]


def variables(atoms: Iterable[Any]) -> list[Any]:
    """``atoms`` without the literals, which cannot be hashed."""
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def bind(primitive: core.Primitive, args: Iterable[Any], params: Mapping[str, Any]) -> list[Any]:
    """The results of a primitive, as a list even if there is one."""
    result = primitive.bind(*args, **primitive.get_bind_params(dict(params)))
    return list(result) if primitive.multiple_results else [result]


def run(eqn: core.JaxprEqn, args: Iterable[Any], **changes: Any) -> list[Any]:
    """The results of an equation on other arguments, with some parameters changed."""
    with eqn.ctx.manager:
        return bind(eqn.primitive, args, eqn.params | changes)


def opened(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr, closed or not, and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def bodies(eqn: core.JaxprEqn) -> list[Any]:
    """The jaxprs among the parameters of an equation."""
    values = (v for p in eqn.params.values() for v in (p if isinstance(p, tuple) else (p,)))
    return [value for value in values if isinstance(value, core.Jaxpr | core.ClosedJaxpr)]


def walk(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    """All the equations of a jaxpr, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for body in bodies(eqn):
            yield from walk(body)


def origin(jaxpr: Any) -> str:
    """The name, file and line of the function that was traced."""
    return opened(jaxpr)[0].debug_info.func_src_info or ""


def users_line(eqn: core.JaxprEqn) -> str:
    """The innermost line that led to an equation, outside JAX and ProbJAX."""
    libraries = [Path(jax.__file__).parent, Path(__file__).parents[1], Path(contextlib.__file__)]
    # An equation's own frames end where tracing began.
    traced = getattr(eqn.source_info.traceback, "frames", ())
    frames = [(frame.file_name, frame.line_num) for frame in traced]
    frames += [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    theirs = (f for f in frames if not any(map(Path(f[0]).is_relative_to, libraries)))
    return "{}:{}".format(*next(theirs, frames[-1]))


def is_position(axis: Any) -> bool:
    """Whether an axis is one of an array's own, and not a named one."""
    return isinstance(axis, int | np.integer)


def scan_parts(eqn: Any) -> tuple[int, int]:
    """Where the carry starts and ends among the arguments of a ``scan``."""
    body = eqn.params["jaxpr"]
    # A stacked value has one axis more outside than inside.
    end = sum(v.aval.ndim == a.ndim for v, a in zip(eqn.invars, body.in_avals, strict=True))
    carried = sum(v.aval.ndim == a.ndim for v, a in zip(eqn.outvars, body.out_avals, strict=True))
    return end - carried, end


def is_from_jax(jaxpr: Any) -> bool:
    """Whether the traced function is one of JAX's own. A user's can have the same name."""
    return f"{Path(jax.__file__).parent}{os.sep}" in origin(jaxpr)


def is_known_sampler(eqn: Any) -> bool:
    name, jaxpr = eqn.params.get("name"), eqn.params.get("jaxpr")
    if name not in ("_normal", "_bernoulli", "_uniform") or jaxpr is None:
        return False
    is_ours = f"{Path(__file__).parents[1] / 'samplers'}{os.sep}" in origin(jaxpr)
    return is_from_jax(jaxpr) or (is_ours and name == "_normal")
