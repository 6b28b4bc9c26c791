"""Mixed precision: the `autocast` setting, and the casts by which layers follow it.

Only `nn.functional` reads the setting. JAX may trace a derivative's rule after the block has
ended, so kernels are handed their dtypes.
"""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import is_floating, widen
from embrax.core.errors import ConfigError

# These are part of the key of every cache in JAX, so no jitted function keeps a stale setting.
_autocast: Any = jax.make_user_context(None)
_wide_losses: Any = jax.make_user_context(False)


def as_autocast_dtype(dtype: DTypeLike | None) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    with contextlib.suppress(TypeError, ValueError):
        if (half := jnp.dtype(dtype)) in (jnp.bfloat16, jnp.float16):
            return half
    raise ConfigError(
        "autocast takes jnp.bfloat16 or jnp.float16, or None to compute in the arrays' own "
        f"dtypes, but got {getattr(dtype, '__name__', repr(dtype))}."
    )


def autocast(dtype: DTypeLike | None) -> contextlib.AbstractContextManager[None]:
    """Within the block, layers compute as under `torch.autocast` on a GPU. `None` turns that off.

    Matrix products, convolutions, attention and recurrent layers cast their operands to `dtype`.
    Norm statistics, softmax and losses are float32. Your own `jax.numpy` code is left alone.

    >>> from embrax.nn import functional as F
    >>> with autocast(jnp.bfloat16):
    ...     y = F.linear(jnp.ones(3), jnp.ones((2, 3)))
    ...     print(y.dtype, F.softmax(y, 0).dtype)
    bfloat16 float32
    """
    return _autocast(as_autocast_dtype(dtype))  # type: ignore[no-any-return]


def autocast_dtype() -> np.dtype[Any] | None:
    return _autocast.value  # type: ignore[no-any-return]


def product_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """What an operand of this dtype enters a product as. float64 is left alone, as in PyTorch."""
    is_cast = _autocast.value is not None and jnp.issubdtype(dtype, jnp.floating)
    return _autocast.value if is_cast and dtype.itemsize <= 4 else dtype


def for_products(*arrays: Array) -> list[Array]:
    if _autocast.value is None:
        return list(arrays)
    return [x.astype(product_dtype(x.dtype)) for x in arrays]


def for_sums(array: Array) -> Array:
    """The input of an operation that autocast runs in float32."""
    return array if _autocast.value is None else widen(array)


def stretched(parameter: Array, like: Array) -> Array:
    """A bias or slope, ready to meet `like`. In half precision its gradient is a float32 sum."""
    dtype = jnp.result_type(product_dtype(parameter.dtype), like)
    if dtype.itemsize >= 4 or not is_floating(parameter):
        return parameter
    return jnp.broadcast_to(widen(parameter), like.shape).astype(dtype)


def has_wide_losses() -> bool:
    """Whether a loss of half-precision values comes back as float32."""
    return _autocast.value is not None or bool(_wide_losses.value)


def wide_losses() -> contextlib.AbstractContextManager[None]:
    """Surrounds a loss function whose result is reported, and so should not be rounded."""
    return _wide_losses(True)  # type: ignore[no-any-return]
