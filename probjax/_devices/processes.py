"""Collectives between the processes of a multi-host job. All must make the same calls in turn."""

import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from probjax._checks import is_key

_PROBES = 4096


def gather(tree: Any) -> Any:
    """Every process's arrays, which must agree in shape, on a new first axis."""
    with jax.set_mesh(None):
        return jax.tree.map(np.asarray, multihost_utils.process_allgather(tree))


def gather_json(value: Any) -> list[Any]:
    """Every process's ``value``, which may be anything that JSON holds, in full precision."""
    text, width = json.dumps(value).encode(), 256
    while True:  # Each width compiles once, and the first is nearly always enough.
        rows = gather(
            np.frombuffer(text.ljust(width)[:width] + bytes([len(text) > width]), np.uint8)
        )
        if not rows[:, -1].any():
            return [json.loads(row[:-1].tobytes()) for row in rows]
        width *= 8


def is_same_everywhere(tree: Any) -> bool:
    """Whether all processes hold these arrays, to rounding, by entries picked from all over."""
    leaves = [x for x in jax.tree.leaves(tree) if getattr(x, "is_fully_addressable", True)]
    shapes = gather_json([np.shape(x) for x in leaves])
    if any(other != shapes[0] for other in shapes):
        return False
    probes = gather(np.concatenate([np.zeros(1, np.float32), *map(_probe, leaves)]))
    return np.allclose(probes, probes[0], 1e-5, 1e-6, equal_nan=True)


def _probe(x: Any) -> np.ndarray:
    with jax.set_mesh(None):
        x = np.asarray(jax.random.key_data(x) if is_key(x) else x)
    picks = np.random.default_rng(0).choice(x.size, min(x.size, _PROBES), replace=False)
    return x.flat[picks].astype(np.float32)
