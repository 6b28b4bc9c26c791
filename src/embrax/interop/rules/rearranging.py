"""Joining, repeating, flipping and padding arrays, and cutting out their triangles."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import block_diag

from embrax.interop.rules.operands import (
    Function,
    Ints,
    Operand,
    axes_of,
    cast,
    held,
    invalid,
    is_number,
    known,
)
from embrax.interop.runtime.table import Unsupported, aten_rules, torch_rule
from embrax.nn import functional as F
from embrax.nn.functional.padding import pad_axes


def _joining(function: Function) -> Function:
    """Here a 0-d array widens the others like any array."""

    def rule(arrays: Sequence[Array], *args: Any) -> Any:
        dtype = held(jnp.result_type(*(x.dtype for x in arrays)))
        return function([x.astype(dtype) for x in arrays], *args)

    return rule


def _concatenate(arrays: Sequence[Array], dim: int) -> Array:
    """PyTorch skips an empty vector, whatever the shape of the others."""
    kept = [x for x in arrays if x.shape != (0,)]
    return jnp.concatenate(kept, dim) if kept else arrays[0]


def _cartesian_product(vectors: Sequence[Array]) -> Array:
    grids = [grid.ravel() for grid in jnp.meshgrid(*vectors, indexing="ij")]
    return jnp.stack(grids, 1) if len(grids) > 1 else grids[0]


aten_rules(
    {
        "block_diag": lambda xs: block_diag(*xs),
        "cartesian_prod": _cartesian_product,
        "cat concat concatenate": _concatenate,
        "column_stack": jnp.column_stack,
        "dstack": jnp.dstack,
        "hstack": jnp.hstack,
        "stack": jnp.stack,
        "vstack row_stack": jnp.vstack,
    },
    _joining,
)


@torch_rule("aten.repeat_interleave.self_int", "aten.repeat_interleave.self_Tensor")
def _repeat_each(x: Array, repeats: Operand, dim: int | None, output_size: int | None) -> Array:
    if is_number(repeats):
        return jnp.repeat(x, repeats, dim)
    if output_size is None:
        raise Unsupported(
            "With a tensor of repeats, the size of the result depends on data. Pass output_size."
        )
    repeats = jnp.broadcast_to(repeats, x.size if dim is None else x.shape[dim])
    result = jnp.repeat(x, repeats, dim, total_repeat_length=known(output_size, "output_size"))
    return jnp.where(repeats.sum() == output_size, result, invalid(x.dtype))


@torch_rule("aten.repeat_interleave.Tensor")
def _repeat_places(repeats: Array, output_size: int | None) -> Array:
    return _repeat_each(jnp.arange(len(repeats), dtype=repeats.dtype), repeats, 0, output_size)


@torch_rule("aten.diag_embed")
def embed_diagonal(x: Array, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Array:
    size = x.shape[-1] + abs(offset)
    rows = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(max(-offset, 0), max(offset, 0))])
    matrices = jnp.where(jnp.eye(size, k=offset, dtype=bool), rows[..., None], cast(0, x.dtype))
    return jnp.moveaxis(matrices, (-2, -1), (dim1, dim2))


@torch_rule("aten.pad")
def _pad(x: Array, amounts: Ints, mode: str, value: Operand = None) -> Array:
    amounts = tuple(known(n, "The amount of padding") for n in amounts)
    if mode != "constant":
        return F.pad(x, amounts, mode)
    axes = tuple(x.ndim - 1 - i for i in range(len(amounts) // 2))
    fill: Any = cast(0 if value is None else value, x.dtype)
    return pad_axes(x, axes, tuple(zip(amounts[::2], amounts[1::2], strict=True)), mode, fill)


def _shuffle_channels(x: Array, groups: int) -> Array:
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    return grouped.swapaxes(1, 2).reshape(x.shape)


@torch_rule("aten.pad_sequence")
def _pad_sequences(arrays: Sequence[Array], batch_first: bool, value: float, side: str) -> Array:
    longest = max(map(len, arrays))
    padded = []
    for x in arrays:
        amounts = (longest - len(x), 0) if side == "left" else (0, longest - len(x))
        padded.append(_pad(x, (0, 0) * (x.ndim - 1) + amounts, "constant", value))
    return jnp.stack(padded, 0 if batch_first else 1)


@torch_rule("aten.combinations")
def _combinations(x: Array, count: int, with_replacement: bool) -> Array:
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    places = np.array(list(choose(range(len(x)), count)), np.int32)
    return x[places.reshape(-1, count)] if count else x[:0]


def _grids(vectors: Sequence[Array], indexing: str = "ij") -> tuple[Array, ...]:
    return tuple(jnp.meshgrid(*map(jnp.ravel, vectors), indexing=indexing))


aten_rules(
    {
        "channel_shuffle": _shuffle_channels,
        "constant_pad_nd": lambda x, amounts, value: _pad(x, amounts, "constant", value),
        "diag": jnp.diag,
        "diagflat": lambda x, offset: embed_diagonal(x.ravel(), offset),
        "flip": lambda x, dims: lax.rev(x, axes_of(x, dims)) if dims else x,
        "fliplr": jnp.fliplr,
        "flipud": jnp.flipud,
        "meshgrid": _grids,
        "pixel_shuffle": F.pixel_shuffle,
        "pixel_unshuffle": F.pixel_unshuffle,
        "reflection_pad1d reflection_pad2d reflection_pad3d": lambda x, n: _pad(x, n, "reflect"),
        "repeat tile": lambda x, times: jnp.tile(x, [known(n, "A repeat") for n in times]),
        "replication_pad1d replication_pad2d replication_pad3d": lambda x, amounts: _pad(
            x, amounts, "replicate"
        ),
        "roll": lambda x, shifts, dims: jnp.roll(x, shifts, dims or None) if x.size > 1 else x,
        "rot90": jnp.rot90,
        "tril": lambda x, k: jnp.tril(x, int(np.clip(k, -(2**30), 2**30))),
        "triu": lambda x, k: jnp.triu(x, int(np.clip(k, -(2**30), 2**30))),
    }
)
