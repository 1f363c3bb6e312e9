"""Shards the arrays of a model over a mesh."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from probjax._checks import Shape, is_traced
from probjax._devices import Placement, axes_of, fits, is_same_everywhere, present_spec, put
from probjax.nn._network.blueprint import Leaf, map_arrays
from probjax.nn._network.state import variables_of

ShardParams: TypeAlias = str | Callable[[str, Shape], PartitionSpec] | None


def place(
    model: Any, mesh: Any, shard_params: ShardParams, caller: str, data: Any = None
) -> tuple[Any, Placement]:
    """``model`` on ``mesh``, or else on the mesh that is active or that it or ``data`` is on."""
    mesh = _mesh_in_use(model, data) if mesh is None else mesh
    if mesh is None:
        if shard_params is not None:
            raise ValueError(f"{caller}: shard_params needs a mesh, got {shard_params!r} and none")
        return model, Placement()
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(
            f"{caller}: mesh must be a jax.sharding.Mesh, such as "
            f"jax.make_mesh((jax.device_count(),), ('data',)), got {mesh!r}"
        )
    if mesh.is_multi_process and mesh.size != jax.device_count():
        raise ValueError(
            f"{caller}: a mesh over several processes must hold all {jax.device_count()} devices, "
            f"got {mesh.size}"
        )
    if not (shard_params is None or callable(shard_params) or shard_params in mesh.axis_names):
        raise ValueError(
            f"{caller}: shard_params must be one of the mesh's axes {mesh.axis_names}, or a "
            f"function (name, shape) -> PartitionSpec, got {shard_params!r}"
        )
    mesh = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    used = set[str]()
    if mesh.is_multi_process and not is_same_everywhere(variables_of(model)):
        raise ValueError(
            f"{caller}: model must start the same in every process, got different values. Build "
            "it from one seed"
        )

    def placed(leaf: Leaf) -> Array:
        spec = present_spec(leaf.value, mesh)
        if shard_params is not None and isinstance(leaf.variable, nnx.Param):
            spec = _chosen_spec(leaf.name, jnp.shape(leaf.value), mesh, shard_params, caller)
        used.update(axes_of(spec))
        return put(leaf.value, NamedSharding(mesh, spec))

    model = map_arrays(placed, model)
    first, *others = mesh.axis_names
    row_axes = (first, *(axis for axis in others if axis not in used))
    return model, Placement(mesh, row_axes)


def hand_back(model: Any, placement: Placement) -> Any:
    """``model`` with its arrays where the caller's own code can use them."""
    if placement.mesh is None:
        return model
    graphdef, state = nnx.split(model)
    outer = jax.sharding.get_mesh()
    if not outer.empty and outer.shape_tuple == placement.mesh.shape_tuple:
        state = jax.tree.map(lambda x: put(x, NamedSharding(outer, x.sharding.spec)), state)
    elif all(x.is_fully_replicated for x in jax.tree.leaves(state)):
        state = placement.fetch(state)
    return nnx.merge(graphdef, state, copy=True)


def _mesh_in_use(model: Any, data: Any) -> Mesh | None:
    leaves = jax.tree.leaves(nnx.state(model))
    leaves += [] if isinstance(data, Iterator) else jax.tree.leaves(data)
    if is_traced(leaves):  # Under a transformation, the caller decides where arrays live.
        return None
    if not jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.get_mesh()
    # A `Loader` keeps its sharding in `_device`.
    shardings = (getattr(x, "sharding" if isinstance(x, Array) else "_device", ()) for x in leaves)
    meshes = (s.mesh for s in shardings if isinstance(s, NamedSharding))
    return next((mesh for mesh in meshes if isinstance(mesh, Mesh)), None)


def _chosen_spec(name: str, shape: Shape, mesh: Mesh, rule: Any, caller: str) -> PartitionSpec:
    if not callable(rule):
        even = [i for i, size in enumerate(shape) if size and size % mesh.shape[rule] == 0]
        longest = max(even, key=shape.__getitem__, default=None)
        return PartitionSpec() if longest is None else PartitionSpec(*[None] * longest, rule)
    spec = rule(name, shape)
    if not (isinstance(spec, PartitionSpec) and fits(spec, shape, mesh)):
        raise ValueError(
            f"{caller}: shard_params must return a PartitionSpec that splits {name}, of shape "
            f"{shape}, evenly over the mesh {dict(mesh.shape)}, got {spec!r}"
        )
    return spec
