"""Multi-head attention: projections, masks and heads around scaled dot-product attention."""

import functools

import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import as_array, widen
from embrax.core.checks import require_positive
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.numerics.precision import for_sums, stretched
from embrax.nn.functional.affine import linear
from embrax.nn.functional.attention.dot_product import attend
from embrax.nn.functional.attention.problem import as_mask, read_problem


def multi_head_attention_forward(
    query: Array,
    key: Array,
    value: Array,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Array | None,
    in_proj_bias: Array | None,
    bias_k: Array | None,
    bias_v: Array | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Array | None,
    out_proj_bias: Array | None,
    training: bool = True,
    key_padding_mask: Array | None = None,
    need_weights: bool = True,
    attn_mask: Array | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Array | None = None,
    k_proj_weight: Array | None = None,
    v_proj_weight: Array | None = None,
    static_k: Array | None = None,
    static_v: Array | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
    *,
    batch_first: bool = False,
    rng: Array | None = None,
) -> tuple[Array, Array | None]:
    """The mathematics of `nn.MultiheadAttention`, which gives the shapes and the masks.

    `static_k` and `static_v`, of shape `(N * num_heads, S, head_dim)`, replace the projected key
    and value. With `out_proj_weight=None` the output projection is left to the caller.
    """
    embed, size = embed_dim_to_check, head_size(embed_dim_to_check, num_heads)
    if use_separate_proj_weight:
        weights = [q_proj_weight, k_proj_weight, v_proj_weight]
        matrices = [
            _tensor(w, f"{n}_proj_weight", embed, -1) for n, w in zip("qkv", weights, strict=True)
        ]
    else:
        in_proj_weight = _tensor(in_proj_weight, "in_proj_weight", 3 * embed, embed)
        matrices = jnp.split(in_proj_weight, 3)
    if (bias_k is None) != (bias_v is None):
        raise ConfigError("bias_k and bias_v go together, but only one was given.")
    if bias_k is not None and not (static_k is None and static_v is None):
        raise ConfigError("bias_k and bias_v cannot be added to static_k or static_v.")
    if out_proj_weight is None and out_proj_bias is not None:
        raise ConfigError("out_proj_bias was given without out_proj_weight.")

    is_packed = query is key is value and not use_separate_proj_weight
    inputs = [as_array(query, "query"), as_array(key, "key"), as_array(value, "value")]
    is_batched = inputs[0].ndim == 3
    inputs = _batch_major(inputs, [embed, *(w.shape[1] for w in matrices[1:])], batch_first)
    batch, length, _ = inputs[0].shape
    static = [
        None if x is None else _tensor(x, name, batch * num_heads, -1, size)
        for name, x in (("static_k", static_k), ("static_v", static_v))
    ]
    source, values = ((inputs[1] if x is None else x).shape[1] for x in static)
    if source != values:
        raise ShapeError(f"There must be as many keys as values, but got {source} and {values}.")
    mask = _merge_masks(attn_mask, key_padding_mask, (batch, num_heads, length, source), is_batched)
    if mask is not None and source == inputs[1].shape[1]:
        inputs = _clear_inputs(inputs, _hides(mask).all((1, 2))[..., None])

    bias = None if in_proj_bias is None else _tensor(in_proj_bias, "in_proj_bias", 3 * embed)
    if is_packed and in_proj_weight is not None:
        projected = jnp.split(linear(inputs[0], in_proj_weight, bias), 3, axis=-1)
    else:
        biases = [None] * 3 if bias is None else jnp.split(bias, 3)
        projected = list(map(linear, inputs, matrices, biases))
    q, k, v = (x.reshape(*x.shape[:2], num_heads, size).swapaxes(1, 2) for x in projected)
    k, v = (
        x if given is None else given.reshape(batch, num_heads, source, size)
        for x, given in zip((k, v), static, strict=True)
    )
    if bias_k is not None:
        k = _append(k, _tensor(bias_k, "bias_k", 1, 1, embed))
        v = _append(v, _tensor(bias_v, "bias_v", 1, 1, embed))
    if add_zero_attn:
        k, v = (_append(x, jnp.zeros(embed, x.dtype)) for x in (k, v))
    if added := k.shape[2] - source:  # Every query sees the added keys, causal or not.
        if is_causal:
            causal = ~jnp.tri(length, source, dtype=bool)[None, None]
            mask, is_causal = causal if mask is None else _union(mask, causal), False
        mask = None if mask is None else jnp.pad(mask, [(0, 0)] * 3 + [(0, added)])

    if mask is not None and mask.dtype == bool:
        mask = ~mask
    dropout_p = dropout_p if training else 0.0
    operands, pattern, _ = read_problem(q, k, v, mask, dropout_p, is_causal, None, False, rng)
    output, attention = attend(operands, pattern, bool(need_weights))
    if attention is not None:
        attention = for_sums(attention)
        attention = attention.mean(1) if average_attn_weights else attention
        attention = attention if is_batched else attention[0]
    output = output.swapaxes(1, 2).reshape(batch, length, embed)
    output = output[0] if not is_batched else output if batch_first else output.swapaxes(0, 1)
    if out_proj_weight is not None:
        output = linear(output, out_proj_weight, out_proj_bias)
    return output, attention


