"""Telling whether two models have the same weights, up to a cast or quantisation.

Each tensor gets a mark. A cast is exact, so between plain tensors the checksum of one must be
that of a cast of the other. Quantising is not the same on all devices, but it leaves each weight
between known bounds, so there a sample of weights must have bounds that overlap.
"""

import base64
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from embrax.models.hub.adapters.digests import checksums, rows_of
from embrax.models.hub.adapters.names import Tensor
from embrax.nn.functional.quantized import BLOCK, LEVELS
from embrax.records.source import HostArray

Mark: TypeAlias = dict[str, Any]

_ROWS, _SAMPLES = 16, 64
_HALF_ROUNDING = 2.0**-8
_MAGNITUDES = -LEVELS[8::-1]
"""From 0 up to 1. But for the last, each is a level with either sign."""
_EDGES = (_MAGNITUDES[1:] + _MAGNITUDES[:-1]) / 2


class _Codes(NamedTuple):
    """Rows of quantised weights, each of which is `scale * level`."""

    bits: int
    levels: HostArray
    scales: HostArray

    def bounds(self) -> tuple[HostArray, HostArray, HostArray]:
        """Each weight, and the least and the most that it can have been rounded from."""
        values, scales = self.levels * self.scales, abs(self.scales)
        if self.bits == 8:
            return values, values - scales / 2, values + scales / 2
        index = np.searchsorted(_EDGES, abs(self.levels))
        inner = np.r_[-_EDGES[0], _EDGES][index] * scales
        # The outermost level on each side takes all that is beyond it.
        outer = np.where(index < 7, _EDGES[np.minimum(index, 6)] * scales, np.inf)
        # A block has no scale if it is tiny beside the largest of its row.
        tiny = abs(values).max(1, keepdims=True) / 64
        inner, outer = np.where(scales, inner, -tiny), np.where(scales, outer, tiny)
        return values, np.where(values < 0, -outer, inner), np.where(values < 0, -inner, outer)


def is_weight(tensor: Tensor) -> bool:
    """Counters, integers and keys say nothing of a model's weights."""
    is_real = jnp.issubdtype(tensor.leaf.value.dtype, jnp.floating) and not tensor.leaf.saved_as
    return 0 not in tensor.shape and (tensor.is_quantized or bool(is_real))


def fingerprint(tensors: Mapping[str, Tensor]) -> dict[str, Mark]:
    return {name: mark_of(x, x.shape) for name, x in tensors.items() if is_weight(x)}


