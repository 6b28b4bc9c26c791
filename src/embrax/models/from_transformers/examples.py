"""The inputs that a model is traced and checked with, made from its config."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

import embrax as ex
from embrax.interop.convert.steps import as_tensor
from embrax.models.converted.model import Default
from embrax.models.from_transformers.idioms import classifies_at_eos


class Sizes(NamedTuple):
    rows: int
    tokens: int
    source_tokens: int
    samples: int


TRACED, CHECKED = Sizes(2, 13, 11, 4000), Sizes(2, 9, 7, 3200)


class Example(NamedTuple):
    """`tokens` names the inputs that have a value for each token that the model predicts from."""

    tensors: dict[str, Any]
    defaults: dict[str, Default]
    tokens: tuple[str, ...] = ()


def _setting(configs: list[Any], default: Any, *names: str) -> Any:
    found = (getattr(config, name, None) for config in configs for name in names)
    return next((x for x in found if x is not None), default)


def _ids(config: Any, *shape: int) -> Any:
    """Ordinary tokens: a special one may mean an image, or the end of a text."""
    settings = (config.to_dict() | config.get_text_config().to_dict()).items()
    special = {x for k, x in settings if k.endswith(("_id", "_index")) and isinstance(x, int)}
    size = min(_setting([config.get_text_config(), config], 8, "vocab_size"), 2000)
    ordinary = torch.tensor([x for x in range(size) if x not in special] or [0])
    return ordinary[torch.randint(len(ordinary), shape)]


def _main_inputs(module: Any, name: str, sizes: Sizes) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """The shapes that a model may want, each with the axes that its mask would have."""
    config, rows = module.config, sizes.rows
    parts = [getattr(config, x, None) for x in ("vision_config", "audio_config", "encoder")]
    configs = [*filter(None, parts), config]
    if name == "input_ids":
        choices = [3] * type(module).__name__.endswith("MultipleChoice")
        length = sizes.source_tokens if config.is_encoder_decoder else sizes.tokens
        ids = _ids(config, rows, *choices, length)
        if classifies_at_eos(module):
            ids[..., [2, -1]] = config.eos_token_id
        yield ids, tuple(range(2 + len(choices)))
    elif name.startswith("pixel_values"):
        size = _setting(configs, 224, "image_size", "img_size")
        frames = _setting(configs, None, "num_frames", "frames_per_clip")
        shape = _setting(configs, 3, "num_channels"), *([size] * 2 if type(size) is int else size)
        yield torch.randn(rows, *[frames] * bool(frames), *shape), ()
    else:
        width = _setting(configs, None, "num_mel_bins", "feature_projection_input_dim")
        if name == "input_values":
            yield torch.randn(rows, sizes.samples), (0, 1)
        if width and (places := _setting(configs, None, "max_source_positions")):
            yield torch.randn(rows, width, 2 * places), ()
        width = width or _setting(configs, None, "input_feat_per_channel", "feature_size")
        if width:
            frames = _setting(configs, None, "max_length")
            yield torch.randn(rows, frames or sizes.samples // 40, width), () if frames else (0, 1)


def _takes_positions(module: Any, formal: Mapping[str, Any]) -> bool:
    """RoBERTa's family counts from the padding's id, and would take other positions as they are."""
    counts = (hasattr(x, "create_position_ids_from_input_ids") for x in module.modules())
    return "position_ids" in formal and not any(counts)


def ignored_by(module: Any) -> tuple[str, ...]:
    """DistilBERT's tokenizer gives types of tokens, for which its model has no parameter."""
    calls = {type(x).forward for x in module.modules()}
    is_read = any("token_type_ids" in inspect.signature(x).parameters for x in calls)
    return () if is_read else ("token_type_ids",)


def examples_for(module: Any, head: str | None, sizes: Sizes) -> Iterator[Example]:
    """Several, where the config leaves the layout of the input open."""
    config, formal = module.config, inspect.signature(module.forward).parameters
    name = "input_ids" if head == "causal_lm" else module.main_input_name
    names = [name] if isinstance(name, str) else list(name)
    if head != "causal_lm" and {"input_ids", "pixel_values"} <= formal.keys() and not head:
        names = ["input_ids", "pixel_values"]
    dtype = next(x.dtype for x in module.parameters() if x.is_floating_point())
    for main, axes in _main_inputs(module, names[0], sizes):
        tensors = {names[0]: main}
        tensors |= {x: y for x in names[1:] for y, _ in _main_inputs(module, x, sizes)}
        defaults, tokens = {}, list[str]()
        if axes and "attention_mask" in formal:
            defaults["attention_mask"] = Default(names[0], axes, 1)
        has_types = "token_type_ids" in formal and bool(getattr(config, "type_vocab_size", None))
        if has_types and head != "causal_lm" and names[0] == "input_ids":
            defaults["token_type_ids"] = Default(names[0], axes, 0)
        if "decoder_input_ids" in formal and head in ("seq2seq", None):
            tensors["decoder_input_ids"] = _ids(config, sizes.rows, sizes.tokens)
            if "decoder_attention_mask" in formal:
                defaults["decoder_attention_mask"] = Default("decoder_input_ids", (0, 1), 1)
        for key, (like, own_axes, value) in defaults.items():
            tensors[key] = torch.full([tensors[like].shape[x] for x in own_axes], value)
        if head == "causal_lm" and _takes_positions(module, formal):
            tensors["position_ids"] = torch.arange(sizes.tokens).repeat(sizes.rows, 1)
        if head in ("causal_lm", "seq2seq"):
            tokens = [x for x in tensors if head == "causal_lm" or x.startswith("decoder_")]
        tensors = {k: x.to(dtype) if x.is_floating_point() else x for k, x in tensors.items()}
        yield Example(tensors, defaults, tuple(tokens))


def given_example(module: Any, example: Any) -> Example:
    """The user's own, with two rows or more, since PyTorch would fix a batch of one."""
    if not isinstance(example, Mapping) or not all(hasattr(x, "shape") for x in example.values()):
        raise ex.ConfigError("example is a dict of arrays, as a processor gives it.")
    dtype = next(x.dtype for x in module.parameters() if x.is_floating_point())
    tensors = {name: as_tensor(x) for name, x in example.items()}
    if all(x.shape[:1] == (1,) for x in tensors.values()):
        tensors = {name: torch.cat([x, x]) for name, x in tensors.items()}
    return Example({k: x.to(dtype) if x.is_floating_point() else x for k, x in tensors.items()}, {})
