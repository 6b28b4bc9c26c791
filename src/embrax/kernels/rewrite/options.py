"""Options of XLA's CPU compiler, for one program at a time."""

import functools
import math
import os
from typing import Any

import jax
import jax.numpy as jnp

from embrax.core.debug.flops import multiplications_in
from embrax.core.opaque import hidden_program
from embrax.core.tracing import equations_in, is_top_level
from embrax.kernels.cpu import units
from embrax.kernels.rewrite.channels_last import CONVOLUTION
from embrax.kernels.switch import uses_reference

# XLA allocates a step's temporaries anew each time. glibc gives any block over 32 MiB back to the
# kernel, and faulting it in again can take a third of the step. It reuses smaller blocks.
_BLOCK_BYTES, _SMALL_BYTES = (16 << 20, 30 << 20), 1 << 18
# At level 3, LLVM unrolls the loops over small arrays whole: slow to compile, and no faster.
_QUICK_TO_COMPILE = {"xla_backend_optimization_level": 2}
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
    """What speeds up this program."""
    options: dict[str, Any] = dict(_QUICK_TO_COMPILE)
    largest = _largest_buffer(jaxpr)
    if blocks := [size for size in _BLOCK_BYTES if size >= largest]:
        options["xla_multiheap_size_constraint_per_heap"] = min(blocks)
    # YNNPACK's convolutions are slower than Eigen's, above all backwards.
    options["xla_cpu_experimental_ynn_fusion_type"] = _NO_CONVOLUTIONS
    if units.has_onednn() and _is_mostly_half_convolutions(jaxpr):  # Its other kernels are slower.
        options["xla_cpu_experimental_onednn_custom_call"] = True
    return _usable(options)


def _largest_buffer(jaxpr: Any) -> float:
    """A bound on its bytes. One larger than a block is never reused, and XLA prints a warning."""
    largest = 0.0
    for eqn in equations_in(jaxpr):
        if eqn.params.get("feature_group_count", 1) * eqn.params.get("batch_group_count", 1) > 1:
            return math.inf  # XLA fills such a convolution out with zeros.
        types = [var.aval for var in (*eqn.invars, *eqn.outvars) if hasattr(var.aval, "shape")]
        # XLA makes float32 copies of half-precision arrays.
        own = max((math.prod(x.shape) * max(x.dtype.itemsize, 4) for x in types), default=0)
        if own > _SMALL_BYTES and (hidden := hidden_program(eqn)) is not None:
            own = max(own, _largest_buffer(hidden))
        largest = max(largest, own)
    return largest


def _is_mostly_half_convolutions(jaxpr: Any) -> bool:
    def is_half_convolution(eqn: Any) -> bool:
        return eqn.primitive.name == CONVOLUTION and bool(eqn.invars[0].aval.dtype == jnp.bfloat16)

    work = [(is_half_convolution(eqn), multiplications_in(eqn)) for eqn in equations_in(jaxpr)]
    return 2 * sum(count for is_one, count in work if is_one) > sum(count for _, count in work)


def options_for_few_rows() -> dict[str, Any]:
    """For the programs that generate a token, whose forms depend on where XLA ends its fusions."""
    keeps_barriers = {"xla_disable_hlo_passes": "cse_barrier_expander"}
    return _usable({**_QUICK_TO_COMPILE, **keeps_barriers, "xla_cpu_prefer_vector_width": 512})


def _usable(options: dict[str, Any]) -> dict[str, Any]:
    """Those that XLA knows, and that `XLA_FLAGS` leaves open."""
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: x for name, x in options.items() if name not in flags and _is_known(name, x)}


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
