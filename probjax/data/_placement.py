"""Moving batches to a device or a sharding."""

import math
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding


def check_device(device: Any, batch_size: int) -> None:
    if not isinstance(device, jax.Device | Sharding):
        raise TypeError(
            f"device must be a jax.Device, such as jax.devices()[0], or a sharding, got {device!r}"
        )
    if batch_size % (shards := _row_shards(device)):
        raise ValueError(
            f"batch_size must be a multiple of the {shards} shards that device splits rows into, "
            f"got {batch_size}"
        )


def place(batch: Any, device: Any, rows: int) -> Any:
    if rows % _row_shards(device):
        # JAX has no uneven shards. Padding would invent rows and dropping would lose them.
        device = device.update(spec=PartitionSpec(None, *device.spec[1:]))
    return jax.device_put(batch, device)


def _row_shards(device: Any) -> int:
    if not isinstance(device, NamedSharding) or not device.spec or device.spec[0] is None:
        return 1
    axes = device.spec[0] if isinstance(device.spec[0], tuple) else (device.spec[0],)
    return math.prod(device.mesh.shape[axis] for axis in axes)
