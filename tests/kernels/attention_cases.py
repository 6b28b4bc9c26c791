"""Mixes of masks for attention, and its definition in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np

from embrax.nn.functional.attention.problem import read_problem

NAMES = (
    "none",
    "causal",
    "window",
    "lengths",
    "causal lengths grouped",
    "keys",
    "causal keys dropout",
    "segments",
    "causal segments window lengths grouped dropout",
    "window lengths",
    "mask",
    "causal mask keys",
    "bias",
    "causal key-bias dropout",
    "cross lengths dropout",
    "cross causal",
    "causal narrow-value",
)


def problem(name, length, size=16, dtype=np.float32, batch=3):
    """Query, key and value, and the options that the words of `name` stand for.

    One example has no keys at all wherever a mask can say so.
    """
    words, rng = name.split(), np.random.default_rng(len(name))
    source = length + 70 * ("cross" in words)
    groups, width = 2 if "grouped" in words else 4, size // 2 if "narrow-value" in words else size
    shapes = (4, length, size), (groups, source, size), (groups, source, width)
    arrays = tuple(rng.normal(size=(batch, *shape)).astype(dtype) for shape in shapes)
    options = {"is_causal": "causal" in words, "enable_gqa": "grouped" in words}
    keys = rng.random((batch, 1, 1, source)) < 0.7
    keys[0, ..., : source // 2], keys[-1] = False, False
    if "window" in words:
        options["window"] = length // 4 + 1
    if "lengths" in words:
        options["lengths"] = np.resize([source // 3, source, 0], batch)
    if "segments" in words:
        options["segment_ids"] = np.sort(rng.integers(-1, 2, (batch, length)))[:, ::-1].copy()
    if "keys" in words:
        options["attn_mask"] = keys
    if "mask" in words:
        mask = rng.random((1, 4, length, source)) < 0.5
        mask[..., 5, :], mask[..., 7] = False, False
        options["attn_mask"] = mask & options.get("attn_mask", True)
    if "bias" in words:
        bias = rng.normal(size=(4, length, source)).astype(np.float32)
        bias[:, 3], bias[..., 9] = -np.inf, -np.inf
        options["attn_mask"] = bias
    if "key-bias" in words:  # As transformers writes padding.
        options["attn_mask"] = np.where(keys, 0, np.finfo(np.float32).min).astype(np.float32)
    if "dropout" in words:
        options |= {"dropout_p": 0.25, "rng": jax.random.key(1)}
    return arrays, options


def read(arrays, options):
    """The operands and the pattern, as a kernel gets them."""
    order = "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa", "rng"
    given = {"dropout_p": 0.0, **options}
    rest = {name: given.get(name) for name in ("lengths", "segment_ids", "window")}
    return read_problem(*arrays, *map(given.get, order), **rest)[:2]


def seen_by(options, length, source):
    """The boolean mask `(N, H, L, S)`, or one that broadcasts to it."""
    i, j = np.arange(length)[:, None], np.arange(source)
    seen = np.ones((1, 1, length, source), bool)
    if options["is_causal"]:
        seen = seen & (j <= i)
    if "window" in options:
        seen = seen & (j <= i) & (j > i - options["window"])
    if "lengths" in options:
        seen = seen & (j < options["lengths"][:, None, None, None])
    if (ids := options.get("segment_ids")) is not None:
        seen = seen & (ids[:, None, :, None] == ids[:, None, None])
    if (mask := options.get("attn_mask")) is not None:
        seen = seen & (mask if mask.dtype == bool else mask > -np.inf)
    return seen


def by_definition(arrays, options, cotangent):
    """The output and the three gradients. Only dropout's draws come from the code under test."""
    query, key, value, cotangent = (np.asarray(x, np.float32) for x in (*arrays, cotangent))
    repeats, scale = query.shape[1] // key.shape[1], query.shape[3] ** -0.5
    key, value = key.repeat(repeats, 1), value.repeat(repeats, 1)
    seen = seen_by(options, query.shape[2], key.shape[2])
    scores = query @ key.mT * np.float32(scale)
    if (mask := options.get("attn_mask")) is not None and mask.dtype != bool:
        scores = scores + mask
    peak = scores.max(-1, keepdims=True, where=seen, initial=np.finfo(np.float32).min)
    weights = np.exp(np.where(seen, scores, -np.inf).astype(np.float64) - peak)
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-30)
    gains = 1
    if "dropout_p" in options:
        pattern = read(arrays, options)[1]
        gains = np.asarray(pattern.kept(pattern.query_words, pattern.key_words)) / 0.75
    slopes = cotangent @ value.mT * gains
    slopes = weights * (slopes - (weights * slopes).sum(-1, keepdims=True)) * scale
    shared = slopes.mT @ query, (weights * gains).mT @ cotangent
    shared = (x.reshape(len(x), -1, repeats, *x.shape[2:]).sum(2) for x in shared)
    return (weights * gains) @ value, slopes @ key, *shared


def spoiled(arrays, options):
    """The arrays with NaN wherever attention must not look."""
    query, key, value = arrays
    seen = seen_by(options, query.shape[2], key.shape[2])
    alive, used = seen.any(3)[..., None], seen.any((1, 2))[:, None, :, None]
    pairs = (query, alive), (key, used), (value, used)
    return tuple(np.where(is_read, x, np.array(np.nan, x.dtype)) for x, is_read in pairs)


def assert_follows_the_definition(attend, arrays, options, tolerance):
    """`attend(*arrays, **options)`, in its output and gradients, relative to their largest."""
    shape = (*arrays[0].shape[:3], arrays[2].shape[3])
    cotangent = np.random.default_rng(0).normal(size=shape).astype(arrays[0].dtype)
    traced = {name: x for name, x in options.items() if hasattr(x, "shape")}

    @jax.jit
    def both(arrays, traced, cotangent):
        output, pull = jax.vjp(lambda *x: attend(*x, **options | traced), *arrays)
        return output, *pull(jnp.asarray(cotangent))

    actual = both(spoiled(arrays, options), traced, cotangent)
    expected = by_definition(arrays, options, cotangent)
    for name, a, b in zip(("output", "query", "key", "value"), actual, expected, strict=True):
        assert a.dtype == arrays[0].dtype
        a = np.asarray(a, np.float64)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max(), err_msg=name)
    dead = ~seen_by(options, arrays[0].shape[2], arrays[1].shape[2]).any(3)
    assert not np.asarray(actual[0], np.float32)[np.broadcast_to(dead, shape[:3])].any()
