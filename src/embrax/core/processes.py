"""Host-side agreement between the processes of a `jax.distributed` run.

Every exchange is a message of one fixed size. So processes that have drifted apart still meet,
and can say how they differ, where mismatched collectives would hang or give a wrong number.
"""

import hashlib
import json
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from embrax.core.errors import ConfigError, EmbraxError
from embrax.core.tracing import is_traced

_MESSAGE_BYTES = 2048
_TEXT_LIMIT = 300

loader_claims: dict[str, int] = {}
"""Of the loader last read. A process that alone left a pass early is an epoch ahead of the rest."""


def _gather(message: Any) -> list[Any]:
    from jax.experimental import multihost_utils

    text = json.dumps(message, ensure_ascii=False).encode(errors="replace")
    if len(text) > _MESSAGE_BYTES:
        raise ConfigError(f"A message between processes holds at most {_MESSAGE_BYTES} bytes.")
    rows = multihost_utils.process_allgather(np.frombuffer(text.ljust(_MESSAGE_BYTES), np.uint8))
    return [json.loads(row.tobytes()) for row in np.asarray(rows)]


def exchange(activity: str, value: Any = None, **must_agree: object) -> list[Any]:
    """Every process's small JSON `value`, in process order.

    Raises on all processes unless all are at the same `activity`, and each keyword has the same
    `str` on those that pass it as on process 0.
    """
    if jax.process_count() == 1:
        return [value]
    claims = {}
    for name, claim in must_agree.items():
        text = str(claim)
        digest = hashlib.blake2b(text.encode(), digest_size=6).hexdigest()
        claims[name] = text if len(text) <= _TEXT_LIMIT else f"{text[:_TEXT_LIMIT]}... #{digest}"
    messages = _gather([activity, claims, value])
    first = messages[0]
    for rank, (their_activity, theirs, _) in enumerate(messages):
        if their_activity != first[0]:
            raise ConfigError(
                f"The processes are out of step: process 0 is {first[0]} while process {rank} is "
                f"{their_activity}. Every process must take the same number of steps, and make "
                "the same calls in the same order."
            )
        for name in theirs:
            if theirs[name] != first[1].get(name, theirs[name]):
                raise ConfigError(
                    f"The processes disagree on the {name.replace('_', ' ')}: process 0 has "
                    f"{first[1].get(name)}, but process {rank} has {theirs[name]}. Run the same "
                    "program, with the same settings and seeds, in every process."
                )
    return [message[2] for message in messages]


def on_first_process(tag: str, fn: Callable[[], object]) -> None:
    """Runs `fn` on process 0 while the others wait. If it fails, every process raises."""
    activity = f"waiting for {tag[:_TEXT_LIMIT]}"
    try:
        if jax.process_index() == 0:
            fn()
    except Exception as error:
        exchange(activity, f"{type(error).__name__}: {error}"[:_TEXT_LIMIT])
        raise
    if failure := exchange(activity)[0]:
        raise EmbraxError(f"Process 0 failed at {tag}. {failure}")


def to_host(array: Any) -> np.ndarray[Any, Any]:
    """An array's values in NumPy. For one split over processes, all of them must call this."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        from jax.experimental import multihost_utils

        return np.asarray(multihost_utils.process_allgather(array, tiled=True))
    return np.asarray(array)


def distribute(value: Any, sharding: Any) -> jax.Array:
    """`value` on `sharding`, which may span processes if each holds the same value."""
    held = getattr(value, "sharding", None)
    is_local = sharding.is_fully_addressable and (held is None or held.is_fully_addressable)
    if is_local or (held is not None and held.device_set == sharding.device_set):
        return jax.device_put(value, sharding)  # type: ignore[no-any-return]
    if jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
        data = distribute(jax.random.key_data(value), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))  # type: ignore[no-any-return]
    whole = to_host(value)
    return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index])


def local_copy(array: Any) -> Any:
    """This process's own copy of an array that all processes hold whole."""
    if not isinstance(array, jax.Array) or is_traced(array) or array.is_fully_addressable:
        return array
    return array.addressable_data(0) if array.is_fully_replicated else array


def checksum(tree: Any) -> int:
    """Covers the arrays that each process made for itself."""
    total = 0
    for array in jax.tree.leaves(tree):
        if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        if not isinstance(array, jax.Array) or array.is_fully_addressable:
            total = zlib.crc32(np.asarray(array).tobytes(), total)
    return total
