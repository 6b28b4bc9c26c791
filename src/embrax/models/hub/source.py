"""Finding a pretrained model's `config.json` and weights, in a folder or on the Hub."""

import contextlib
import copy
import dataclasses
import functools
import json
import math
import os
import re
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import embrax as ex
from embrax.models.hub.remote import NotFoundError, Repository
from embrax.records.transaction import finish_interrupted_change

_REQUIRED: Any = object()
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "model.fp16.safetensors",
    "model.safetensors.index.fp16.json",
    "pytorch_model.fp16.bin",
)


class Pretrained:
    """A model folder or Hub repository. Weights are fetched only once the config is accepted."""

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        revision: str | None,
        config_name: str = "config.json",
    ) -> None:
        self.name, self.revision = os.fspath(name_or_folder), revision
        self._hub: Repository | None = None
        self.folder = Path(os.path.expanduser(self.name))
        self.is_local = self.folder.is_dir()
        if self.is_local and revision is not None:
            raise ex.ConfigError(f"revision is for models on the Hub, but {self.name} is a folder.")
        if self.folder.is_file():
            raise ex.ConfigError(
                f"{self.name} is a file. Name the folder that holds {config_name}, or build the "
                "model and call ex.load(model, path)."
            )
        is_name = isinstance(name_or_folder, str) and re.fullmatch(
            r"\w[\w.-]*(/[\w.-]+)?", self.name
        )
        if not self.is_local and not is_name:
            raise NotFoundError(f"There is no folder {self.name}.")
        if self.is_local:
            finish_interrupted_change(self.folder)
            self.config_file = self._local(config_name)
        else:
            self._hub = Repository(self.name, revision)
            self.config_file, self.revision = self._hub.fetch(config_name), self._hub.revision
        self.config = read_json(self.config_file)
        self.require("quantization_config", None)

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Pretrained":
        """A configuration that has no files."""
        source = object.__new__(cls)
        source.name, source.config_file, source.config = "", Path("config.json"), config
        source.is_local, source._hub = False, None
        return source

    def with_settings(self, settings: Mapping[str, Any]) -> "Pretrained":
        source = copy.copy(self)
        source.config = {**self.config, **settings}
        return source

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """A setting of type `kind`. It may be `null` only where the default is `None`."""
        value = self.config.get(key, default)
        if value is _REQUIRED:
            raise ex.ConfigError(f"{self.config_file} does not give {key!r}. Add it.")
        if value is not default and not fits(value, kind):
            expected = kind.__name__ if isinstance(kind, type) else kind
            raise self.refusal(
                key, f"it must be {'a finite number' if kind is float else expected}"
            )
        return value

    def fields(self, config: Any) -> dict[str, Any]:
        """What the file gives for the fields of a dataclass, checked by their types."""
        given = (x for x in dataclasses.fields(config) if x.name in self.config and x.repr)
        given = (x for x in given if x.name not in ("head", "num_labels"))
        return {x.name: self.get(x.name, x.type) for x in given}

    def refusal(self, key: str, reason: str) -> ex.ConfigError:
        value = self.config.get(key)
        return ex.ConfigError(f"{self.config_file} gives {key!r} as {value!r}, but {reason}.")

    def head(
        self, heads: Mapping[str, str], default: str | None, settings: Mapping[str, Any], new: Any
    ) -> Any:
        """The head that `settings` name, or that of the file's architecture, by how its name ends.

        `new` is the head for `num_labels`, where the file has no classifier.
        """
        names = self.get("architectures", tuple[str, ...], None)
        own = next((x for end, x in heads.items() if names and names[0].endswith(end)), None)
        if "head" in settings or new:
            return settings.get("head", own if own == "token" else new)
        if names and re.search("For|Head", names[0]) and own is None:
            raise self.refusal(
                "architectures",
                f"this model has only the heads {', '.join(heads)}. Pass head=None for the "
                "hidden states, or num_labels= for a new classifier",
            )
        return own if names else default

    def num_labels(self) -> int:
        names = self.get("id2label", dict, None)
        return int(self.get("num_labels", int, 2 if names is None else len(names)))

    def require(self, key: str, *supported: Any) -> Any:
        """A setting that must have one of the supported values. Absent, it has the first."""
        value = self.config.get(key, supported[0])
        if value not in supported:
            raise self.refusal(key, f"this model supports only {', '.join(map(repr, supported))}")
        return value

    @functools.cached_property
    def weights(self) -> Path:
        """A path for `ex.load`."""
        named = self.get("transformers_weights", str, None)
        if named is not None and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", named):
            raise ex.ConfigError(f"{self.config_file} names weights outside its folder: {named}.")
        if self._hub is None:
            return self.folder / (named or "")
        names = [named] if named else _WEIGHTS
        if (file := next(filter(None, map(self.find, names)), None)) is None:
            try:  # A mirror may have gained the weights since it was last asked.
                file = self._hub.fetch(names[0])
            except NotFoundError as error:
                raise NotFoundError(
                    f"{self.name} has none of {', '.join(names)}. {error}"
                ) from None
        shards = read_json(file).get("weight_map") if file.suffix == ".json" else None
        for shard in sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else ():
            if re.fullmatch(r"\w[\w.-]*", shard):  # ex.load says what is wrong with the others.
                self._hub.fetch(shard)
        return file

    @functools.cached_property
    def tensors(self) -> Mapping[str, Any]:
        return ex.list_tensors(self.weights)

    def find(self, name: str) -> Path | None:
        """A file, or `None` if there is none. If the Hub fails to say which, that is an error."""
        if self._hub is not None:
            return self._hub.find(name)
        if not self.is_local:
            return None
        if (file := self.folder / name).is_symlink() and not file.exists():
            raise ex.RecordError(
                f"{file} is a link to {file.readlink()}, which is missing. Copy the folder with "
                "the files behind its links, as `cp -L` does, or delete the link to go without."
            )
        return file if file.is_file() else None

    def names_in(self, folder: str) -> list[str]:
        if self._hub is not None:
            return self._hub.names_in(folder)
        return [f"{folder}/{file.name}" for file in self.folder.glob(f"{folder}/*")]

    def _local(self, name: str) -> Path:
        named = (file for file in self.folder.iterdir() if file.name.lower() == name)
        if (file := max(named, default=None)) is None:
            is_adapter = (self.folder / "adapter_config.json").exists()
            fix = " It holds an adapter: load its base model, and call ex.models.load_adapter."
            raise NotFoundError(f"{self.name} has no {name}.{fix if is_adapter else ''}")
        return file


