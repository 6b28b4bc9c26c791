"""Choosing devices, and putting arrays on them."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from embrax.core.checks import require_positive
from embrax.core.errors import ConfigError
from embrax.core.forward.replicas import REPLICA_AXIS
from embrax.core.launchers import require_joined
from embrax.core.processes import distribute
from embrax.core.tracing import is_traced
from embrax.parallel.virtual import require_real

Devices: TypeAlias = int | Sequence[Any] | None
"""All devices, the first so many, or the given ones."""


def resolve_devices(devices: Devices, *, local: bool = False) -> tuple[Any, ...]:
    """The devices meant, ordered by process. `local` leaves out those of other processes."""
    if not local:
        require_joined()
    available = jax.local_devices() if local else jax.devices()
    if devices is None or isinstance(devices, numbers.Number):
        count = len(available) if devices is None else require_positive("devices", devices)
        if count > len(available):
            raise ConfigError(
                f"{count} devices were asked for, but there are {len(available)}. Ask for fewer, "
                f"or split the CPU by setting JAX_NUM_CPU_DEVICES={count} before JAX starts."
            )
        devices = available[:count]
    chosen = list(devices) if isinstance(devices, Sequence | np.ndarray) else []
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen):
        raise ConfigError(
            f"devices must be a count or a non-empty list from jax.devices(), but got {devices!r}."
        )
    if len(set(chosen)) < len(chosen):
        raise ConfigError(f"devices has duplicates: {chosen}. List each device once.")
    return tuple(sorted(chosen, key=lambda device: device.process_index))


def make_mesh(devices: Sequence[Any], axis: str = REPLICA_AXIS) -> Mesh:
    # jax.make_mesh would give Explicit axes, which break lookups and reshapes.
    return Mesh(np.array(devices), (axis,))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_rows(mesh: Mesh) -> NamedSharding:
    """Splits the leading axis over all the devices."""
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def described(value: Any, sharding: Any = None) -> jax.ShapeDtypeStruct:
    """The shape and dtype of an array, on `sharding` or else where it is committed."""
    if sharding is None and not is_traced(value) and getattr(value, "committed", True):
        sharding = getattr(value, "sharding", None)
    dtype = jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(value.shape, dtype, sharding=sharding)


def beside(value: Any, other: Any) -> Any:
    """`value` on the devices that `other` is committed to, if it is."""
    if is_traced(value) or is_traced(other) or not getattr(other, "committed", False):
        return value
    held, wanted = getattr(value, "sharding", None), other.sharding
    if held is not None and held.device_set == wanted.device_set:
        return value
    return put(
        value, wanted.update(spec=PartitionSpec()) if isinstance(wanted, NamedSharding) else wanted
    )


def put(value: Any, sharding: Any) -> Array:
    """`value` on `sharding`, which may span processes if each holds the same value."""
    if is_traced(value) or getattr(value, "sharding", None) == sharding:
        return value  # type: ignore[no-any-return]
    require_real(getattr(sharding, "mesh", None))
    return distribute(value, sharding)
