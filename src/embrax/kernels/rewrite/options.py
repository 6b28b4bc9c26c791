"""Options of XLA's CPU compiler, for one program at a time."""

import functools
import os
from typing import Any

import jax

from embrax.core.tracing import largest_result

# XLA allocates a step's temporaries anew each time. glibc gives any block over 32 MiB back to the
# kernel, and faulting it in again can take a third of the step. It reuses smaller blocks.
_BLOCK_BYTES = 16 << 20, 30 << 20
_NO_CONVOLUTIONS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"


def is_on_cpu(array: Any) -> bool:
    """Whether a jitted call on this array compiles for the CPU."""
    if jax.config.jax_disable_jit or not isinstance(array, jax.Array | jax.ShapeDtypeStruct):  # type: ignore[attr-defined]
        return False
    if array.sharding is None:
        default = jax.default_device.value or jax.default_backend()
        return bool(getattr(default, "platform", default) == "cpu")
    device: Any = next(iter(array.sharding.device_set))
    return bool(device.platform == "cpu")


def compiler_options(jaxpr: Any) -> dict[str, Any]:
    """What speeds up this program, of the options that XLA knows and `XLA_FLAGS` leaves open."""
    # At level 3, LLVM unrolls the loops over small arrays whole: slow to compile, and no faster.
    options: dict[str, Any] = {"xla_backend_optimization_level": 2}
    # An array that is larger than a block would get memory that nothing else reuses.
    largest = largest_result(jaxpr)
    if blocks := [size for size in _BLOCK_BYTES if size >= largest]:
        options["xla_multiheap_size_constraint_per_heap"] = min(blocks)
    if jax.__version_info__ < (0, 11):  # There, YNNPACK's convolutions are slower than Eigen's.
        options["xla_cpu_experimental_ynn_fusion_type"] = _NO_CONVOLUTIONS
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: x for name, x in options.items() if name not in flags and _is_known(name, x)}


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
