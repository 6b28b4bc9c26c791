"""Opening weights as people have them: a file of any kind, a folder, or a sharded index."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from embrax.core.errors import DamagedError, NewerFormatError, RecordError
from embrax.core.paths import join
from embrax.records.atomic import PathLike
from embrax.records.formats.numpy_and_torch import open_torch, open_zip
from embrax.records.formats.orbax import OrbaxStep, is_orbax_step
from embrax.records.formats.safetensors import (
    MODEL_PREFIX,
    RUN_KEY,
    SAVE_FIELD,
    SAVE_KEY,
    TensorFile,
    open_tensors,
)
from embrax.records.formats.safetensors_header import unique_keys
from embrax.records.formats.sniff import sniff
from embrax.records.source import HostArray, Source
from embrax.records.transaction import finish_interrupted_change

_USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "model.safetensors.index.fp16.json",
)
_SUFFIXES = ((".index.json",), (".safetensors",), (".npz", ".pt", ".pth", ".bin", ".ckpt"))


class _Gathered(Source):
    """Tensors of other sources, under names of its own."""

    def __init__(
        self, label: str, places: Mapping[str, tuple[Source, str]], classes: Mapping[str, str]
    ) -> None:
        self.label, self._places, self.classes = label, places, classes
        self.is_thread_safe = all(source.is_thread_safe for source, _ in places.values())
        self.shapes = {name: source.shapes[key] for name, (source, key) in places.items()}
        self.dtypes = {name: source.dtypes[key] for name, (source, key) in places.items()}
        self.settings = {k: x.settings[key] for k, (x, key) in places.items() if key in x.settings}
        self.unreadable = {
            name: x.unreadable[key] for name, (x, key) in places.items() if key in x.unreadable
        }

    def blocks(self, name: str) -> Iterator[tuple[slice, HostArray]]:
        source, key = self._places[name]
        return source.blocks(key)

    def read(self, name: str) -> HostArray:
        source, key = self._places[name]
        return source.read(key)


def _weights_of_run(file: TensorFile | OrbaxStep, prefix: str | None) -> Source:
    """A training run's model, or another set of weights that its header names, such as an average.

    A set is a list of the prefixes of tensors, in which a later one's replace an earlier one's.
    """

    def places(name: str) -> dict[str, tuple[Source, str]]:
        keys = ((x, key) for x in sets[name] for key in file.shapes if key.startswith(x))
        return {join(name, key.removeprefix(x)): (file, key) for x, key in keys}

    def of_set(name: str, classes: Mapping[str, str]) -> Source:
        weights, state = _Gathered(file.label, places(name), classes), sets[name][0]
        header = run.get("states", {}).get(
            state.removeprefix("states.").removesuffix(".model."), run
        )
        weights.omitted = {join(name, path): x for path, x in header.get("frozen", {}).items()}
        return weights

    run = json.loads(file.metadata[RUN_KEY])
    sets = run.get("sets", {"": [MODEL_PREFIX]})
    if prefix and prefix[:-1] in sets:
        return of_set(prefix[:-1], {})
    if "" in sets:
        return of_set("", file.classes)
    if prefix is not None:
        raise RecordError(
            f"{file.label} holds several models: {', '.join(sets)}. Name one as prefix=."
        )
    return _Gathered(file.label, {k: x for name in sets for k, x in places(name).items()}, {})


@contextlib.contextmanager
def open_run(path: PathLike) -> Iterator[Source]:
    """A training checkpoint in either format, with all its tensors."""
    with contextlib.ExitStack() as stack:
        try:
            source = (
                OrbaxStep(path) if is_orbax_step(path) else stack.enter_context(open_tensors(path))
            )
        except RecordError as error:
            raise error if isinstance(error, NewerFormatError) else DamagedError(error) from None
        yield source


@contextlib.contextmanager
def open_weights(path: Path, prefix: str | None = None) -> Iterator[Source]:
    """Of a file's several sets of weights, the one that `prefix` chooses. `None` gives all."""
    finish_interrupted_change(path if path.is_dir() else path.parent)
    if is_orbax_step(path):
        yield _weights_of_run(OrbaxStep(path), prefix)
        return
    file = _find_in(path) if path.is_dir() else path
    with contextlib.ExitStack() as stack:
        is_index = sniff(file) == "json"
        yield _open_index(file, stack) if is_index else _open_file(file, stack, prefix)


