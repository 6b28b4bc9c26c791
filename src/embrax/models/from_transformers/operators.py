"""While a model is traced, transformers' masks, attention and recurrences are single operators.

`models/converted` has their rules.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn import functional as F
from transformers import masking_utils
from transformers.activations import ACT2FN
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_library = torch.library.Library("embrax", "FRAGMENT")


def define(schema: str, shapes: Callable[..., Any]) -> Any:
    """An operator that exists only in traces. `shapes` gives results like its own."""
    name = _library.define(schema)
    torch.library.register_fake(f"embrax::{name}", shapes, lib=_library)
    return getattr(torch.ops.embrax, name)


_mask = define(
    "mask(Tensor? padding, SymInt[] shape, bool is_causal, int? window, ScalarType? added_as, "
    "Tensor like) -> Tensor",
    lambda padding, shape, _, window, dtype, like: like.new_empty(shape, dtype=dtype or torch.bool),
)
_attention = define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? bias, Tensor? sinks, "
    "float? scale, float? softcap, float dropout, bool is_causal) -> Tensor",
    lambda query, key, value, *_: query.new_empty(*query.shape[:3], value.shape[3]),
)
_selective_scan = define(
    "selective_scan(Tensor x, Tensor steps, Tensor rates, Tensor into, Tensor out_of) -> Tensor",
    lambda x, *_: x.new_empty(x.shape, dtype=torch.float32),
)
_delta_rule = define(
    "delta_rule(Tensor query, Tensor key, Tensor value, Tensor log_decay, Tensor rate) -> Tensor",
    lambda query, key, value, *_: value.new_empty(value.shape, dtype=torch.float32),
)
_causal_convolution = define(
    "causal_convolution(Tensor x, Tensor taps, int dilation) -> Tensor",
    lambda x, *_: x.new_empty(x.shape),
)
_UNREAD = "position_ids", "cache_position"
"""The tensors among its keywords that attention is known to do without."""


def _is_same(first: Any, second: Any) -> bool:
    """Whether two closures, as transformers composes its masks of, do the same."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if not hasattr(first, "__code__") or not hasattr(second, "__code__"):
        return type(first) is type(second) is int and first == second
    held = [tuple(x.cell_contents for x in fn.__closure__ or ()) for fn in (first, second)]
    return first.__code__ is second.__code__ and _is_same(*held)


def _as_mask(original: Any, is_added: bool, *args: Any, **named: Any) -> Any:
    function = named.get("mask_function", masking_utils.causal_mask_function)
    padding, window = named.get("attention_mask"), named.get("local_size")
    windowed = window and masking_utils.sliding_window_causal_mask_function(window)
    is_causal = function is masking_utils.causal_mask_function or _is_same(function, windowed)
    is_known = is_causal or function is masking_utils.bidirectional_mask_function
    if args or not is_known or named.get("q_offset") or named.get("kv_offset"):
        return original(*args, **named)
    shape = [named["batch_size"], 1, named["q_length"], named["kv_length"]]
    if padding is not None and (padding.ndim != 2 or padding.shape[1] != shape[3]):
        return original(**named)
    window = window if _is_same(function, windowed) else None
    dtype = named.get("dtype", torch.float32) if is_added else None
    mask = _mask(padding, shape, is_causal, window, dtype, torch.empty(0))
    mask.is_causal_mask = is_causal  # A block with another kind of mask repeats no other.
    return mask


def _as_attention(
    original: Any, module: Any, query: Any, key: Any, value: Any, *args: Any, **named: Any
) -> Any:
    options = dict(zip(["attention_mask"], args, strict=False)) | named
    mask, bias = options.pop("attention_mask", None), options.pop("position_bias", None)
    is_sdpa = original is sdpa_attention_forward
    sinks = None if is_sdpa else options.pop("s_aux", None)
    others = (x for name, x in options.items() if name not in _UNREAD)
    is_usual = len(args) < 2 and query.ndim == 4 and not any(map(torch.is_tensor, others))
    if not is_usual or not isinstance(options.get("scaling") or 0.0, int | float):
        return original(module, query, key, value, *args, **named)
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    dropout = options.get("dropout", 0.0) * (is_sdpa or module.training)
    settings = options.get("scaling"), options.get("softcap"), float(dropout)
    heads = _attention(query, key, value, mask, bias, sinks, *settings, is_sdpa and is_causal)
    return heads.transpose(1, 2).contiguous(), None