def head_size(embed_dim: int, num_heads: int) -> int:
    if require_positive("embed_dim", embed_dim) % require_positive("num_heads", num_heads):
        raise ConfigError(
            f"embed_dim must be a multiple of num_heads, but got {embed_dim} and {num_heads}."
        )
    return int(embed_dim // num_heads)


def clear_padding(input: Array, mask: Array | None, name: str, batch_first: bool) -> Array:
    """A sequence with zeros for the NaN and infinite values at its padded positions."""
    input = as_array(input)
    if mask is None or input.ndim not in (2, 3):
        return input
    flip = input.ndim == 3 and not batch_first
    padded = _hides(_padding_mask(mask, name, input.shape[1::-1] if flip else input.shape[:-1]))
    return jnp.where((padded.T if flip else padded)[..., None] & ~jnp.isfinite(input), 0, input)


def _tensor(value: Array | None, name: str, *shape: int) -> Array:
    """`value` as an array of the given shape, in which -1 stands for any size."""
    wanted = str(shape).replace("-1", "any")
    if value is None:
        raise ConfigError(f"{name} must be an array of shape {wanted}, but got None.")
    array = as_array(value, name)
    sizes = zip(shape, array.shape, strict=False)
    if array.ndim != len(shape) or any(size not in (-1, given) for size, given in sizes):
        raise ShapeError(f"{name} must have shape {wanted}, but got {array.shape}.")
    return array


def _batch_major(inputs: list[Array], features: list[int], batch_first: bool) -> list[Array]:
    """Checks query, key and value, and gives each as `(batch, position, feature)`."""
    if {x.ndim for x in inputs} in ({2}, {3}):
        moved = [x[None] if x.ndim == 2 else x if batch_first else x.swapaxes(0, 1) for x in inputs]
        query, key, value = (x.shape for x in moved)
        if query[0] == key[0] and key[:2] == value[:2] and [query[2], key[2], value[2]] == features:
            return moved
    layout = "(N, {}, {})" if batch_first else "({}, N, {})"
    raise ShapeError(
        f"query, key and value must be {', '.join(map(layout.format, 'LSS', features))} with "
        f"batch_first={batch_first}, or all without N, "
        f"but got {', '.join(str(x.shape) for x in inputs)}."
    )


def _padding_mask(mask: Array, name: str, shape: tuple[int, ...]) -> Array:
    return _tensor(as_mask(mask, name), name, *shape)


def _merge_masks(
    mask: Array | None, padding: Array | None, shape: tuple[int, int, int, int], is_batched: bool
) -> Array | None:
    """One mask of rank 4 that broadcasts to `shape`: true where it hides, or additive."""
    batch, heads, length, source = shape
    masks = []
    if mask is not None:
        mask = as_mask(mask, "attn_mask")
        shapes = (length, source), (batch * heads, length, source)
        if mask.shape not in shapes:
            raise ShapeError(
                f"attn_mask must have shape {shapes[0]} or {shapes[1]}, but got {mask.shape}."
            )
        masks.append(mask[None, None] if mask.ndim == 2 else mask.reshape(shape))
    if padding is not None:
        wanted = (batch, source) if is_batched else (source,)
        padding = _padding_mask(padding, "key_padding_mask", wanted)
        masks.append(padding.reshape(batch, 1, 1, source))
    return functools.reduce(_union, masks) if masks else None


def _union(first: Array, second: Array) -> Array:
    if first.dtype == bool:
        return first | second if second.dtype == bool else jnp.where(first, -jnp.inf, second)
    return _union(second, first) if second.dtype == bool else widen(first) + widen(second)


def _hides(mask: Array) -> Array:
    return mask if mask.dtype == bool else mask == -jnp.inf


def _clear_inputs(inputs: list[Array], padded: Array) -> list[Array]:
    """Keeps NaN and infinity in the padding out of the projections' gradients."""
    query, key, value = inputs
    bad_key, bad_value = padded & ~jnp.isfinite(key), padded & ~jnp.isfinite(value)
    if query.shape == key.shape:  # In self-attention the padded keys are queries too.
        query = jnp.where(bad_key & ~jnp.isfinite(query), 0, query)
    return [query, jnp.where(bad_key, 0, key), jnp.where(bad_value, 0, value)]


def _append(heads: Array, row: Array) -> Array:
    """Adds one position, the same for the whole batch, to `(N, H, S, head_dim)`."""
    batch, count, _, size = heads.shape
    row = stretched(row.reshape(1, count, 1, size), jnp.zeros((batch, count, 1, size), heads.dtype))
    row = jnp.broadcast_to(row, (batch, count, 1, size))
    return jnp.concatenate([heads, row], axis=2)
