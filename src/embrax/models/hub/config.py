"""The base of the families' settings."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Self

import embrax as ex
from embrax.core.paths import suggest
from embrax.core.static import FrozenDict
from embrax.models.hub.source import Pretrained, fits
from embrax.records.formats.safetensors import SAVE_FIELD

# These describe the files that were read, and not the model.
_NOT_CARRIED = (
    "transformers_version",
    "transformers_weights",
    "auto_map",
    "_name_or_path",
    SAVE_FIELD,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HubConfig:
    """Settings under transformers' names. `others` is the JSON of the file's remaining ones."""

    name_or_path: str | None = dataclasses.field(default=None, repr=False)
    others: str = dataclasses.field(default="{}", repr=False)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            is_size = field.name.endswith(("_size", "_heads", "_layers", "_dim", "_embeddings"))
            if not fits(value, field.type) or (is_size and type(value) is int and value < 1):
                kind = getattr(field.type, "__name__", field.type)
                raise ex.ConfigError(
                    f"{field.name} must be {'positive ' * is_size}{kind}, but got {value!r}."
                )
            if isinstance(value, list | dict):
                frozen = tuple(value) if isinstance(value, list) else FrozenDict(value)
                object.__setattr__(self, field.name, frozen)

    @property
    def id2label(self) -> dict[int, str]:
        """The names of the file's classes."""
        return {int(k): x for k, x in (json.loads(self.others).get("id2label") or {}).items()}

    def changed(self, settings: Mapping[str, Any]) -> Self:
        names = [field.name for field in dataclasses.fields(self)]
        for name in settings.keys() - names:
            nearest = suggest(name, names).replace("paths", "settings")
            raise ex.ConfigError(f"{type(self).__name__} has no setting {name!r}. {nearest}")
        return dataclasses.replace(self, **settings)

    @classmethod
    def of(cls, source: Pretrained, settings: Mapping[str, Any], *spent: str) -> Self:
        """The config with these settings, which keeps the file's others for `save_pretrained`."""
        for key in ("is_encoder_decoder", "add_cross_attention"):
            source.require(key, False, None)
        for key in ("pruned_heads", "per_layer_config", "attention_chunk_size"):
            source.require(key, None, {})
        known = {field.name for field in dataclasses.fields(cls)} | {*spent, *_NOT_CARRIED}
        others = json.dumps({key: x for key, x in source.config.items() if key not in known})
        try:
            return cls(name_or_path=source.name, others=others).changed(settings)
        except ex.ConfigError as error:
            raise ex.ConfigError(f"{source.config_file}: {error}") from None

    def to_json(self, architecture: str, num_labels: int | None) -> dict[str, Any]:
        """The content of a `config.json`. The names of classes stay while their number does."""
        own = {x.name: getattr(self, x.name) for x in dataclasses.fields(self) if x.repr}
        content = json.loads(self.others) | own | {"architectures": [architecture]}
        del content["head"], content["num_labels"]
        if num_labels is not None and len(self.id2label) != num_labels:
            content["id2label"] = {str(i): f"LABEL_{i}" for i in range(num_labels)}
            content["label2id"] = {f"LABEL_{i}": i for i in range(num_labels)}
        return dict(json.loads(json.dumps(content, default=dict)))
