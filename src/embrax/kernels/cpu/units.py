"""Which of the CPU's matrix units XLA's libraries can reach."""

import functools
from pathlib import Path

import jax

IS_NEWER_XLA = jax.__version_info__ >= (0, 11)


@functools.cache
def _flags() -> frozenset[str]:
    description = Path("/proc/cpuinfo")
    return frozenset(description.read_text().split() if description.exists() else ())


def has_bfloat16_units() -> bool:
    """Whether products of bfloat16 values are quicker here than those of float32."""
    return bool(_flags() & {"amx_bf16", "avx512_bf16"})


def has_onednn() -> bool:
    """Whether XLA can give bfloat16 convolutions to oneDNN, which runs them on the matrix units."""
    return IS_NEWER_XLA and "amx_bf16" in _flags()
