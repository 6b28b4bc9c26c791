"""Finding a pretrained model's `config.json` and weights, in a folder or on the Hub."""

import json
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from jax.typing import DTypeLike

import embrax as ex

M = TypeVar("M", bound=ex.Module)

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


class GatedError(ex.ConfigError, FileNotFoundError):
    """The Hub has the model, but not for this user."""


class Pretrained:
    """A model folder or Hub repository. Weights are fetched only once the config is accepted."""

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None) -> None:
        self.name, self.revision = os.fspath(name_or_folder), revision
        self.folder = Path(os.path.expanduser(self.name))
        self.is_local = self.folder.is_dir()
        if self.is_local and revision is not None:
            raise ex.ConfigError(f"revision is for models on the Hub, but {self.name} is a folder.")
        if self.folder.is_file():
            raise ex.ConfigError(
                f"{self.name} is a file. Name the folder that holds config.json, or build the "
                "model and call ex.load(model, path)."
            )
        is_name = isinstance(name_or_folder, str) and re.fullmatch(
            r"\w[\w.-]*(/[\w.-]+)?", self.name
        )
        if not self.is_local and not is_name:
            raise FileNotFoundError(f"There is no folder {self.name}.")
        self.config_file = self._local_config() if self.is_local else self._download("config.json")
        if not self.is_local and re.fullmatch("[0-9a-f]{40}", self.config_file.parent.name):
            self.revision = self.config_file.parent.name  # A branch may move between two files.
        self.config = _read_json(self.config_file)
        self.require("quantization_config", None)

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """A setting of type `kind`. It may be `null` only where the default is `None`."""
        value = self.config.get(key, default)
        if value is _REQUIRED:
            raise ex.ConfigError(f"{self.config_file} does not give {key!r}. Add it.")
        if value is default:
            return value
        is_finite = not isinstance(value, float) or math.isfinite(value)
        if not isinstance(value, kind) or isinstance(value, bool) or not is_finite:
            expected = getattr(kind, "__name__", "a finite number")
            raise ex.ConfigError(
                f"{self.config_file} gives {key!r} as {value!r}, but it must be {expected}."
            )
        return value

    def require(self, key: str, *supported: Any) -> Any:
        """A setting that must have one of the supported values. Absent, it has the first."""
        value = self.config.get(key, supported[0])
        if value not in supported:
            raise ex.ConfigError(
                f"{self.config_file} gives {key!r} as {value!r}, but this model supports only "
                f"{', '.join(map(repr, supported))}."
            )
        return value

    def weights(self) -> Path:
        """A path for `ex.load`."""
        named = self.get("transformers_weights", str, None)
        if named is not None and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", named):
            raise ex.ConfigError(f"{self.config_file} names weights outside its folder: {named}.")
        if self.is_local:
            return self.folder / (named or "")
        for name in [named] if named else _WEIGHTS:
            if file := self._find(name):
                break
        else:
            raise FileNotFoundError(
                f"{self.name} has none of {named or ', '.join(_WEIGHTS)}, "
                "or the Hub cannot be reached."
            )
        shards = _read_json(file).get("weight_map") if file.suffix == ".json" else None
        for shard in sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else ():
            if re.fullmatch(r"\w[\w.-]*", shard):  # ex.load says what is wrong with the others.
                self._download(shard)
        return file

    def generation_config(self) -> dict[str, Any] | None:
        file = self._find("generation_config.json")
        return None if file is None else _read_json(file)

    def _find(self, name: str) -> Path | None:
        if self.is_local:
            return self.folder / name if (self.folder / name).is_file() else None
        try:
            return self._download(name)
        except GatedError:
            raise
        except FileNotFoundError:
            return None

    def _local_config(self) -> Path:
        named = (file for file in self.folder.iterdir() if file.name.lower() == "config.json")
        return max(named, default=self.folder / "config.json")

    def _download(self, name: str) -> Path:
        try:
            from huggingface_hub import errors, hf_hub_download
        except ImportError:
            raise ex.ConfigError(
                f"{self.name} is not a folder, and a download from the Hub needs huggingface_hub. "
                "Run pip install 'embrax[hub]'."
            ) from None
        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except (errors.EntryNotFoundError, errors.RepositoryNotFoundError) as error:
            if isinstance(error, getattr(errors, "GatedRepoError", ())):
                raise GatedError(
                    f"{self.name} is gated. Accept its terms on its page of the Hub, and log in "
                    "with `hf auth login` or set HF_TOKEN."
                ) from None
            raise FileNotFoundError(
                f"{self.name} is not a folder, and the Hub gave no {name} for it: {error}"
            ) from None


def _read_json(file: Path) -> dict[str, Any]:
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


def unwrapping(keys: Iterable[str], *names: str) -> dict[str, str]:
    """A `rename=` that strips what `torch.compile`, DDP or the given parents put before keys."""
    regex = rf"^(({'|'.join(('module', *names))})\.|_orig_mod\.)+|(?<=\.)_orig_mod\."
    return {regex: ""} if any(re.search(regex, key) for key in keys) else {}


def prepare(model: M, dtype: DTypeLike | None, device: Any) -> M:
    """The lazy model in eval mode, with the dtype and device that its weights will load into."""
    model = model if dtype is None else ex.cast(model, dtype)
    return (model if device is None else ex.to_device(model, device)).eval()
