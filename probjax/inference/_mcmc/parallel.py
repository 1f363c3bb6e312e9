"""Runs a function for each chain: on the cores of a CPU, on an accelerator, or over a mesh."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from probjax._devices import Placement
from probjax._jaxpr import cached_compile


def for_each_chain(
    f: Callable[..., Any], placement: Placement, threads: ThreadPoolExecutor
) -> Callable[..., Any]:
    """``f(*own, *shared)`` as a function of ``own``, stacked over chains, and of ``shared``.

    It takes and returns NumPy arrays, which every process holds whole.
    """
    program: Any = None

    def in_threads(own: Any, *shared: Any) -> Any:
        """XLA does not split small operations among cores, and is slower on batches of them."""
        nonlocal program
        # Made JAX's here, since another thread may not share settings such as 64-bit mode.
        each, shared = jax.device_put(([_take(own, i) for i in range(_count(own))], shared))
        program = program or cached_compile(f, *each[0], *shared)
        results = threads.map(lambda args: jax.device_get(program(*args, *shared)), each)
        return jax.tree.map(lambda *xs: np.stack(xs), *results)

    def mapped(own: Any, shared: Any) -> Any:
        if jax.default_backend() == "cpu":
            return jax.lax.map(lambda args: f(*args, *shared), own)
        return jax.vmap(lambda args: f(*args, *shared))(own)

    def on_devices(own: Any, *shared: Any) -> Any:
        nonlocal program
        count, whole = _count(own), mapped
        if mesh := placement.mesh:
            own = _take(own, np.arange(count + -count % mesh.size) % count)
            split = P(mesh.axis_names)
            whole = jax.shard_map(mapped, in_specs=(split, P()), out_specs=split, check_vma=False)
        args = placement.replicate((own, shared))
        with placement.active():
            program = program or cached_compile(whole, *args)
            results = program(*args)
        return _take(jax.device_get(placement.fetch(results)), slice(count))

    is_plain_cpu = placement.mesh is None and jax.default_backend() == "cpu"
    return in_threads if is_plain_cpu else on_devices


def core_pool() -> ThreadPoolExecutor:
    """A thread for each core that this process may use."""
    has_affinity = hasattr(os, "sched_getaffinity")
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count())


def _count(tree: Any) -> int:
    return len(jax.tree.leaves(tree)[0])


def _take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], tree)
