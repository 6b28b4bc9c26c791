"""Saving a model's or an adapter's folder in one transaction, over whatever the folder holds.

The weights' metadata lists the other files of their save, each with a digest. That is the proof by
which a later save may delete a file. Any other file that is in its way is moved, and kept.
"""

import contextlib
import hashlib
import json
import os
import secrets
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import embrax as ex
from embrax.core.processes import on_first_process
from embrax.models.hub.companions import TOKENIZER_FILES
from embrax.records.atomic import as_path, replacing
from embrax.records.formats.opening import mix_of_saves, open_weights, read_index
from embrax.records.formats.safetensors import SAVE_FIELD, SAVE_KEY, open_tensors
from embrax.records.save import write_record
from embrax.records.transaction import Change, changing

MODEL = "model.safetensors", "model.safetensors.index.json"
ADAPTER = ("adapter_model.safetensors",)
"""For each kind of save, the files by which a reader finds its weights."""

_FILES_KEY = "embrax.files"
_ARCHITECTURE = "model_type", "hidden_size", "intermediate_size", "n_embd"


class Weights(NamedTuple):
    """One safetensors file. `transpose` and `dtype` are those of `ex.save`."""

    tensors: Mapping[str, Any]
    transpose: Sequence[str] = ()
    dtype: Any = None
    metadata: Mapping[str, str] = {}


def write_folder(
    folder: str | os.PathLike[str],
    kind: Sequence[str],
    weights: Mapping[str, Weights],
    texts: Mapping[str, Mapping[str, Any]],
    companions: Sequence[Mapping[str, bytes]] = (),
    vocab_sizes: Collection[int | None] = (),
) -> None:
    """Replaces the folder's save of that `kind`. With several processes, every one calls this.

    `texts` are the JSON files. `companions` are groups of files that belong together, such as a
    tokenizer's. A group is left out if the user has put other versions of its files there.
    `vocab_sizes` are those that the model has had, as loaded and as it is now.
    """
    path, save_id = as_path(folder), secrets.token_hex(8)
    if path.exists() and not path.is_dir():
        raise ex.ConfigError(f"{path} is a file. Name a folder, which need not exist yet.")
    files = {name: _as_json(name, content, save_id) for name, content in texts.items()}
    metadata, staging = {SAVE_KEY: save_id}, path

    def begin() -> None:
        nonlocal staging
        change = stack.enter_context(changing(path))
        staging = change.staging
        old = _old_save(path, kind)
        is_other_model = _is_other_model(path, old, files, vocab_sizes)
        chosen = _choose_files(path, old, files, companions, is_other_model)
        metadata[_FILES_KEY] = json.dumps(_stage(change, path, kind, weights, *chosen))

    with contextlib.ExitStack() as stack:
        on_first_process(f"saving to {path}", begin)
        for name, (tensors, transpose, dtype, own) in weights.items():
            write_record(tensors, staging / name, {**own, **metadata}, dtype, transpose=transpose)
        on_first_process(f"saving to {path}", stack.close)


def require_one_save(config_file: Path, config: Mapping[str, Any], weights: Path) -> None:
    """Other programs keep the config's id and drop the weights', so only two ids can disagree."""
    with open_weights(weights, "") as source:
        theirs = source.metadata.get(SAVE_KEY)
    if theirs and config.get(SAVE_FIELD, theirs) != theirs:
        error = mix_of_saves(config_file.parent, config_file.name, Path(source.label).name)
        error.add_note(f'If that config is meant for these weights, delete its "{SAVE_FIELD}".')
        raise error


def _as_json(name: str, content: Mapping[str, Any], save_id: str) -> bytes:
    if name == "config.json":
        content = {**content, SAVE_FIELD: save_id}
    elif name.endswith(".index.json"):
        content = {**content, "metadata": {**content["metadata"], SAVE_FIELD: save_id}}
    return json_bytes(content)


def json_bytes(content: Mapping[str, Any]) -> bytes:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        raise ex.ConfigError(
            f"JSON cannot hold the setting {value!r}. Use numbers, strings, lists and dicts."
        )

    return json.dumps(content, indent=2, default=plain).encode() + b"\n"


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest()


def _holds(file: Path, digest: str) -> bool:
    return file.is_file() and _digest(file.read_bytes()) == digest


def _old_save(folder: Path, kind: Sequence[str]) -> dict[str, bool]:
    """The files of the save that is there, each with whether embrax provably wrote it."""
    found = dict.fromkeys((name for name in kind if os.path.lexists(folder / name)), False)
    for index in [name for name in found if name.endswith(".json")]:
        with contextlib.suppress(ex.RecordError, OSError):
            shards = read_index(folder / index).paths.values()
            found |= {x.name: False for x in shards if x.parent == folder}
    listed: dict[str, str] = {}
    for name in [name for name in found if name.endswith(".safetensors")]:
        with contextlib.suppress(ex.RecordError, OSError), open_tensors(folder / name) as file:
            found[name] = SAVE_KEY in file.metadata
            listed = listed or json.loads(file.metadata.get(_FILES_KEY, "{}"))
    return found | {name: True for name, x in listed.items() if _holds(folder / name, x)}


def _is_other_model(
    folder: Path,
    old: Mapping[str, bool],
    files: Mapping[str, bytes],
    vocab_sizes: Collection[int | None],
) -> bool:
    """Then the folder's tokenizer is that of the model being replaced, and not this one's."""
    try:
        configs = (folder / "config.json").read_bytes(), files["config.json"]
        theirs, ours = map(json.loads, configs)
        if any(theirs[key] != ours[key] for key in _ARCHITECTURE if key in theirs and key in ours):
            return True
        # Beside a save of embrax's, a user may be trying out tokenizers of several sizes.
        return not any(old.values()) and theirs["vocab_size"] not in vocab_sizes
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _choose_files(
    folder: Path,
    old: Mapping[str, bool],
    files: Mapping[str, bytes],
    companions: Sequence[Mapping[str, bytes]],
    is_other_model: bool,
) -> tuple[Mapping[str, bool], Mapping[str, bytes]]:
    """The old files that are to leave, and the files to write beside the weights."""
    for group in companions:
        theirs = (x for x in group if (folder / x).exists() and not old.get(x))
        if is_other_model or all(_holds(folder / x, _digest(group[x])) for x in theirs):
            files = {**group, **files}
        else:
            old = {name: x for name, x in old.items() if name not in group}
    if is_other_model and any(name in files for name in TOKENIZER_FILES):
        # What was left of that model's tokenizer would be read as a part of this one.
        old = {name: False for name in TOKENIZER_FILES if name not in files} | dict(old)
    # A file of the user's that says the same already stays the user's.
    files = {k: x for k, x in files.items() if old.get(k) or not _holds(folder / k, _digest(x))}
    return old, files


def _stage(
    change: Change,
    folder: Path,
    kind: Sequence[str],
    weights: Mapping[str, Weights],
    old: Mapping[str, bool],
    files: Mapping[str, bytes],
) -> dict[str, str]:
    """Plans the change, and writes all but the weights. Gives the digest of each file written."""
    for name, content in files.items():
        with replacing(change.staging / name) as file:
            file.write(content)
    change.arriving = sorted([*files, *weights], key=lambda name: name in kind)
    # Of a link, as in the Hub's cache, only the link goes.
    leaving = (*old, *change.arriving)
    change.leaving = {x: old.get(x, False) or (folder / x).is_symlink() for x in leaving}
    return {name: _digest(content) for name, content in files.items()}
