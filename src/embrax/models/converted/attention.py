"""transformers' masks and attention as operators, which reach embrax's kernels and caches."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from embrax import nn
from embrax.interop.runtime.table import torch_rule
from embrax.models.converted.reading import Kept, current_reading
from embrax.models.language import Visibility
from embrax.nn import functional as F


def _lowest(dtype: Any) -> Any:
    return jnp.finfo(dtype).min  # type: ignore[no-untyped-call]


class _MaskSettings(NamedTuple):
    shape: tuple[int, ...]
    is_causal: bool
    window: int | None
    added_as: Any


@jax.tree_util.register_pytree_node_class
class Mask:
    """A mask `(batch, 1, queries, keys)` by its parts. Only other operators get it written out."""

    def __init__(self, padding: Array | None, settings: _MaskSettings) -> None:
        self.padding, self.settings, self.shape = padding, settings, settings.shape

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.padding,), self.settings

    @classmethod
    def tree_unflatten(cls, settings: _MaskSettings, children: Any) -> "Mask":
        return cls(children[0], settings)

    def visible(self) -> Array:
        shape, is_causal, window, _ = self.settings
        behind = jnp.arange(shape[2])[:, None] - jnp.arange(shape[3])[None]
        visible = jnp.broadcast_to((behind >= 0) | (not is_causal), shape)
        visible = visible if window is None else visible & (behind < window)[None, None]
        return visible if self.padding is None else visible & self.padding[:, None, None]

    def written_out(self) -> Array:
        if (dtype := self.settings.added_as) is None:
            return self.visible()
        return jnp.where(self.visible(), 0, _lowest(dtype)).astype(dtype)


@torch_rule("embrax.mask")
def _mask(
    padding: Array | None,
    shape: tuple[int, ...],
    is_causal: bool,
    window: int | None,
    added_as: Any,
    like: Array,
    *,
    is_callers: bool = False,
) -> Mask:
    """`is_callers` says that `padding` is the call's own mask, which may have been left out."""
    is_idle = padding is None or (is_callers and not current_reading().has_padding)
    kept = None if is_idle else jnp.asarray(padding, bool)
    return Mask(kept, _MaskSettings(shape, is_causal, window, added_as))


@dataclasses.dataclass(frozen=True)
class _Scoring:
    """How products of queries and keys become weights. `sinks` are scores of no value."""

    bias: Array | None
    sinks: Array | None
    softcap: float | None
    options: dict[str, Any]

    @property
    def is_usual(self) -> bool:
        return self.bias is None and self.sinks is None and self.softcap is None

    def attend(self, query: Array, key: Array, value: Array, visible: Array | None) -> Array:
        if self.sinks is not None or self.softcap is not None:
            return self._by_definition(query, key, value, visible)
        mask = visible if self.bias is None else _hidden(self.bias, visible)
        return F.scaled_dot_product_attention(
            query, key, value, mask, enable_gqa=True, **self.options
        )

    def _by_definition(self, query: Array, key: Array, value: Array, visible: Any) -> Array:
        """No kernel caps scores or has sinks, so all the scores are held."""

        def product(rows: Array, matrix: Array) -> Array:
            by_group = rows.reshape(*matrix.shape[:2], -1, rows.shape[3])
            return (by_group @ matrix).reshape(*rows.shape[:3], -1)

        scale = self.options["scale"] or query.shape[3] ** -0.5
        scores = product(query, key.mT).astype(jnp.promote_types(query.dtype, "float32")) * scale
        if self.softcap is not None:
            scores = jnp.tanh(scores / self.softcap) * self.softcap
        scores = scores if self.bias is None else scores + self.bias
        if visible is not None:
            scores = jnp.where(visible, scores, _lowest(scores.dtype))
        total = jax.nn.logsumexp(scores, 3, keepdims=True)
        if self.sinks is not None:
            total = jnp.logaddexp(total, self.sinks.reshape(1, -1, 1, 1))
        weights = jnp.exp(scores - total)
        if rate := self.options["dropout_p"]:
            weights = F.dropout(weights, rate, rng=self.options["rng"])
        return product(weights.astype(value.dtype), value)


def _hidden(bias: Array, visible: Array | None) -> Array:
    return bias if visible is None else jnp.where(visible, bias, -jnp.inf)


@torch_rule("embrax.attention", random=True)
def _attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Any,
    bias: Any,
    sinks: Array | None,
    scale: float | None,
    softcap: float | None,
    dropout: float,
    is_causal: bool,
    *,
    rng: Callable[[], Array],
) -> Array:
    """`is_causal` holds where there is no mask."""
    bias = bias.written_out() if isinstance(bias, Mask) else bias
    if mask is None:
        shape = query.shape[0], 1, query.shape[2], key.shape[2]
        mask = Mask(None, _MaskSettings(shape, is_causal, None, None))
    elif not isinstance(mask, Mask) and mask.dtype != bool:
        mask, bias = None, mask if bias is None else bias + mask
    options = {"scale": scale, "dropout_p": dropout, "rng": rng() if dropout else None}
    scoring = _Scoring(bias, sinks, softcap, options)
    if isinstance(mask, Mask) and mask.settings.is_causal:
        return _to_earlier_tokens(query, key, value, mask, scoring)
    reading = current_reading()
    if (held := reading.take()) is not None:
        key, value = held.of_encoder
    reading.keep(Kept(of_encoder=(key, value) if held is None else None))
    if isinstance(mask, Mask):
        mask = None if mask.padding is None else mask.padding[:, None, None]
    return scoring.attend(query, key, value, mask)


def _to_earlier_tokens(
    query: Array, key: Array, value: Array, mask: Mask, scoring: _Scoring
) -> Array:
    reading, window = current_reading(), mask.settings.window
    if (held := reading.take()) is not None:
        cache, given = held.of_tokens, (key, value, reading.mask)
        if scoring.is_usual:
            output, cache = cache.attend(query, *given, window=window, **scoring.options)
        else:
            cache = cache.extended(*given)
            visible = cache.visible(query.shape[2], window)[:, None]
            output = scoring.attend(query, cache.keys, cache.values, visible)
        reading.keep(Kept(cache))
        return output  # type: ignore[no-any-return]
    if reading.kept is not None:
        reading.keep(Kept(nn.KVCache(key, value, key[:, 0, :, 0] > 0, jnp.zeros((), jnp.int32))))
    if scoring.is_usual and query.shape[2] == key.shape[2]:
        visibility = Visibility(mask.padding, reading.documents)
        return visibility.attend(query, key, value, None, window=window, **scoring.options)[0]
    visible = mask.visible()
    if window is not None and mask.padding is not None:  # A window counts tokens, as in a cache.
        every = nn.KVCache(key, value, mask.padding, jnp.int32(key.shape[2]))
        visible = every.visible(query.shape[2], window)[:, None]
    if (documents := reading.documents) is not None:
        visible &= documents[:, None, :, None] == documents[:, None, None]
    return scoring.attend(query, key, value, visible)
