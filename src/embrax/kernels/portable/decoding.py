"""One query's attention to a long cache, reading only from the first slot seen to the last."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import widen
from embrax.core.tracing import vary, varying_axes
from embrax.kernels.pattern import Attended, Operands, Pattern, Plain, part


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def over_seen_slots(plain: Plain, size: int, operands: Operands, pattern: Pattern) -> Array:
    """The output of `plain`, from chunks of `size` slots. `pattern.keys` says which are seen."""
    (query, key, value, _), slots = operands, operands.key.shape[2]
    assert pattern.keys is not None
    is_seen, places = pattern.keys.any((0, 1, 2)), jnp.arange(slots)
    first, end = jnp.where(is_seen, places, slots).min(), jnp.where(is_seen, places + 1, 0).max()

    def add_chunk(index: Array, sums: Attended) -> Attended:
        # A chunk that would pass the last slot starts earlier, and hides what it repeats.
        start = jnp.minimum(wanted := first + index * size, slots - size)
        own = part(pattern, 3, start, size)
        own = dataclasses.replace(
            own, keys=own.keys & (start + jnp.arange(size) >= wanted).reshape(1, 1, 1, -1)
        )
        found = plain(Operands(query, *part((key, value), 2, start, size)), own, 0)[0]
        own_peak = jnp.where(own.keys.any(3), found.peak, -jnp.inf)
        peak = jnp.maximum(sums.peak, own_peak)
        old, new = (
            jnp.exp(x - jnp.where(peak == -jnp.inf, 0, peak)) for x in (sums.peak, own_peak)
        )
        new *= found.total
        output = sums.output * old[..., None] + widen(found.output) * new[..., None]
        return Attended(output, peak, sums.total * old + new)

    zeros = jnp.zeros(query.shape[:3], jnp.promote_types(query.dtype, jnp.float32))
    nothing = Attended(
        jnp.zeros((*zeros.shape, value.shape[3]), zeros.dtype), zeros - jnp.inf, zeros
    )
    count = -((first - end) // size)
    sums = jax.lax.fori_loop(0, count, add_chunk, vary(nothing, varying_axes(operands, pattern)))
    return (sums.output / jnp.where(sums.total == 0, 1, sums.total)[..., None]).astype(value.dtype)  # type: ignore[no-any-return]


@over_seen_slots.defjvp
def _jvp(plain: Plain, size: int, primals: Any, tangents: Any) -> Any:
    """A loop of unknown length cannot be transposed, so derivatives read every slot."""
    return jax.jvp(lambda x: plain(x, primals[1], 0)[0].output, primals[:1], tangents[:1])
