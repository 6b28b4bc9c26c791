"""Compiling programs that run a few times on tiny arrays."""

import functools
from collections.abc import Callable
from typing import Any

import jax

_QUICK_ON_CPU: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_use_fusion_emitters": False,
}


@functools.cache
def quick_options() -> dict[str, Any]:
    """Those options that trade run time for compile time which this version of XLA knows."""
    if jax.default_backend() != "cpu":
        return {}
    known = {}
    for name, value in _QUICK_ON_CPU.items():
        try:
            jax.jit(lambda: 0).lower().compile({name: value})
        except jax.errors.JaxRuntimeError:
            continue
        known[name] = value
    return known


def quick_jit(fn: Callable[..., Any], **options: Any) -> Any:
    return jax.jit(fn, compiler_options=quick_options(), **options)