def mark_of(tensor: Tensor, shape: tuple[int, ...]) -> Mark:
    """`shape` may leave out rows that were added to the tensor."""
    if not tensor.is_quantized:
        return mark_of_array(tensor.leaf.value, shape)
    layer, rows = tensor.layer, _spread(shape[0], _ROWS)
    codes, scale = rows_of(layer.codes, rows), rows_of(layer.scale, rows)
    if layer.bits == 8:
        found = _Codes(8, codes, np.broadcast_to(scale, codes.shape))
    else:
        pairs = codes.astype(np.uint8).reshape(len(rows), -1, BLOCK // 2)
        levels = LEVELS[np.concatenate([pairs & 15, pairs >> 4], 2)].reshape(len(rows), -1)
        scales = np.repeat(scale * rows_of(layer.block_scales, rows), BLOCK, 1)
        found = _Codes(4, levels[:, : shape[1]], scales[:, : shape[1]])
    mark = {"shape": list(shape), "bits": found.bits, "half": _fits_half(scale)}
    return mark | {"sample": _sample(*found.bounds())}


def mark_of_array(array: Any, shape: tuple[int, ...] | None = None) -> Mark:
    mark: Mark = {"shape": list(array.shape if shape is None else shape)}
    if not array.ndim:
        array = np.asarray(array).reshape(1)
    shape = shape or array.shape
    mark["checksums"] = checksums(array, shape)
    rows = rows_of(array, _spread(shape[0], _ROWS))
    is_half = _precision(mark) != "float32"
    with np.errstate(all="ignore"):
        codes = _dequantized_from(rows, is_half) if array.ndim == 2 else None
    # A few values, such as zeros and ones, fit some levels by chance.
    if codes is None or len(np.unique(abs(rows))) < len(rows) + (20 if is_half else 4):
        return mark | {"sample": _sample(rows)}
    return mark | {"bits": codes.bits, "half": is_half, "sample": _sample(*codes.bounds())}


def _spread(size: int, count: int) -> HostArray:
    count = min(size, count)
    return np.arange(count) * size // count


def _sample(*parts: HostArray) -> str:
    size = parts[0].size
    # The small shifts keep the places from all falling in the same few columns.
    places = _spread(size, _SAMPLES)
    places = places + np.arange(len(places)) * 37 % (size // len(places))
    values = np.stack([x.reshape(-1)[places] for x in parts]).astype("<f4")
    return base64.b64encode(values.tobytes()).decode()


def _bounds(mark: Mark) -> HostArray:
    values = np.frombuffer(base64.b64decode(mark["sample"]), "<f4").astype(np.float64)
    return values.reshape(3, -1) if "bits" in mark else np.stack([values] * 3)


def _fits_half(values: HostArray) -> bool:
    with np.errstate(all="ignore"):
        return any((values.astype(x) == values).all() for x in (jax.dtypes.bfloat16, np.float16))


def _precision(mark: Mark) -> str:
    """By value, since weights that were bfloat16 gain nothing from a cast to float32."""
    whole, brain, half = mark["checksums"][:3]
    return "bfloat16" if whole == brain else "float16" if whole == half else "float32"


def _dequantized_from(rows: HostArray, is_half: bool) -> _Codes | None:
    """The codes of plain weights that were once quantised, and so kept that rounding."""
    tolerance = abs(rows) * (2.1 * _HALF_ROUNDING if is_half else 2e-6) + 2.0**-24 * is_half

    def fitted(groups: HostArray, tolerance: HostArray, tops: Any, nearest: Any) -> Any:
        """Tries each of `tops` as the level of a group's largest weight."""
        peak = abs(groups).max(-1, keepdims=True)
        scales = np.where(peak == 0, 0, np.nan)
        for top in tops:
            error = abs(nearest(groups * top / peak) * peak / top - groups)
            scales = np.where((error <= tolerance).all(-1, keepdims=True), peak / top, scales)
        if np.isnan(scales).any():
            return None
        return nearest(groups / np.where(scales, scales, 1)), np.broadcast_to(scales, groups.shape)

    def level(x: HostArray) -> Any:
        return np.sign(x) * _MAGNITUDES[np.searchsorted(_EDGES, abs(x))]

    padding = (0, 0), (0, -rows.shape[1] % BLOCK)
    blocks = [np.pad(x, padding).reshape(len(rows), -1, BLOCK) for x in (rows, tolerance)]
    tops = _MAGNITUDES[:0:-1]
    is_likely = fitted(blocks[0][:, :1], blocks[1][:, :1], tops, level)
    if found := is_likely and fitted(blocks[0], blocks[1], tops, level):
        return _Codes(4, *(x.reshape(len(rows), -1)[:, : rows.shape[1]] for x in found))
    found = fitted(rows, tolerance, (127, 126), np.round)
    return _Codes(8, *found) if found else None


def first_difference(pairs: Mapping[str, tuple[Mark, ...]]) -> str | None:
    """The first name whose two marks cannot be of one tensor."""
    plain = [(a, b) for a, b in pairs.values() if "bits" not in a and "bits" not in b]
    # The plain tensors show whether one of the models was cast before it was quantised.
    is_uncast = all(a["checksums"][0] == b["checksums"][0] for a, b in plain)
    is_uncast = is_uncast and any(np.ptp(_bounds(a)[0]) > 0 for a, _ in plain)
    return next((name for name, (a, b) in pairs.items() if not _agree(a, b, is_uncast)), None)


def _agree(a: Mark, b: Mark, is_uncast: bool) -> bool:
    if "checksums" in a and "checksums" in b:
        if a["checksums"][0] in b["checksums"] or b["checksums"][0] in a["checksums"]:
            return True
        is_plain = "bits" not in a and "bits" not in b
        # Of bfloat16 and float16, neither need be a cast of the other.
        if is_plain and {_precision(a), _precision(b)} != {"bfloat16", "float16"}:
            return False
    (x, x_low, x_high), (y, y_low, y_high) = _bounds(a), _bounds(b)
    is_quantized_alike = "bits" in a and a["bits"] == b.get("bits") and not (a["half"] or b["half"])
    # The same weights get the same codes, but for rare ties that devices break differently.
    if is_uncast and is_quantized_alike and np.isclose(x, y, 1e-5, 0).mean() < 0.75:
        return False
    # Either side may have been cast before it was quantised, and after. In float16 a small scale
    # keeps few digits.
    slack = 3 * _HALF_ROUNDING * np.maximum(abs(x), abs(y)) + 128 * 2.0**-24
    return not ((x_low > y_high + slack) | (y_low > x_high + slack)).any()