def folder_at_hand(name: str) -> Path | None:
    """The folder of that name, or else the Hub's cache of that model. Nothing is fetched."""
    if os.path.isdir(folder := os.path.expanduser(name)):
        return Path(folder)
    with contextlib.suppress(ImportError, ValueError, OSError):
        from huggingface_hub import try_to_load_from_cache

        if isinstance(file := try_to_load_from_cache(name, "config.json"), str):
            return Path(file).parent
    return None


def fits(value: Any, kind: Any) -> bool:
    """Whether a value from JSON has the type of an annotation."""
    if isinstance(kind, types.UnionType) or typing.get_origin(kind) is typing.Union:
        return any(fits(value, option) for option in typing.get_args(kind))
    if typing.get_origin(kind) is tuple:
        item = typing.get_args(kind)[0]
        return isinstance(value, list | tuple) and all(fits(x, item) for x in value)
    if kind is float:
        return type(value) in (int, float) and math.isfinite(value)
    kind = typing.get_origin(kind) or kind
    return isinstance(value, kind) and (kind is bool or not isinstance(value, bool))


def read_json(file: Path) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        for key, value in pairs:
            if found[key] is not value and found[key] != value:
                raise ValueError(f"the key {key!r} appears twice, with different values")
        return found

    try:
        content = json.loads(file.read_bytes(), object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise ex.RecordError(
            f"{file} is not valid JSON ({error}). It starts with {file.read_bytes()[:40]!r}."
        ) from None
    if not isinstance(content, dict):
        raise ex.RecordError(f"{file} must hold a JSON object, not a {type(content).__name__}.")
    return content
