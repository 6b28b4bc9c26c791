"""Tables of learned vectors."""

import functools
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import Placement, as_placement, available_dtype
from embrax.core.checks import require_at_least, require_positive
from embrax.core.edit.edit import freeze as freeze_module
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.lazy import lazy
from embrax.core.module.base import Module, WritesInit
from embrax.core.module.fields import param
from embrax.core.tracing import is_traced
from embrax.nn import init
from embrax.nn.functional.bags import embedding_bag, require_bag_mode
from embrax.nn.functional.embeddings import check_options, embedding
from embrax.nn.functional.operands import as_floating

__all__ = ["Embedding", "EmbeddingBag"]


def _normal_but_one_row(row: int, key: Array, shape: tuple[int, ...], dtype: Any) -> Any:
    table = init.normal()(key, shape, dtype)
    if is_traced(table):
        return table.at[row].set(0)
    values = np.array(table)  # NumPy compiles nothing.
    values[row] = 0
    return values


def _as_table(embeddings: Array) -> Array:
    table = as_floating(embeddings, "embeddings")
    if table.ndim != 2:
        raise ShapeError(f"embeddings must be a matrix, but got shape {table.shape}.")
    return table


class _Table(Module, metaclass=WritesInit):
    weight: Array = param()
    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool
    sparse: bool

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Array | None = None,
        _freeze: bool = False,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if _freeze:
            raise ConfigError(
                "_freeze=True is not supported. Use Embedding.from_pretrained, or ex.freeze."
            )
        self.num_embeddings = require_positive("num_embeddings", num_embeddings)
        self.embedding_dim = require_at_least("embedding_dim", embedding_dim, 0)
        shape = self.num_embeddings, self.embedding_dim
        self.padding_idx = row = check_options(shape[0], padding_idx, max_norm, norm_type, sparse)
        self.max_norm = None if max_norm is None else float(max_norm)
        self.norm_type = float(norm_type)
        self.scale_grad_by_freq, self.sparse = bool(scale_grad_by_freq), False
        if _weight is None:
            draw = init.normal() if row is None else functools.partial(_normal_but_one_row, row)
            self.weight = lazy(shape, draw, dtype, device=device)
            return
        weight = as_floating(_weight, "_weight")
        if weight.shape != shape:
            raise ShapeError(f"_weight must have shape {shape}, but got {weight.shape}.")
        weight = weight if dtype is None else weight.astype(available_dtype(dtype))
        self.weight = weight if device is None else jax.device_put(weight, as_placement(device))


class Embedding(_Table):
    """Looks up a row of `weight` for each index.

    An index out of range is an error, or under `jit` gives a row of NaN. The row `padding_idx`
    starts as zeros and gets no gradient. Rows longer than `max_norm` come out shortened to it.

    Shapes: `(...) -> (..., embedding_dim)`.

    >>> import jax.numpy as jnp
    >>> Embedding.from_pretrained(jnp.array([[1.0, 2.0], [3.0, 4.0]]))(jnp.array([1]))
    Array([[3., 4.]], dtype=float32)
    """

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Array,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        """A layer that holds the matrix `embeddings`, frozen unless `freeze=False`."""
        table = _as_table(embeddings)
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        layer = cls(table.shape[0], table.shape[1], *options, _weight=table)
        return freeze_module(layer) if freeze else layer

    def __call__(self, input: Array) -> Array:
        options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq
        return embedding(input, self.weight, *options, self.sparse)


class EmbeddingBag(_Table):
    """The sum, mean or maximum of the rows of `weight` that each bag of indices names.

    `padding_idx` is left out of every bag, and an empty bag gives zeros.

    Shapes: `(bags, length) -> (bags, embedding_dim)`, or a vector of indices and the `offsets` at
    which its bags start.
    """

    mode: str
    include_last_offset: bool

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Array | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        super().__init__(num_embeddings, embedding_dim, *options, _weight, False, device, dtype)
        self.mode = require_bag_mode(mode, scale_grad_by_freq)
        self.include_last_offset = bool(include_last_offset)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Array,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Self:
        """A layer that holds the matrix `embeddings`, frozen unless `freeze=False`."""
        table = _as_table(embeddings)
        options = max_norm, norm_type, scale_grad_by_freq, mode, sparse
        layer = cls(len(table), table.shape[1], *options, table, include_last_offset, padding_idx)
        return freeze_module(layer) if freeze else layer

    def __call__(
        self, input: Array, offsets: Array | None = None, per_sample_weights: Array | None = None
    ) -> Array:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse
        bags = per_sample_weights, self.include_last_offset, self.padding_idx
        return embedding_bag(input, self.weight, offsets, *options, *bags)
