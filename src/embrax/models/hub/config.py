"""The base of the families' settings."""

import dataclasses
import json
import re
from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np

import embrax as ex
from embrax.core.paths import suggest
from embrax.core.static import FrozenDict
from embrax.models.hub.companions import Companions, read_companions
from embrax.models.hub.source import Pretrained, fits
from embrax.records.formats.safetensors import SAVE_FIELD

# These describe the files that were read, and not the model.
_NOT_CARRIED = "transformers_version", "transformers_weights", "_name_or_path", SAVE_FIELD
_ABOUT_LABELS = "id2label", "label2id", "num_labels", "_num_labels", "problem_type"
_SIZE = r"n_\w+|\w+_(size|heads|layers|dim|embeddings)"


def carried(config: Mapping[str, Any], taken: Collection[str] = ()) -> dict[str, Any]:
    """The settings of a file that a save writes back, but for those `taken` into fields."""
    others = {key: x for key, x in config.items() if key not in (*taken, *_NOT_CARRIED)}
    # Code is not carried, so only a class in another repository could still be found.
    classes = others.pop("auto_map", None)
    classes = classes if isinstance(classes, dict) else {}
    if classes := {key: x for key, x in classes.items() if "--" in str(x)}:
        others["auto_map"] = classes
    return others


@dataclasses.dataclass(frozen=True, kw_only=True)
class HubConfig:
    """Settings under transformers' names.

    `others` is the JSON of the file's remaining ones, and `companions` are the files beside it,
    such as the tokenizer's. Both are only kept for `save_pretrained`.
    """

    name_or_path: str | None = dataclasses.field(default=None, repr=False)
    others: str = dataclasses.field(default="{}", repr=False)
    companions: Companions | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
            is_size = bool(re.fullmatch(_SIZE, field.name))
            is_in_range = not is_size or type(value) is not int or 0 < value < 2**40
            if not fits(value, field.type) or not is_in_range:
                kind = getattr(field.type, "__name__", field.type)
                raise ex.ConfigError(
                    f"{field.name} must be {kind}{', positive and below 2**40' * is_size}, "
                    f"but got {value!r}."
                )
            if isinstance(value, list | dict):
                value = tuple(value) if isinstance(value, list) else FrozenDict(value)
            object.__setattr__(self, field.name, value)

    @property
    def id2label(self) -> dict[int, str]:
        """The names of the file's classes."""
        return {int(k): x for k, x in self._labels.items()}

    @property
    def _labels(self) -> dict[str, str]:
        return json.loads(self.others).get("id2label") or {}

    def changed(self, settings: Mapping[str, Any]) -> Self:
        names = [field.name for field in dataclasses.fields(self)]
        for name in settings.keys() - names:
            nearest = suggest(name, names).replace("paths", "settings")
            raise ex.ConfigError(f"{type(self).__name__} has no setting {name!r}. {nearest}")
        others = json.loads(self.others)
        if "num_labels" in settings and settings["num_labels"] != (
            len(self._labels) or others.get("num_labels") or vars(self)["num_labels"]
        ):
            kept = {key: x for key, x in others.items() if key not in _ABOUT_LABELS}
            settings = {"others": json.dumps(kept), **settings}
        return dataclasses.replace(self, **settings)

    @classmethod
    def of(cls, source: Pretrained, settings: Mapping[str, Any], *spent: str) -> Self:
        """The config with these settings, which keeps the file's others for `save_pretrained`."""
        for key in ("is_encoder_decoder", "add_cross_attention"):
            source.require(key, False, None)
        for key in ("pruned_heads", "per_layer_config", "attention_chunk_size"):
            source.require(key, None, {})
        others = carried(source.config, {*settings, *spent} - {"head", "num_labels"})
        try:
            config = cls(name_or_path=source.name, others=json.dumps(others)).changed(settings)
        except ex.ConfigError as error:
            raise ex.ConfigError(f"{source.config_file}: {error}") from None
        return dataclasses.replace(config, companions=read_companions(source))

    def to_json(self, architecture: str, num_labels: int | None) -> dict[str, Any]:
        """The content of a `config.json`. The names of classes stay while their number does."""
        config = self if num_labels is None else self.changed({"num_labels": num_labels})
        own = {x.name: getattr(config, x.name) for x in dataclasses.fields(config) if x.repr}
        own = {name: x for name, x in own.items() if name not in ("head", "num_labels")}
        content = json.loads(config.others) | own | {"architectures": [architecture]}
        if num_labels is not None and not config._labels:
            content["id2label"] = {str(i): f"LABEL_{i}" for i in range(num_labels)}
            content["label2id"] = {f"LABEL_{i}": i for i in range(num_labels)}
        if num_labels == 1 and content.get("problem_type") == "single_label_classification":
            del content["problem_type"]  # transformers refuses the pair.
        return dict(json.loads(json.dumps(content, default=dict)))
