"""Opening weights as people have them: a file of any kind, a folder, or a sharded index."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath

from embrax.core.errors import RecordError
from embrax.core.paths import join
from embrax.records.formats.numpy_and_torch import open_torch, open_zip
from embrax.records.formats.orbax import OrbaxStep, is_orbax_step
from embrax.records.formats.safetensors import MODEL_PREFIX, RUN_KEY, TensorFile, open_tensors
from embrax.records.formats.safetensors_header import unique_keys
from embrax.records.formats.sniff import sniff
from embrax.records.source import HostArray, Source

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

    sets = json.loads(file.metadata[RUN_KEY]).get("sets", {"": [MODEL_PREFIX]})
    if prefix and prefix[:-1] in sets:
        return _Gathered(file.label, places(prefix[:-1]), {})
    if "" in sets:
        return _Gathered(file.label, places(""), file.classes)
    if prefix is not None:
        raise RecordError(
            f"{file.label} holds several models: {', '.join(sets)}. Name one as prefix=."
        )
    return _Gathered(file.label, {k: x for name in sets for k, x in places(name).items()}, {})


@contextlib.contextmanager
def open_weights(path: Path, prefix: str | None = None) -> Iterator[Source]:
    """Of a file's several sets of weights, the one that `prefix` chooses. `None` gives all."""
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


def _read_index(index: Path) -> dict[str, str]:
    try:
        content = json.loads(index.read_bytes(), object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise RecordError(f"{index} is damaged: it is not valid JSON ({error}).") from None
    shards = content.get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(x, str) for x in shards.values()):
        raise RecordError(
            f'{index} is JSON, but not an index of shards: it has no "weight_map" of tensor name '
            f"to file name. It starts with {json.dumps(content)[:80]}. Name the weights instead."
        )
    return shards


def _open_index(index: Path, stack: contextlib.ExitStack) -> Source:
    shard_of = _read_index(index)
    paths = {}
    for shard in dict.fromkeys(shard_of.values()):
        # Only the name is judged: the files of a Hugging Face cache are links out of their folder.
        name = PureWindowsPath(shard)
        if name.anchor or ".." in name.parts or not name.parts or "\0" in shard:
            raise RecordError(
                f"{index} names the shard {shard!r}, which is outside its folder. "
                "Shards must lie beside their index."
            )
        paths[shard] = index.parent.joinpath(*name.parts)
    if absent := [shard for shard, path in paths.items() if not path.is_file()]:
        raise RecordError(
            f"{index} names shards that are missing: {', '.join(map(repr, absent))}. "
            f"Download them into {index.parent}."
        )
    opened = {path: _open_file(path, stack, "") for path in dict.fromkeys(paths.values())}
    places = {key: (opened[paths[shard]], key) for key, shard in shard_of.items()}
    for key, (source, _) in places.items():
        if key not in source.shapes:
            raise RecordError(
                f"{index} says that {key} is in {shard_of[key]}, but it is not. "
                "Download the index and its shards again."
            )
    # A tensor that the index omits still has to fit the model, or be ignored by name.
    unlisted = {key: (source, key) for source in opened.values() for key in source.shapes}
    classes = {path: name for source in opened.values() for path, name in source.classes.items()}
    return _Gathered(str(index), unlisted | places, classes)
