"""What the models share that transformers also has: loading its folders, and writing them."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax
from jax.typing import DTypeLike

import embrax as ex
from embrax import nn
from embrax.models.hub.folder import require_one_save
from embrax.models.hub.shards import write_model
from embrax.models.hub.source import Pretrained

M = TypeVar("M", bound="HubModel")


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
    """A model as transformers has it: its `config.json`, and the options of `ex.save`."""

    config: dict[str, Any]
    generation_config: Mapping[str, Any] | None = None
    rename: Mapping[str, str] = {}
    transpose: tuple[str, ...] = ()


class HubModel(ex.Module):
    """A family of models with transformers' configuration and keys."""

    model_types: ClassVar[tuple[str, ...]] = ()
    classifiers: ClassVar[tuple[str, ...]] = ()
    """The paths of the heads that `num_labels` makes anew."""

    @classmethod
    def from_source(cls, source: Pretrained, num_labels: int | None, **settings: Any) -> Self:
        """The lazy model of a configuration. What it cannot honour is an error."""
        raise NotImplementedError

    def for_reading(self, source: Pretrained) -> tuple[Self, Reading]:
        """The lazy model with the optional parts that the file has, and how to read the file."""
        raise NotImplementedError

    def for_writing(self) -> Writing:
        raise ex.ConfigError(
            f"The keys of {type(self).__name__} are not transformers'. Use ex.save(model, path)."
        )

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        dtype: DTypeLike | None = None,
        device: Any = None,
        strategy: ex.Strategy | None = None,
        revision: str | None = None,
        num_labels: int | None = None,
        progress: bool = True,
        **settings: Any,
    ) -> Self:
        """As `ex.models.from_pretrained`, for a model of this class."""
        source = Pretrained(name_or_folder, revision)
        return load(cls, source, dtype, device, strategy, num_labels, progress, settings)

    def save_pretrained(
        self, folder: str | os.PathLike[str], max_shard_size: int | str = "5GB"
    ) -> None:
        """Writes a folder that transformers loads. Adapters are merged, and codes expanded."""
        has_adapters = any(isinstance(x, nn.LoRA) for x in ex.modules(self).values())
        model = nn.dequantize(nn.merge_lora(self) if has_adapters else self)
        writing = model.for_writing()
        described = type(self).from_source(Pretrained.of(writing.config), None)
        write_model(model, described, writing, folder, max_shard_size)


def renamed(keys: Iterable[str], rules: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """The rules that match, after one that undoes DDP and `torch.compile`, and the new keys."""
    kept, keys = {}, list(keys)
    for rule, new in {r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.": "", **rules}.items():
        if any(re.search(rule, key) for key in keys):
            kept[rule], keys = new, [re.sub(rule, new, key) for key in keys]
    return kept, keys


def load(
    cls: type[M],
    source: Pretrained,
    dtype: Any,
    device: Any,
    strategy: ex.Strategy | None,
    num_labels: int | None,
    progress: bool,
    settings: Mapping[str, Any],
) -> M:
    if strategy is not None and (device is not None or not isinstance(strategy, ex.Strategy)):
        raise ex.ConfigError(
            "Give a strategy such as ex.Sharded(), or a device, and not both, but got "
            f"strategy={strategy!r} and device={device!r}."
        )
    if num_labels is not None and (type(num_labels) is not int or num_labels < 1):
        raise ex.ConfigError(
            f"num_labels must be a whole number from 1 up, but got {num_labels!r}."
        )
    if "torch_dtype" in settings:
        raise ex.ConfigError("The keyword is dtype, as in dtype=jnp.bfloat16, not torch_dtype.")
    model, reading = cls.from_source(source, num_labels, **settings).for_reading(source)
    if isinstance(dtype, str) and dtype == "auto":
        dtype = source.get("dtype", str, None) or source.get("torch_dtype", str, None)
        dtype = dtype or max(source.tensors.values(), key=lambda x: x.size).dtype
    model = ex.cast(model, "float32" if dtype is None else dtype).eval()
    model = model if device is None else ex.to_device(model, device)
    model = model if strategy is None else strategy.place(model)

    require_one_save(source.config_file, source.config, source.weights)
    rules, keys = renamed(source.tensors, reading.rename)
    ignore = [key for key in keys if re.search(reading.unused, key)]
    if num_labels is not None or "head" in settings:
        paths = list(ex.params(model))
        heads = tuple(f"{name}." for name in cls.classifiers)
        ignore += [
            x for x in (*keys, *paths) if x.startswith(heads) and (num_labels or x not in keys)
        ]
        ignore += [x for x in paths if ".pooler." in x and x not in keys]
    options: Any = {"rename": rules, "ignore": ignore, "transpose": reading.transpose}
    options["progress"] = progress and not jax.process_index()
    try:
        return ex.load(model, source.weights, **options)
    except ex.RecordError as error:
        error.add_note(
            "ignore= is an option of ex.load, which takes the model of ex.models.from_config. "
            "from_pretrained takes settings instead, such as tie_word_embeddings=False."
        )
        raise
