"""The switch that turns every tuned form off, and the choice of a form by platform."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import jax

from embrax.core.checks import require_choice
from embrax.core.debug.flops import is_counting

_VARIABLE = "EMBRAX_KERNELS"

_reference: Any = jax.make_user_context(None)
_for_cpu: Any = jax.make_user_context(False)


def reference_kernels(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Within the block, layers use their plain forms only, and the train step is not rewritten.

    Use it to rule a kernel out as the cause of a result. `EMBRAX_KERNELS=reference` in the
    environment does the same for a whole process. Attention then takes quadratic memory.
    """
    return _reference(bool(enabled))  # type: ignore[no-any-return]


def uses_reference() -> bool:
    if is_counting():
        return True
    if _reference.value is not None:
        return bool(_reference.value)
    setting = os.environ.get(_VARIABLE) or "tuned"
    return require_choice(_VARIABLE, setting, ("tuned", "reference")) == "reference"


def for_cpu(is_certain: bool = True) -> contextlib.AbstractContextManager[None]:
    """Surrounds the tracing of a program that embrax itself compiles for the CPU."""
    return _for_cpu(is_certain)  # type: ignore[no-any-return]


def is_for_cpu() -> bool:
    return bool(_for_cpu.value)


def by_platform(default: Callable[..., Any], *operands: Any, **forms: Callable[..., Any]) -> Any:
    """Calls the form for the platform that the code is lowered for, under any transform."""
    if not forms or uses_reference():
        return default(*operands)
    if is_for_cpu():
        return forms.get("cpu", default)(*operands)
    return jax.lax.platform_dependent(*operands, default=default, **forms)
