"""Complex numbers and Fourier transforms."""

import functools
import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from embrax.core.arrays import widen
from embrax.interop.rules.operands import DType, Function, Ints, held
from embrax.interop.rules.views import windows
from embrax.interop.runtime.table import Unsupported, aten_rules, torch_rule
from embrax.nn import functional as F

_OPPOSITE = {None: "forward", "backward": "forward", "forward": "backward", "ortho": "ortho"}


def _complex(real: Array, imaginary: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(widen(real), widen(imaginary)))


aten_rules(
    {
        "complex": _complex,
        "conj _conj conj_physical _conj_physical": lambda x: x.conj(),
        "imag": jnp.imag,
        "polar": lambda r, angle: _complex(r * jnp.cos(angle), r * jnp.sin(angle)),
        "real": jnp.real,
        "resolve_conj resolve_neg": lambda x: x,
        "view_as_complex": lambda x: _complex(x[..., 0], x[..., 1]),
        "view_as_real": lambda x: jnp.stack([x.real, x.imag], -1),
    }
)


def _transform(kind: str, x: Array, sizes: Ints | None, dims: Ints | None, norm: Any) -> Array:
    """One axis at a time, since XLA transforms at most three at once."""
    if kind in ("hfft", "ihfft"):
        norm = _OPPOSITE[norm]
        if kind == "hfft":
            return _transform("irfft", x.conj(), sizes, dims, norm)
        return _transform("rfft", x, sizes, dims, norm).conj()
    dims = tuple(range(-len(sizes or x.shape), 0)) if dims is None else dims
    lengths = [x.shape[dim] if n == -1 else n for n, dim in zip(sizes or (), dims, strict=False)]
    steps: list[tuple[int | None, int]] = list(itertools.zip_longest(lengths, dims))
    x = widen(x)
    if kind == "rfft":
        x = jnp.fft.rfft(x, *steps.pop(), norm)
    last = steps.pop() if kind == "irfft" else None
    for step in steps:
        x = (jnp.fft.ifft if kind.startswith("i") else jnp.fft.fft)(x, *step, norm)
    if last is None:
        return x
    return jnp.fft.irfft(x, None if sizes and sizes[-1] == -1 else last[0], last[1], norm)


def _along_one_axis(kind: str, x: Array, size: int | None, dim: int, norm: str | None) -> Array:
    return _transform(kind, x, None if size is None else (size,), (dim,), norm)


for _kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    aten_rules(
        {
            f"fft_{_kind}": functools.partial(_along_one_axis, _kind),
            f"fft_{_kind}2 fft_{_kind}n": functools.partial(_transform, _kind),
        }
    )


def _frequencies(function: Function) -> Function:
    def rule(n: int, d: float, dtype: DType | None) -> Array:
        return jnp.asarray(function(n, d), held(dtype))

    return rule


aten_rules({"fft_fftfreq": np.fft.fftfreq, "fft_rfftfreq": np.fft.rfftfreq}, _frequencies)
aten_rules({"fft_fftshift": jnp.fft.fftshift, "fft_ifftshift": jnp.fft.ifftshift})


def _centred(window: Array | None, length: int | None, size: int) -> Array:
    window = jnp.ones(length or size, np.float32) if window is None else window
    missing = size - len(window)
    return jnp.pad(window, (missing // 2, missing - missing // 2))


@torch_rule("aten.stft.default")
def _stft(
    x: Array,
    size: int,
    hop: int | None,
    length: int | None,
    window: Array | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None,
) -> Array:
    if align_to_window:
        raise Unsupported("align_to_window=True is not supported. Pad the signal instead.")
    frames = widen(windows(x, -1, size, hop or size // 4) * _centred(window, length, size))
    is_real = not jnp.iscomplexobj(frames)
    transform = jnp.fft.rfft if is_real and onesided is not False else jnp.fft.fft
    result = transform(frames, norm="ortho" if normalized else None).mT
    if return_complex or (return_complex is None and not is_real):
        return result
    return jnp.stack([result.real, result.imag], -1)


@torch_rule("aten.stft.center")
def _centred_stft(x: Array, size: int, *settings: Any) -> Array:
    hop, length, window, center, mode, *rest = settings
    x = F.pad(x, (size // 2, size // 2), mode) if center else x
    return _stft(x, size, hop, length, window, *rest)


def _overlap_add(frames: Array, hop: int) -> Array:
    *lead, count, size = frames.shape
    places = hop * np.arange(count)[:, None] + np.arange(size)
    return jnp.zeros((*lead, size + hop * (count - 1)), frames.dtype).at[..., places].add(frames)


@torch_rule("aten.istft")
def _istft(
    x: Array,
    size: int,
    hop: int | None,
    window_length: int | None,
    window: Array | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: int | None,
    return_complex: bool,
) -> Array:
    window, hop = _centred(window, window_length, size), hop or size // 4
    inverse = jnp.fft.ifft if return_complex else jnp.fft.irfft
    frames = inverse(x.mT, size, norm="ortho" if normalized else None) * window
    signal = _overlap_add(frames, hop)
    envelope = _overlap_add(jnp.broadcast_to(window * window, frames.shape[-2:]), hop)
    start = size // 2 * center
    length = len(envelope) - 2 * start if length is None else length
    result = signal[..., start : start + length] / envelope[start : start + length]
    return F.pad(result, (0, length - result.shape[-1]))
