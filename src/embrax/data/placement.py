"""Putting a batch on devices."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from embrax.core.arrays import as_placement, require_fits
from embrax.core.errors import ConfigError, ShapeError


def as_batch_placement(device: Any) -> Any:
    """A device or sharding, from one of those, a device's name or a list of devices."""
    if isinstance(device, str):
        device = as_placement(device)
    if isinstance(device, jax.Device) and device in jax.local_devices(backend=device.platform):
        return device
    device = [device] if isinstance(device, jax.Device) else device
    if isinstance(device, Sharding):
        sharding = device
    elif isinstance(device, Sequence) and device and all(isinstance(d, jax.Device) for d in device):
        if len(set(device)) < len(device):
            raise ConfigError(f"device lists a duplicate: {device}. Give each device once.")
        sharding = NamedSharding(Mesh(np.array(device), ("replica",)), PartitionSpec("replica"))
    else:
        raise ConfigError(
            f"device must be a jax.Device, a list of them or a sharding, but got {device!r}."
        )
    if not sharding.is_fully_addressable:
        raise ConfigError(
            "device includes devices of other processes, but a loader holds only this process's "
            "share of a batch. Pass jax.local_devices()."
        )
    return sharding


def _fitted(sharding: Any, shape: tuple[int, ...]) -> Any:
    """`sharding`, or copies on all its devices for a shape that it does not divide."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    if len(sharding.spec) > len(shape):
        sharding = sharding.update(spec=PartitionSpec(*sharding.spec[: len(shape)]))
    try:
        sharding.shard_shape(shape)
    except ValueError:
        return sharding.update(spec=PartitionSpec())
    return sharding


def place(batch: Any, sharding: Any) -> Any:
    def put(path: Any, leaf: Any) -> Any:
        leaf = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        if isinstance(leaf, np.ndarray):
            name = f"batch{jax.tree_util.keystr(path)}"
            require_fits(leaf, name)
            if leaf.dtype.kind in "OSUMm" or leaf.dtype.names:
                raise ShapeError(
                    f"{name} has dtype {leaf.dtype}, which no device holds. "
                    "Make it numeric, leave it out, or drop device=."
                )
            if not leaf.dtype.isnative:
                leaf = leaf.astype(leaf.dtype.newbyteorder("="))
        return jax.device_put(leaf, _fitted(sharding, leaf.shape))

    return jax.tree.map_with_path(put, batch)