def _find_in(folder: Path) -> Path:
    files = sorted(x for x in folder.iterdir() if not x.is_dir() and not x.name.startswith("."))
    groups = [[x for x in files if x.name.lower() == name] for name in _USUAL_NAMES]
    groups += [[x for x in files if x.name.lower().endswith(ends)] for ends in _SUFFIXES]
    found = next(filter(None, groups), [])
    if len(found) == 1:
        _require_no_rival_shards(found[0])
        return found[0]
    listed = ", ".join(x.name for x in (found or files)[:8]) or "no files"
    if found:
        raise RecordError(
            f"{folder} holds several files of weights ({listed}) and no index of shards. "
            "Name the one to load."
        )
    raise RecordError(
        f"{folder} holds no weights such as model.safetensors; it has {listed}. "
        "Name the file to load."
    )


def _require_no_rival_shards(file: Path) -> None:
    """A writer that leaves older files alone can leave two models in one folder."""
    index = file.with_name(f"{file.name}.index.json")
    shards = set(read_index(index).paths.values()) - {file} if index.is_file() else ()
    if any(shard.exists() for shard in shards):
        raise RecordError(
            f"{file.parent} holds two sets of weights, {file.name} and the shards of {index.name}. "
            "Remove the older one, or give ex.load the name of the one to load."
        )


def _open_file(path: Path, stack: contextlib.ExitStack, prefix: str | None) -> Source:
    kind = sniff(path)
    if kind == "zip":
        return open_zip(path, stack, prefix)
    if kind == "pickle":
        return open_torch(path, prefix)
    file = stack.enter_context(open_tensors(path))
    if RUN_KEY not in file.metadata:
        return file
    return _weights_of_run(file, prefix)


class Index(NamedTuple):
    """Each tensor's shard, and the id of the save, if embrax wrote it."""

    paths: dict[str, Path]
    save_id: str | None


def read_index(index: Path) -> Index:
    try:
        content = json.loads(index.read_bytes(), object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise RecordError(f"{index} is damaged: it is not valid JSON ({error}).") from None
    shards = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(shards, dict) or not all(isinstance(x, str) for x in shards.values()):
        raise RecordError(
            f'{index} is JSON, but not an index of shards: it has no "weight_map" of tensor name '
            f"to file name. It starts with {json.dumps(content)[:80]}. Name the weights instead."
        )
    paths = {}
    for shard in dict.fromkeys(shards.values()):
        # Only the name is judged: the files of a Hugging Face cache are links out of their folder.
        name = PureWindowsPath(shard)
        if name.anchor or ".." in name.parts or not name.parts or "\0" in shard:
            raise RecordError(
                f"{index} names the shard {shard!r}, which is outside its folder. "
                "Shards must lie beside their index."
            )
        paths[shard] = index.parent.joinpath(*name.parts)
    metadata = content.get("metadata")
    save_id = metadata.get(SAVE_FIELD) if isinstance(metadata, dict) else None
    return Index({key: paths[shard] for key, shard in shards.items()}, save_id)


def _open_shard(path: Path, stack: contextlib.ExitStack) -> Source:
    """There may be more shards than a process can hold open."""
    if sniff(path) != "safetensors":
        return _open_file(path, stack, "")
    with open_tensors(path) as file:
        return file


def _open_index(index: Path, stack: contextlib.ExitStack) -> Source:
    paths, save_id = read_index(index)
    shards = list(dict.fromkeys(paths.values()))
    if absent := [str(x.relative_to(index.parent)) for x in shards if not x.is_file()]:
        raise RecordError(
            f"{index} names shards that are missing: {', '.join(map(repr, absent))}. "
            f"Download them into {index.parent}."
        )
    opened = {path: _open_shard(path, stack) for path in shards}
    ids: dict[str, str | None] = {index.name: save_id} if save_id else {}
    ids |= {path.name: shard.metadata.get(SAVE_KEY) for path, shard in opened.items()}
    if other := next((name for name in ids if ids[name] != ids[min(ids)]), None):
        raise mix_of_saves(index.parent, min(ids), other)
    places = {key: (opened[path], key) for key, path in paths.items()}
    for key, (source, _) in places.items():
        if key not in source.shapes:
            raise RecordError(
                f"{index} says that {key} is in {paths[key].name}, but it is not. "
                "Download the index and its shards again."
            )
    # A tensor that the index omits still has to fit the model, or be ignored by name.
    unlisted = {key: (source, key) for source in opened.values() for key in source.shapes}
    classes = {path: name for source in opened.values() for path, name in source.classes.items()}
    gathered = _Gathered(str(index), unlisted | places, classes)
    gathered.metadata = opened[shards[0]].metadata if shards else {}
    return gathered


def mix_of_saves(folder: Path, one: str, other: str) -> RecordError:
    return RecordError(
        f"{folder} is a mix: {one} and {other} come from different saves. Copy all files of one "
        "save again."
    )
