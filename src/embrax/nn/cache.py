"""The keys and values that attention keeps while a model generates."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from embrax.core.checks import require_positive
from embrax.core.errors import ShapeError
from embrax.core.forward.faults import require_valid
from embrax.core.symbolic import is_symbolic, surely_exceeds
from embrax.kernels import select
from embrax.nn.functional.attention.dot_product import plain, scaled_dot_product_attention
from embrax.nn.functional.attention.problem import read_problem

__all__ = ["KVCache"]


class KVCache(NamedTuple):
    """One attention layer's keys and values, each `(batch, heads, slots, head_dim)`.

    `used` is `(batch, slots)`, and true where a slot holds a token. `length` slots are written.
    The shapes never change, so one compiled program serves every step.

    >>> cache, x = KVCache.empty(1, 2, 8, 4), jnp.ones((1, 2, 3, 4))
    >>> output, cache = cache.attend(x, x, x)
    >>> cache.positions(2)
    Array([[3, 4]], dtype=int32)
    """

    keys: Array
    values: Array
    used: Array
    length: Array

    @classmethod
    def empty(
        cls, batch_size: int, heads: int, slots: int, head_dim: int, dtype: DTypeLike | None = None
    ) -> Self:
        """Room for `slots` tokens, padding included. `heads` counts those of the keys."""
        shape = (
            batch_size,
            heads,
            slots if is_symbolic(slots) else require_positive("slots", slots),
            head_dim,
        )
        used = jnp.zeros((batch_size, slots), bool)
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), used, jnp.zeros((), jnp.int32))

    def positions(self, tokens: int, attention_mask: Array | None = None) -> Array:
        """The positions `(batch, tokens)` of the next tokens. Padding is not counted."""
        counts = self._mask(tokens, attention_mask).cumsum(1, dtype=jnp.int32)
        return jnp.maximum(self.used.sum(1, jnp.int32, keepdims=True) + counts - 1, 0)

    def attend(
        self,
        query: Array,
        key: Array,
        value: Array,
        attention_mask: Array | None = None,
        *,
        window: int | None = None,
        scale: float | None = None,
        dropout_p: float = 0.0,
        rng: Array | None = None,
    ) -> tuple[Array, Self]:
        """Causal attention of new tokens to themselves and all before, and the cache with them.

        Shapes: `(batch, heads, tokens, head_dim)`, where `query` may have a multiple of the heads.
        `attention_mask` is `(batch, tokens)`, and false at padding. Writing past the last slot is
        an error, and under `jax.jit` gives NaN.
        """
        tokens, cache = query.shape[-2], self.extended(key, value, attention_mask)
        query = jnp.where(cache.length > self.used.shape[1], jnp.nan, query)
        operands = query, cache.keys, cache.values, cache.visible(tokens, window)[:, None]
        if tokens != 1:
            output = scaled_dot_product_attention(*operands, dropout_p, False, scale, True, rng=rng)
        else:  # Unused slots hold zeros already, which spares a copy of the cache in each step.
            problem = read_problem(*operands, dropout_p, False, scale, True, rng)
            output = select.attention_to_cache(plain, *problem[:2])
        return output, cache

    def extended(self, key: Array, value: Array, attention_mask: Array | None = None) -> Self:
        """The cache with new keys and values, for attention that `attend` does not cover."""
        (batch, heads, slots, _), tokens = self.keys.shape, key.shape[-2]
        wanted = [(batch, heads, tokens, x.shape[3]) for x in (self.keys, self.values)]
        if [key.shape, value.shape] != wanted:
            raise ShapeError(
                f"This cache takes keys and values of shape {wanted[0]} and {wanted[1]}, but "
                f"got {key.shape} and {value.shape}. Make it for this batch size and this layer."
            )
        end = self.length + tokens
        require_valid(
            not surely_exceeds(tokens, slots) and end <= slots,
            tokens,
            f"The cache's {slots} slots have no room for {{}} more tokens. "
            "Make it with as many slots as the prompt and the new tokens have together.",
            ShapeError,
        )
        mask = self._mask(tokens, attention_mask)

        def write(old: Array, new: Array, axis: int) -> Array:
            if is_symbolic(tokens, slots):  # A slice would have to be known to fit.
                place = (*(slice(None),) * axis, self.length + jnp.arange(tokens))
                return old.at[place].set(new.astype(old.dtype), mode="drop")
            return jax.lax.dynamic_update_slice_in_dim(
                old, new.astype(old.dtype), self.length, axis
            )

        key, value = (jnp.where(mask[:, None, :, None], x, 0) for x in (key, value))
        used = write(self.used, mask, 1)
        return type(self)(write(self.keys, key, 2), write(self.values, value, 2), used, end)

    def visible(self, tokens: int, window: int | None = None) -> Array:
        """The slots `(batch, tokens, slots)` that each of the last `tokens` written may see."""
        own = self.length - tokens + jnp.arange(tokens)
        visible = self.used[:, None] & (jnp.arange(self.used.shape[1]) <= own[:, None])[None]
        if window is not None:
            counts = self.used.cumsum(1)
            behind = jnp.take(counts, own, 1, mode="clip")[..., None] - counts[:, None]
            visible &= behind < require_positive("window", window)
        return visible

    def _mask(self, tokens: int, attention_mask: Array | None) -> Array:
        shape = self.used.shape[0], tokens
        mask = (
            jnp.ones(shape, bool) if attention_mask is None else jnp.asarray(attention_mask, bool)
        )
        if mask.shape != shape:
            raise ShapeError(
                f"With a cache, attention_mask covers the new tokens only, so it must have shape "
                f"{shape}, but got {mask.shape}."
            )
        return mask


jax.export.register_namedtuple_serialization(KVCache, serialized_name="embrax.KVCache")
