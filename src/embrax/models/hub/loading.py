"""Building the model that a folder describes, and filling it with the folder's weights."""

import re
from collections.abc import Mapping
from typing import Any

import jax

import embrax as ex
from embrax.models.hub.adapters import load_adapter
from embrax.models.hub.folder import require_one_save
from embrax.models.hub.format import renamed
from embrax.models.hub.source import Pretrained

MOST_BLOCKS = 1000
"""What a config may claim where no weights bear it out. Each block takes time and memory."""
_USUAL_BLOCKS = 128


def build(cls: Any, source: Pretrained, settings: Mapping[str, Any], num_labels: int | None) -> Any:
    """The lazy model of a config alone."""
    check_arguments(settings, num_labels)
    key, count = cls.hub_format.depth(source)
    if count > MOST_BLOCKS and key not in settings:
        raise source.refusal(
            key,
            f"from_config builds {MOST_BLOCKS:,} blocks at most. Correct the file, or if that "
            "depth is meant, pass it to the model's class",
        )
    return cls.hub_format.build(cls, source, num_labels, settings)


def load(
    cls: Any,
    source: Pretrained,
    settings: Mapping[str, Any],
    dtype: Any,
    device: Any,
    strategy: ex.Strategy | None,
    num_labels: int | None,
    adapter: bool | None,
    progress: bool,
) -> Any:
    check_arguments(settings, num_labels, device, strategy)
    _require_depth_in_file(cls, source, settings)
    model = cls.hub_format.build(cls, source, num_labels, settings)
    require_choice_of_adapter(source, adapter)
    model, reading = cls.hub_format.reading(model, source)
    model = placed(ex.cast(model, dtype_for(source, dtype)).eval(), device, strategy)

    require_one_save(source.config_file, source.config, source.weights)
    rules, keys = renamed(source.tensors, reading.rename)
    stored = {key: x.shape for key, x in zip(keys, source.tensors.values(), strict=True)}
    ignore = [key for key in keys if re.search(reading.unused, key)]
    if num_labels is not None or "head" in settings:
        ignore += _new_head(model, stored, is_resized=num_labels is not None)
    _require_head_in_file(model, source, {*stored, *ignore})
    options: Any = {"rename": rules, "ignore": ignore, "transpose": reading.transpose}
    options["progress"] = progress and not jax.process_index()
    try:
        model = ex.load(model, source.weights, **options)
    except ex.RecordError as error:
        is_untied = "lm_head.weight" in stored and "lm_head.weight" not in ex.params(model)
        error.add_note(
            "ignore= is an option of ex.load, which takes the model of ex.models.from_config. "
            "from_pretrained takes the settings of config.json instead"
            + (", such as tie_word_embeddings=False." if is_untied else ".")
        )
        raise
    return with_adapter(model, source) if adapter else model


def dtype_for(source: Pretrained, dtype: Any) -> Any:
    if isinstance(dtype, str) and dtype == "auto":
        dtype = source.get("dtype", str, None) or source.get("torch_dtype", str, None)
        return dtype or max(source.tensors.values(), key=lambda x: x.size).dtype
    return "float32" if dtype is None else dtype


def placed(model: Any, device: Any, strategy: ex.Strategy | None) -> Any:
    model = model if device is None else ex.to_device(model, device)
    return model if strategy is None else strategy.place(model)


def check_arguments(
    settings: Mapping[str, Any], num_labels: int | None, device: Any = None, strategy: Any = None
) -> None:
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


def _require_depth_in_file(cls: Any, source: Pretrained, settings: Mapping[str, Any]) -> None:
    """A model of a usual depth is built first, so that a config is refused before a download."""
    key, count = cls.hub_format.depth(source)
    count = settings[key] if type(settings.get(key)) is int else count
    if count > _USUAL_BLOCKS and count > len(source.tensors):
        raise ex.ConfigError(
            f"{source.config_file} asks for {count:,} blocks with {key!r}, but the weights hold "
            f"only {len(source.tensors):,} tensors. Use the config.json that belongs to them."
        )


def require_choice_of_adapter(source: Pretrained, adapter: bool | None) -> None:
    if adapter is not None and not isinstance(adapter, bool):
        raise ex.ConfigError(
            f"adapter is True or False, but got {adapter!r}. For an adapter in another folder, "
            "call ex.models.load_adapter(model, folder)."
        )
    has_adapter = adapter is not False and source.find("adapter_config.json") is not None
    if adapter and not has_adapter:
        raise ex.ConfigError(f"{source.name} holds no adapter. Leave out adapter=True.")
    if adapter is None and has_adapter:
        raise ex.ConfigError(
            f"{source.name} holds an adapter beside the model, and its weights may or may not have "
            "that adapter merged in. Call from_pretrained(..., adapter=True) to apply it, or "
            "adapter=False for the weights alone."
        )


def with_adapter(model: Any, source: Pretrained) -> Any:
    try:
        return load_adapter(model, source.name, revision=source.revision).eval()
    except ex.EmbraxError as error:
        error.add_note(
            "For load_adapter's options, call it on from_pretrained(..., adapter=False)."
        )
        raise


def _new_head(model: Any, stored: Mapping[str, Any], is_resized: bool) -> list[str]:
    """What the file cannot give to a classifier that was asked for, and what it has for another."""
    own = {path: x.shape for path, x in ex.params(model).items()}
    heads = tuple(f"{name}." for name in model.classifiers)
    paths = [path for path in {**own, **stored} if path.startswith(heads)]
    if is_resized:
        # A layer is the file's or new, and never half of each.
        unfit = {x.rpartition(".")[0] for x in paths if own.get(x) != stored.get(x)}
        paths = [path for path in paths if path.rpartition(".")[0] in unfit]
    else:
        paths = [path for path in paths if path not in stored]
    return paths + [path for path in own if ".pooler." in path and path not in stored]


def _require_head_in_file(model: Any, source: Pretrained, accounted: set[str]) -> None:
    heads = tuple(f"{name}." for name in model.hub_format.heads)
    lacking = [path for path in ex.params(model) if path not in accounted]
    # A tied weight may be stored under either name, so a head is lacking only as a whole.
    is_absent = not any(key.startswith(heads) for key in accounted)
    if lacking and is_absent and all(path.startswith(heads) for path in lacking):
        is_language = "lm_head.weight" in lacking
        raise ex.RecordError(
            f"{source.config_file} describes a model with a head, but the weights have no "
            f"{lacking[0]}. Pass head=None for the hidden states, or num_labels= for a new "
            "classifier."
            + " If the head is the word embeddings, pass tie_word_embeddings=True."
            * is_language
        )
