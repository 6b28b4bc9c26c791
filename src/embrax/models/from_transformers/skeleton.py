"""transformers' module for a config. Its large weights are never written, and take no memory."""

import contextlib
import functools
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
import transformers
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto

import embrax as ex
from embrax import nn
from embrax.core.paths import suggest
from embrax.interop.convert.schema import numpy_dtype
from embrax.interop.runtime.modules import to_numpy
from embrax.models.converted.model import constant
from embrax.models.hub.config import carried
from embrax.models.hub.loading import MOST_BLOCKS
from embrax.models.hub.source import Pretrained

_TASKS: dict[str | None, tuple[str, ...]] = {
    "seq2seq": ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"),
    "causal_lm": ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"),
    "masked_lm": ("MASKED_LM",),
    "sequence": ("SEQUENCE_CLASSIFICATION",),
    "token": ("TOKEN_CLASSIFICATION",),
    "question_answering": ("QUESTION_ANSWERING",),
    "image": ("IMAGE_CLASSIFICATION",),
    "audio": ("AUDIO_CLASSIFICATION",),
    "ctc": ("CTC",),
    None: (),
}
_CLASSIFIERS = "sequence", "token", "image", "audio"
ADAPTIVE_ROTARY = "dynamic", "longrope"
_TURNED_OFF = {"use_cache": False, "rescale_every": 0}
"""The second divides weights in place, so that float16 does not overflow. The norms undo it."""
_LARGEST_COPIED = 1 << 16
_LAYERS = torch.nn.Linear, torch.nn.Embedding, torch.nn.Conv1d, torch.nn.Conv2d


def class_names(model_type: str, head: str | None) -> list[str]:
    """Those that transformers has for a model type with this head, the usual one first."""
    tables = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _TASKS[head]] or ["MODEL_MAPPING_NAMES"]
    found = (getattr(modeling_auto, table).get(model_type, ()) for table in tables)
    return [name for names in found for name in ([names] if isinstance(names, str) else names)]


def _class_name(source: Pretrained, settings: Mapping[str, Any], num_labels: int | None) -> str:
    kind, named = source.config["model_type"], source.get("architectures", tuple[str, ...], None)
    own = named[0] if named and hasattr(transformers, named[0]) else None
    if "head" in settings:
        heads = [settings["head"]]
    elif num_labels is not None:
        heads = sorted(_CLASSIFIERS, key=lambda head: own not in class_names(kind, head))
    elif own is not None:
        return str(own)
    elif named and "auto_map" in source.config:
        raise _remote_code(source, "architectures")
    else:
        first = "seq2seq" if source.config.get("is_encoder_decoder") else "causal_lm"
        heads = [first, None] if not class_names(kind, "masked_lm") else [None]
    for name in (x for head in heads if head in _TASKS for x in class_names(kind, head)):
        return name
    known = ", ".join(repr(head) for head in _TASKS if class_names(kind, head)) or "none"
    raise ex.ConfigError(f"transformers has no {kind} with head={heads[0]!r}. It has {known}.")


def _remote_code(source: Pretrained, key: str) -> ex.ConfigError:
    return source.refusal(
        key,
        "transformers has no class for it, and embrax never runs the remote code of its auto_map. "
        "If you trust that code, load the model in PyTorch, and convert it with ex.from_torch",
    )


def _require_usual_depth(source: Pretrained, content: Mapping[str, Any]) -> None:
    for key, value in content.items():
        if isinstance(value, dict):
            _require_usual_depth(source, value)
        elif key.endswith(("layers", "n_layer")) and type(value) is int and value > MOST_BLOCKS:
            raise ex.ConfigError(
                f"{source.config_file} asks for {value:,} blocks with {key!r}, and {MOST_BLOCKS:,} "
                "are converted at most. Correct the file."
            )


