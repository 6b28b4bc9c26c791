"""Options of XLA's CPU compiler, for one program at a time."""

import functools
import os
from typing import Any

import jax

from embrax.core.tracing import is_top_level, largest_result
from embrax.kernels.switch import uses_reference

# XLA allocates a step's temporaries anew each time. glibc gives any block over 32 MiB back to the
# kernel, and faulting it in again can take a third of the step. It reuses smaller blocks.
_BLOCK_BYTES = 16 << 20, 30 << 20
_NO_CONVOLUTIONS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"


def is_tuned_for_cpu(sharding: Any) -> bool:
    """Whether a jitted call here, on arrays placed so, takes the CPU's rewriting and options.

    Under a transform, the platform and the compiler's options are the caller's to choose.
    """
    if jax.config.jax_disable_jit or not is_top_level() or uses_reference():  # type: ignore[attr-defined]
        return False
    if sharding is None:
        default = jax.default_device.value or jax.default_backend()
        return bool(getattr(default, "platform", default) == "cpu")
    return bool(next(iter(sharding.device_set)).platform == "cpu")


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