def _mamba(
    x: Any,
    dt: Any,
    A: Any,
    B: Any,
    C: Any,
    D: Any = None,
    z: Any = None,
    delta_bias: Any = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Any:
    dt = dt if delta_bias is None else dt + delta_bias.to(dt.dtype)[..., None]
    by_token = [
        y.transpose(1, 2).unsqueeze(2) for y in (x, F.softplus(dt) if delta_softplus else dt, B, C)
    ]
    y = _selective_scan(*by_token[:2], A[None], *by_token[2:]).squeeze(2).transpose(1, 2)
    y = y.to(x.dtype) if D is None else y.to(x.dtype) + x * D[None, :, None]
    return y if z is None else y * F.silu(z)


def _mamba2(
    x: Any,
    dt: Any,
    A: Any,
    B: Any,
    C: Any,
    chunk_size: int,
    D: Any = None,
    dt_bias: Any = None,
    dt_softplus: bool = False,
    dt_limit: Any = (0.0, float("inf")),
    **_: Any,
) -> Any:
    dt = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    into, out_of = (y.repeat_interleave(x.shape[2] // y.shape[2], 2) for y in (B, C))
    y = _selective_scan(x, dt.unsqueeze(3), A[:, None, None], into, out_of)
    return y if D is None else y + D[..., None] * x.float()


def _gated_delta(
    query: Any,
    key: Any,
    value: Any,
    g: Any,
    beta: Any,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> Any:
    def prepared(x: Any) -> Any:
        x = x.float().repeat_interleave(value.shape[2] // x.shape[2], 2)
        return (
            x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt() if use_qk_l2norm_in_kernel else x
        )

    scaled = prepared(query) * query.shape[3] ** -0.5
    decay = g.unsqueeze(3) if g.ndim == 3 else g
    return _delta_rule(scaled, prepared(key), value, decay, beta.unsqueeze(3)).to(query.dtype), None


def _convolution(
    x: Any, weight: Any, bias: Any = None, activation: Any = None, dilation: int = 1, **_: Any
) -> Any:
    y = _causal_convolution(x.to(weight.dtype).transpose(1, 2), weight, dilation)
    y = (y if bias is None else y + bias).transpose(1, 2)
    return (y if activation is None else ACT2FN[activation](y)).to(x.dtype)


_RECURRENCES = {
    "mamba_selective_scan": _mamba,
    "mamba2_chunk_scan": _mamba2,
    "torch_chunk_gated_delta_rule": _gated_delta,
    "chunk_kimi_delta_attention": _gated_delta,
    "causal_conv1d_fn": _convolution,
}
"""By the names under which transformers' files hold them for kernels to replace."""


def files_of(module: Any) -> list[Any]:
    """The Python modules of transformers in which its parts are written."""
    names = {type(part).__module__ for part in module.modules()}
    return [sys.modules[name] for name in sorted(names) if name.startswith("transformers.")]


@contextlib.contextmanager
def as_operators(module: Any) -> Iterator[None]:
    find, masks = ALL_ATTENTION_FUNCTIONS.get_interface, masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    # A model that takes other kernels has an attention that its keywords describe in full.
    flags = "_supports_flash_attn", "_supports_flex_attn", "_supports_attention_backend"
    is_described = any(getattr(module, flag, False) for flag in flags)

    def attention(name: str, default: Any) -> Any:
        found = find(name, default)
        is_known = found is sdpa_attention_forward or is_described
        return functools.partial(_as_attention, found) if is_known else found

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(ALL_ATTENTION_FUNCTIONS, "get_interface", attention))
        for name in ("sdpa", "eager"):
            masks[name] = functools.partial(_as_mask, masks[name], name == "eager")
            stack.callback(masks.__delitem__, name)
        for file in files_of(module):
            for name in vars(file).keys() & _RECURRENCES.keys():
                stack.enter_context(mock.patch.object(file, name, _RECURRENCES[name]))
        yield
