"""Writing a model's folder: its settings, and its weights in shards."""

import collections
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import embrax as ex
from embrax.core.node import layout_of, ties
from embrax.core.paths import matches
from embrax.core.processes import on_first_process
from embrax.records.atomic import as_path, replacing

_INDEX = "model.safetensors.index.json"
_HARMLESS = "config", "remat", "pooler", "p", "dropout", "num_embeddings", "out_features"
_OURS = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|generation_config\.json"


def write_json(file: Path, content: Mapping[str, Any]) -> None:
    def write() -> None:
        with replacing(file) as stream:
            stream.write(json.dumps(content, indent=2, default=dict).encode() + b"\n")

    on_first_process(f"writing {file.name}", write)


def as_folder(folder: str | os.PathLike[str]) -> Path:
    path = as_path(folder)
    if path.exists() and not path.is_dir():
        raise ex.ConfigError(f"{path} is a file. Name a folder, which need not exist yet.")
    return path


def _bytes_in(size: int | str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])(I?))?B?", str(size).upper())
    if not found or not float(found[1]):
        raise ex.ConfigError(f"max_shard_size is bytes or such as '5GB', but got {size!r}.")
    return float(float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " "))


def _require_described(model: ex.Module, described: ex.Module) -> None:
    """A `config.json` cannot tell of every edit, and transformers would build it unedited."""

    def outline(whole: ex.Module) -> dict[str, Any]:
        found: dict[str, Any] = {path: x.shape for path, x in ex.params(whole).items()}
        for path, layer in ex.modules(whole).items():
            settings = {k: x for k, x in layout_of(layer).statics.items() if k not in _HARMLESS}
            found[path] = f"{type(layer).__name__} with {settings}" if path else None
        return found

    mine, theirs = outline(model), outline(described)
    # transformers does without a pooler, and a bias under two names loads as one.
    paths = (x for x in (*mine, *theirs) if not re.search(r"\bpooler\b|decoder\.bias$", x))
    for path in (x for x in paths if mine.get(x) != theirs.get(x)):
        raise ex.ConfigError(
            f"transformers could not rebuild this model: {path} is {mine.get(path, 'nothing')}, "
            f"but its config gives {theirs.get(path, 'nothing')}. Use ex.save(model, path)."
        )


def write_model(
    model: ex.Module,
    described: ex.Module,
    writing: Any,
    folder: str | os.PathLike[str],
    max_shard_size: int | str,
) -> None:
    path, limit = as_folder(folder), _bytes_in(max_shard_size)
    _require_described(model, described)
    record = ex.to_record(model)
    aliases = ties(model) if writing.config.get("tie_word_embeddings") else {}
    shards: list[dict[str, Any]] = [{}]
    flipped, filled, sizes = set(), 0, collections.Counter[str]()
    for name in (name for name in record if name not in aliases):
        key, array = name, record[name]
        for rule, new in writing.rename.items():
            key = re.sub(rule, new, key)
        if any(matches(name, pattern) for pattern in writing.transpose):
            flipped.add(key)
        if shards[-1] and filled + array.nbytes > limit:
            shards.append({})
            filled = 0
        shards[-1][key], filled = array, filled + array.nbytes
        sizes[array.dtype.name] += array.nbytes

    names = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    files = dict(zip(names if len(shards) > 1 else ["model.safetensors"], shards, strict=True))
    for name, shard in files.items():
        ex.save(shard, path / name, transpose=[key for key in shard if key in flipped])
    dtype = sizes.most_common(1)[0][0]
    texts = {"config.json": writing.config | {"dtype": dtype, "torch_dtype": dtype}}
    if writing.generation_config is not None:
        texts["generation_config.json"] = writing.generation_config
    if len(shards) > 1:
        places = {key: name for name, shard in files.items() for key in shard}
        texts[_INDEX] = {"metadata": {"total_size": sizes.total()}, "weight_map": places}
    for name, content in texts.items():
        write_json(path / name, content)

    def remove_older() -> None:
        for file in path.iterdir():
            if re.fullmatch(_OURS, file.name) and file.name not in {*files, *texts}:
                file.unlink()

    on_first_process("removing older shards", remove_older)