def content_of(
    source: Pretrained, settings: Mapping[str, Any], num_labels: int | None
) -> dict[str, Any]:
    """The `config.json` of the model that is asked for."""
    if source.config["model_type"] not in transformers.CONFIG_MAPPING:
        if "auto_map" in source.config:
            raise _remote_code(source, "model_type")
        raise source.refusal(
            "model_type",
            f"transformers {transformers.__version__} has no such type. Upgrade it, or load the "
            "model in PyTorch, and convert it with ex.from_torch(model, example_input)",
        )
    content = carried(source.config)
    changes = {name: x for name, x in settings.items() if name != "head"}
    _require_usual_depth(source, content | changes)
    if changes:
        config = config_of(source, content)
        aliases = config.attribute_map
        for name in (x for x in changes if not hasattr(config, x)):
            nearest = suggest(name, config.to_dict()).replace("paths", "settings")
            raise ex.ConfigError(f"{type(config).__name__} has no setting {name!r}. {nearest}")
        content |= {aliases.get(name, name): x for name, x in changes.items()}
    if num_labels is not None and num_labels != len(content.get("id2label") or ()):
        content = carried(content, ("num_labels", "_num_labels", "problem_type"))
        content["id2label"] = {str(i): f"LABEL_{i}" for i in range(num_labels)}
        content["label2id"] = {f"LABEL_{i}": i for i in range(num_labels)}
    return content | {"architectures": [_class_name(source, settings, num_labels)]}


def config_of(source: Pretrained, content: Mapping[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder, _refusing(source):
        Path(folder, "config.json").write_text(json.dumps(content, default=dict))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def head_of(module: Any) -> str | None:
    kind, name = module.config.model_type, type(module).__name__
    if module.can_generate() and module.get_output_embeddings() is not None:
        return "seq2seq" if module.config.is_encoder_decoder else "causal_lm"
    heads = (x for x in _TASKS if name in class_names(kind, x))
    return next(heads, name.partition("For")[2] or None)


@contextlib.contextmanager
def _refusing(source: Pretrained) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ex.ConfigError(
            f"transformers cannot build the model of {source.config_file}: "
            f"{type(error).__name__}: {error}"
        ) from error


def module_of(source: Pretrained, content: Mapping[str, Any], dtype: Any) -> Any:
    """In eval mode. Only its buffers and its small or fixed parameters have values."""
    config, before = config_of(source, content), torch.get_default_dtype()
    cls = getattr(transformers, content["architectures"][0])
    if cls.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    config.dtype = wanted = getattr(torch, jnp.dtype(dtype).name)
    for name in (x for x in config.sub_configs if getattr(config, x, None) is not None):
        getattr(config, name).dtype = wanted
    torch.set_default_dtype(wanted)
    try:
        with _refusing(source):
            with no_init_weights():
                module = cls(config)
            module.tie_weights()
            for owner in module.modules():
                for weight in owner.parameters(recurse=False):
                    is_large = isinstance(owner, _LAYERS) or weight.numel() > _LARGEST_COPIED
                    is_drawn = is_large and weight.ndim > 1 and weight.requires_grad
                    # transformers' initialisers pass over what is marked as loaded.
                    vars(weight).update(_is_hf_initialized=is_drawn, is_drawn=is_drawn)
            torch.default_generator.manual_seed(0)
            module.initialize_weights()
    finally:
        torch.set_default_dtype(before)
    _keep_in_float32(module, wanted)
    for part in module.modules():
        for name, off in _TURNED_OFF.items():
            if getattr(getattr(part, "config", None), name, off):
                setattr(part.config, name, off)
        if kinds := vars(part).get("rope_type"):
            part.rope_type = _without_dynamic(kinds)
    return module.eval()


def _without_dynamic(kinds: Any) -> Any:
    """Rotary positions that adapt to the length do so only past the context, which is refused."""
    if isinstance(kinds, dict):
        return {name: _without_dynamic(x) for name, x in kinds.items()}
    return "default" if kinds in ADAPTIVE_ROTARY else kinds


def _keep_in_float32(module: Any, dtype: Any) -> None:
    lists = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * (dtype == torch.float16)]
    names = [x for name in lists for x in getattr(module, name, None) or ()]
    for path, weight in module.named_parameters() if dtype.itemsize < 4 else ():
        if any(f".{name}." in f".{path}." for name in names):
            is_drawn = vars(weight).get("is_drawn")
            weight.data = torch.empty(weight.shape) if is_drawn else weight.data.float()


def placeholder_of(std: float, tensor: Any, path: str) -> Any:
    """What stands for a tensor until it is loaded, or `init` draws it."""
    if not tensor.is_floating_point():
        return jnp.asarray(to_numpy(tensor))
    is_drawn = vars(tensor).get("is_drawn")
    draw = nn.init.normal(std=std) if is_drawn else functools.partial(constant, _compact(tensor))
    return ex.lazy(tensor.shape, draw, numpy_dtype(tensor.dtype))


def _compact(tensor: Any) -> Any:
    values = to_numpy(tensor)
    return np.array(values.flat[0] if values.size and (values == values.flat[0]).all() else values)
