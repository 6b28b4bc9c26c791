"""A model as the `config.json` and the shards of weights that transformers reads."""

import collections
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

import embrax as ex
from embrax import nn
from embrax.core.node import layout_of, ties
from embrax.core.paths import matches
from embrax.models.hub.adapters.names import setting_of
from embrax.models.hub.companions import came_with_generation_file, companions_to_write
from embrax.models.hub.folder import MODEL, Weights, json_bytes, write_folder
from embrax.models.hub.format import Writing
from embrax.models.hub.source import Pretrained
from embrax.records.save import as_stored_dtype

_HARMLESS = "config", "remat", "pooler", "p", "dropout", "num_embeddings", "out_features"


def save_model(
    model: Any, folder: str | os.PathLike[str], max_shard_size: int | str, dtype: DTypeLike | None
) -> None:
    model = with_plain_layers(model)
    writing = model.hub_format.writing(model)
    described = model.hub_format.build(type(model), Pretrained.of(writing.config), None, {})
    companions = companions_to_write(model.config, writing.config)
    generation = writing.generation_config
    is_implied = generation == getattr(described, "generation_config", None)
    if generation and is_implied and not came_with_generation_file(model.config):
        # It only repeats config.json, so a file of the user's keeps its place.
        companions.append({"generation_config.json": json_bytes(generation)})
        writing = writing._replace(generation_config=None)
    require_described(outline_of(model), outline_of(described))
    write_model(model, writing, folder, max_shard_size, dtype, companions)


def with_plain_layers(model: Any) -> Any:
    """Half precision would round away most of a small adapter, and round a code's value again."""
    layers = ex.modules(model)
    scales = {f"{k}.scale": x.scale for k, x in layers.items() if isinstance(x, nn.QuantizedLinear)}
    wide = jnp.result_type(jnp.float32, *(x.dtype for x in ex.params(model).values()))
    if scales and ex.is_initialized(model):
        model = ex.replace(model, {path: x.astype(wide) for path, x in scales.items()})
    if any(isinstance(x, nn.LoRA) for x in layers.values()):
        model = nn.merge_lora(model, dtype=wide)
    return nn.dequantize(model)


def _bytes_in(size: int | str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])(I?))?B?", str(size).upper())
    if not found or not float(found[1]):
        raise ex.ConfigError(f"max_shard_size is bytes or such as '5GB', but got {size!r}.")
    return float(float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " "))


def outline_of(model: ex.Module) -> dict[str, Any]:
    """By path, the shape of each parameter, and the class and settings of each layer."""
    found: dict[str, Any] = {path: x.shape for path, x in ex.params(model).items()}
    for path, layer in ex.modules(model).items():
        settings = {k: x for k, x in layout_of(layer).statics.items() if k not in _HARMLESS}
        found[path] = f"{type(layer).__name__} with {settings}" if path else None
    return found


def require_described(mine: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    """A `config.json` cannot tell of every edit, and transformers would build it unedited."""
    # transformers does without a pooler, and a bias under two names loads as one.
    paths = (x for x in (*mine, *theirs) if not re.search(r"\bpooler\b|decoder\.bias$", x))
    for path in (x for x in paths if mine.get(x) != theirs.get(x)):
        raise ex.ConfigError(
            f"transformers could not rebuild this model: {path} is {mine.get(path, 'nothing')}, "
            f"but its config gives {theirs.get(path, 'nothing')}. Use ex.save(model, path)."
        )


def write_model(
    model: ex.Module,
    writing: Writing,
    folder: str | os.PathLike[str],
    max_shard_size: int | str,
    dtype: DTypeLike | None = None,
    companions: Sequence[Mapping[str, bytes]] = (),
) -> None:
    limit, floats = _bytes_in(max_shard_size), as_stored_dtype(dtype)
    record = ex.to_record(model)
    aliases = ties(model) if writing.config.get("tie_word_embeddings") else {}
    shards: list[dict[str, Any]] = [{}]
    flipped, filled, sizes = set(), 0, collections.Counter[Any]()
    for name in record:
        if (key := writing.keys.get(name, None if name in aliases else name)) is None:
            continue
        array = record[name]
        for rule, new in writing.rename.items():
            key = re.sub(rule, new, key)
        if any(matches(name, pattern) for pattern in writing.transpose):
            flipped.add(key)
        is_cast = floats is not None and jnp.issubdtype(array.dtype, jnp.floating)
        stored = floats if is_cast else array.dtype
        size = array.size * stored.itemsize
        if shards[-1] and filled + size > limit:
            shards.append({})
            filled = 0
        shards[-1][key], filled = array, filled + size
        sizes[stored] += size
    # transformers casts all weights to the config's dtype, so that must hold each of them.
    widest = jnp.result_type(*(x for x in sizes if jnp.issubdtype(x, jnp.floating))).name
    texts: dict[str, Mapping[str, Any]] = {}
    texts["config.json"] = writing.config | {"dtype": widest, "torch_dtype": widest}
    if writing.generation_config is not None:
        texts["generation_config.json"] = writing.generation_config
    names = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    files = dict(zip(names if len(shards) > 1 else ["model.safetensors"], shards, strict=True))
    if len(shards) > 1:
        places = {key: name for name, shard in files.items() for key in shard}
        texts[MODEL[1]] = {"metadata": {"total_size": sizes.total()}, "weight_map": places}
    weights = {name: Weights(x, sorted(flipped & x.keys()), floats) for name, x in files.items()}
    vocab_sizes = setting_of(model, "vocab_size"), writing.config.get("vocab_size")
    write_folder(folder, MODEL, weights, texts, companions, vocab_sizes)
