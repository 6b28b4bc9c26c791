"""What embrax must know of a family to read and write its folders."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import embrax as ex
from embrax.models.hub.source import Pretrained
from embrax.models.tokens import takes


class Reading(NamedTuple):
    """How a file's keys become a model's paths.

    Attributes:
        rename: Rules for `ex.load`. One that matches no key is dropped.
        unused: A regex of the renamed keys that the model has no use for.
        transpose: Patterns of the matrices that the file holds as `(in, out)`.
    """

    rename: Mapping[str, str] = {}
    unused: str = "$^"
    transpose: tuple[str, ...] = ()


class Writing(NamedTuple):
    """A model as transformers has it: its `config.json`, and the options of `ex.save`.

    `keys` has the file's key for a path, ahead of `rename`, and `None` for one that is left out.
    """

    config: dict[str, Any]
    generation_config: Mapping[str, Any] | None = None
    rename: Mapping[str, str] = {}
    transpose: tuple[str, ...] = ()
    keys: Mapping[str, str | None] = {}


class Format:
    """A family's folders. It is handed the model's class, so it serves copies and subclasses."""

    heads: ClassVar[tuple[str, ...]] = ()
    """The fields that `head=None` leaves empty."""
    dropouts: ClassVar[Mapping[str, str]] = {}
    """For each setting of a dropout rate, a regex of the paths of the layers that have it."""

    def depth(self, source: Pretrained) -> tuple[str, int]:
        """The setting that gives the number of blocks, and that number."""
        return "num_hidden_layers", source.get("num_hidden_layers", int, 0)

    def build(
        self, cls: Any, source: Pretrained, num_labels: int | None, settings: Mapping[str, Any]
    ) -> Any:
        """The lazy model of a configuration. What it cannot honour is an error."""
        raise NotImplementedError

    def reading(self, model: Any, source: Pretrained) -> tuple[Any, Reading]:
        """The lazy model with the optional parts that the file has, and how to read the file."""
        raise NotImplementedError

    def writing(self, model: Any) -> Writing:
        raise ex.ConfigError(
            f"The keys of {type(model).__name__} are not transformers'. Use ex.save(model, path)."
        )

    def edited_rates(self, model: Any) -> dict[str, float]:
        """The dropout rates that layers were given afterwards, where a setting can say so."""
        layers, found = ex.modules(model), {}
        for setting, paths in self.dropouts.items():
            chosen = (x for path, x in layers.items() if re.search(paths, path))
            rates = {getattr(x, "p", getattr(x, "dropout", None)) for x in chosen}
            if len(rates) == 1 and isinstance(rate := rates.pop(), int | float):
                found[setting] = rate
        return {key: x for key, x in found.items() if x != (getattr(model.config, key) or 0)}

    def torch_name(self, model: Any, path: str) -> str:
        return path


def construct(cls: Any, source: Pretrained, settings: Mapping[str, Any], *spent: str) -> Any:
    """A `cls` with a config of these settings. `spent` are the file's other keys for them."""
    options = {name: x for name, x in settings.items() if name == "remat"}
    settings = {name: x for name, x in settings.items() if name not in options}
    config = cls.config_type.of(source, settings, *spent)
    # A subclass may pass on only keywords, or have another name for its first argument.
    return cls(config, **options) if takes(cls, config) else cls(config=config, **options)


def renamed(keys: Iterable[str], rules: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """The rules that match, after one that undoes DDP and `torch.compile`, and the new keys."""
    kept, keys = {}, list(keys)
    for rule, new in {r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.": "", **rules}.items():
        if any(re.search(rule, key) for key in keys):
            kept[rule], keys = new, [re.sub(rule, new, key) for key in keys]
    return kept, keys
