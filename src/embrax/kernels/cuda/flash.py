"""Tiled attention for what cuDNN does not take: dropout, a bias, and masks of long texts.

It is written for Pallas's Triton backend, which newer releases of JAX lack.
"""

import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.arrays import is_half, widen
from embrax.kernels.cuda.cudnn import compute_capability
from embrax.kernels.pattern import Attended, Operands, Pattern, padded_to

NAME = "Triton"

_BLOCK, _LARGEST_HEAD = 128, 128


class Launch(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


LAUNCHES = {
    "attend": Launch(128, 64, 4, 3),
    "pull_queries": Launch(64, 64, 4, 3),
    "pull_keys": Launch(64, 64, 4, 3),
}


def fits(operands: Operands, pattern: Pattern) -> bool:
    return (
        is_half(operands.query)
        and max(operands.query.shape[3], operands.value.shape[3]) <= _LARGEST_HEAD
        and pattern.dropout < 1
        and not 0 < compute_capability() < 8
        and importlib.util.find_spec("jax.experimental.pallas.triton") is not None
    )


_padded = functools.partial(padded_to, _BLOCK)


def _vectors(x: Array) -> Array:
    """`(N, H, L, E)` as `(N, L, H, E)` in whole blocks, with a power of two for `E`."""
    size = max(16, 1 << (x.shape[3] - 1).bit_length())
    return _padded(jnp.pad(x.swapaxes(1, 2), [(0, 0)] * 3 + [(0, size - x.shape[3])]), 1)


def _like(x: Array, original: Array) -> Array:
    """Undoes `_vectors`."""
    return x[:, : original.shape[2], :, : original.shape[3]].swapaxes(1, 2)


def _arrays(operands: Operands, pattern: Pattern) -> dict[str, Array]:
    query, key, value, bias = operands
    (batch, _, length, _), source = query.shape, key.shape[2]
    arrays = {"query": _vectors(query), "key": _vectors(key), "value": _vectors(value)}
    ids = pattern.ids(batch, length, source)
    if ids is None and source % _BLOCK:
        ids = jnp.zeros((1, length), jnp.int32), jnp.zeros((1, source), jnp.int32)
    if ids is not None:
        arrays["query_ids"] = _padded(ids[0][:, None], 2)
        arrays["key_ids"] = _padded(ids[1][:, None], 2, 1)
    if pattern.mask is not None:
        bias = jnp.where(
            pattern.mask, jnp.zeros((), query.dtype) if bias is None else bias, -np.inf
        )
    if bias is not None:
        bias = _padded(jnp.broadcast_to(bias, (*bias.shape[:3], source)), 3)
        arrays["bias"] = bias if bias.shape[2] == 1 else _padded(bias, 2)
    if pattern.query_words is not None and pattern.key_words is not None:
        arrays["query_words"] = _padded(pattern.query_words[..., 0], 2)
        arrays["key_words"] = _padded(pattern.key_words[:, :, 0], 2)
    return arrays


def _bounds(arrays: dict[str, Array], pattern: Pattern, launch: Launch, is_turned: bool) -> Array:
    """For each block, the tiles that it sees any of, and within those a run that it sees whole."""
    rows, columns = launch[:2]
    top = np.arange(0, arrays["query"].shape[1], rows)[None, :, None]
    distance = top - np.arange(0, arrays["key"].shape[1], columns)
    least, most = distance - (columns - 1), distance + (rows - 1)
    low, high = 0 if pattern.is_causal else -np.inf, pattern.window or np.inf
    some: Any = (most >= low) & (least < high)
    whole: Any = (least >= low) & (most < high)
    if "key_ids" in arrays:
        queries = arrays["query_ids"].reshape(len(arrays["query_ids"]), -1, 1, rows)
        keys = arrays["key_ids"].reshape(len(queries), 1, -1, columns)
        lowest, highest = queries.min(3), queries.max(3)
        is_real, limits = keys % 2 == 0, np.iinfo(np.int32)
        some = some & (keys.max(3, where=is_real, initial=limits.min) >= lowest)
        some = some & (keys.min(3, where=is_real, initial=limits.max) <= highest)
        whole = whole & (keys.min(3) == highest) & (keys.max(3) == lowest) & (lowest == highest)
    xp: Any = jnp if "key_ids" in arrays else np
    some, whole = (x.swapaxes(1, 2) if is_turned else x for x in (some, whole))
    count = some.shape[2]
    tiles = np.arange(count)
    last = xp.where(some, tiles + 1, 0).max(2)
    first, start = (xp.minimum(xp.where(x, tiles, count).min(2), last) for x in (some, whole))
    stop = xp.where(~whole & (tiles >= start[..., None]), tiles, count).min(2)
    return jnp.asarray(xp.stack([first, start, stop, last], 2), jnp.int32)


def _exp2(x: Array) -> Array:
    """One instruction. The library's version spends three more on subnormal results."""
    from jax.experimental.pallas import triton

    return triton.elementwise_inline_asm(
        "ex2.approx.ftz.f32 $0, $1;",
        args=[x],
        constraints="=f,f",
        pack=1,
        result_shape_dtypes=[jax.ShapeDtypeStruct(x.shape, x.dtype)],
    )[0]


def _launch(
    name: str, arrays: dict[str, Array], results: dict[str, Any], pattern: Pattern, interpret: bool
) -> dict[str, Array]:
    from jax.experimental import pallas as pl

    from embrax.kernels.cuda import tiles

    launch, is_turned = LAUNCHES[name], name == "pull_keys"
    arrays = arrays | {"bounds": _bounds(arrays, pattern, launch, is_turned)}
    batch, _, heads, _ = arrays["query"].shape
    blocks = arrays["bounds"].shape[1]
    settings = jax.tree.map(lambda _: None, pattern)

    def kernel(given: dict[str, Any], written: dict[str, Any]) -> None:
        # Only the grid's first axis may be long. Causal queries' longest blocks go first.
        rest, block = divmod(pl.program_id(0), np.int32(blocks))
        example, head = divmod(rest, np.int32(heads))
        place = block if is_turned else blocks - 1 - block, head, example
        exp2: Callable[[Array], Array] = jnp.exp2 if interpret else _exp2
        view = tiles.Tiles(given | written, settings, *launch[:2], is_turned, exp2, place)
        getattr(tiles, name)(view)

    options: dict[str, Any] = {"interpret": True}
    if not interpret:
        from jax.experimental.pallas import triton

        options = {"compiler_params": triton.CompilerParams(launch.warps, launch.stages)}
    shapes = {name: jax.ShapeDtypeStruct(*kind) for name, kind in results.items()}
    grid = (blocks * heads * batch,)
    return pl.pallas_call(kernel, shapes, grid=grid, name=f"flash_{name}", **options)(arrays)  # type: ignore[no-any-return]


def forward(operands: Operands, pattern: Pattern, interpret: bool = False) -> Attended:
    arrays, (_, _, length, _) = _arrays(operands, pattern), operands.query.shape
    batch, padded, heads, _ = arrays["query"].shape
    output = (batch, padded, heads, arrays["value"].shape[3]), operands.query.dtype
    row = (batch, heads, padded), jnp.float32
    results = {"output": output, "peak": row, "total": row}
    found = _launch("attend", arrays, results, pattern, interpret)
    return Attended(
        found["output"][:, :length, :, : operands.value.shape[3]].swapaxes(1, 2),
        found["peak"][..., :length],
        found["total"][..., :length],
    )


def backward(
    operands: Operands,
    pattern: Pattern,
    result: Attended,
    cotangent: Array,
    interpret: bool = False,
) -> Any:
    arrays = _arrays(operands, pattern) | {"cotangent": _vectors(cotangent)}
    peak = result.peak
    if "bias" in arrays:  # A peak near the lowest number would swallow the logarithm.
        arrays["share"] = _padded(1 / result.total, 2)
    else:
        peak = (peak + jnp.log(result.total)) * np.float32(math.log2(math.e))
    arrays["peak"] = _padded(peak, 2, np.inf)
    query, heads = arrays["query"], operands.query.shape[1]
    launch = functools.partial(_launch, pattern=pattern, interpret=interpret)

    results = {"of_query": (query.shape, query.dtype), "drift": (arrays["peak"].shape, peak.dtype)}
    found = launch("pull_queries", arrays | {"output": _vectors(result.output)}, results)
    results = {
        f"of_{name}": ((*arrays[name].shape[:2], heads, arrays[name].shape[3]), query.dtype)
        for name in ("key", "value")
    }
    found |= launch("pull_keys", arrays | {"drift": found["drift"]}, results)

    def summed(x: Array, like: Array) -> Array:
        groups = widen(_like(x, like)).reshape(*like.shape[:2], -1, *like.shape[2:])
        return groups.sum(2).astype(like.dtype)

    return tuple(
        summed(found[f"of_{name}"], getattr(operands, name)) for name in Operands._fields[:3]
    )
