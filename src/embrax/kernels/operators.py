"""Names the functions that ONNX has one operator for, since runtimes fuse and tune those."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.opaque import labelled

_for_onnx: Any = jax.make_user_context(False)


def for_onnx() -> contextlib.AbstractContextManager[None]:
    """Surrounds the tracing of a model that is to be written as ONNX."""
    return _for_onnx(True)  # type: ignore[no-any-return]


def is_for_onnx() -> bool:
    return bool(_for_onnx.value)


def as_operator(name: str, plain: Callable[..., Array], *arrays: Any, **attributes: Any) -> Array:
    """`plain(*arrays)`, which is what ONNX's operator `name` gives for these float32 arrays.

    `plain` must read no other array. It also serves where one is `None` or of another dtype.
    """
    if not is_for_onnx() or any(getattr(x, "dtype", None) != jnp.float32 for x in arrays):
        return plain(*arrays)
    like = jax.make_jaxpr(plain)(*arrays).out_avals[0]
    return labelled((name, tuple(attributes.items())), plain, like, *arrays)  # type: ignore[no-any-return]
