"""LoRA adapters in peft's folder format."""

import collections
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax.numpy as jnp

import embrax as ex
from embrax import nn
from embrax.core.checks import require_module
from embrax.core.edit.query import require_initialized
from embrax.core.errors import warn
from embrax.core.node import ties
from embrax.models.hub.folder import ADAPTER, Weights, write_folder
from embrax.models.hub.source import Pretrained
from embrax.records.formats.opening import open_weights

M = TypeVar("M", bound=ex.Module)

_CONFIG, _WEIGHTS, _PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
_BODY = r"^(model|transformer|bert|roberta|vit)\."
_UNDERSTOOD = {
    *(
        "peft_type",
        "r",
        "lora_alpha",
        "lora_dropout",
        "rank_pattern",
        "alpha_pattern",
        "use_rslora",
    ),
    # The file's tensors show what these chose.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "fan_in_fan_out", "init_lora_weights"),
    # These change no result.
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "megatron_core", "qalora_group_size", "runtime_config", "eva_config"),
}


def _torch_name(model: Any, path: str) -> str:
    """What transformers calls the module or parameter at `path`."""
    return str(model.torch_name(path)) if hasattr(type(model), "torch_name") else path


def _base_name(model: Any) -> str | None:
    return getattr(getattr(model, "config", None), "name_or_path", None) or None


def _task(model: Any) -> str | None:
    """What peft's `AutoPeftModelFor...` classes choose by."""
    tasks = {"sequence": "SEQ_CLS", "token": "TOKEN_CLS", "question_answering": "QUESTION_ANS"}
    is_language = hasattr(model, "empty_cache") and getattr(model, "lm_head", None) is not None
    head = getattr(getattr(model, "config", None), "head", "")
    return "CAUSAL_LM" if is_language else tasks.get(head)


def _is_target(name: str, targets: Any) -> bool:
    if isinstance(targets, str):
        return bool(re.fullmatch(targets, name))
    return any(f".{name}".endswith(f".{target}") for target in targets or ())


def _adapters(model: ex.Module) -> dict[str, nn.LoRA]:
    return {path: x for path, x in ex.modules(model).items() if isinstance(x, nn.LoRA)}


def save_adapter(
    model: ex.Module, folder: str | os.PathLike[str], *, base_model: str | None = None
) -> None:
    """Writes the adapters as peft does, with any classifier and whatever else is trainable.

    `base_model` is the name to record for the base, by default the one that it was loaded by.
    """
    require_initialized("save_adapter", model)
    adapters = _adapters(model)
    if not adapters:
        raise ex.ConfigError(f"{type(model).__name__} has no adapter to save. See nn.add_lora.")
    params, heads = ex.params(model), tuple(f"{x}." for x in getattr(model, "classifiers", ()))
    heads += ("bert.pooler.",) * any(path.startswith(heads) for path in params)
    wanted = {*ex.trainable(model), *(path for path in params if path.startswith(heads))}
    wanted |= {f"{path}.lora_{side}" for path in adapters for side in "AB"}
    wanted |= {alias for alias, source in ties(model).items() if source in wanted}
    record = ex.to_record(model)
    whole = {
        path.rpartition(".")[0] for path in wanted if not re.search(r"lora_[AB]$|base_layer", path)
    }
    holders = {x for x in whole if not x or any(path.startswith(f"{x}.") for path in adapters)}
    whole -= holders
    wanted |= {path for path in record if path.rpartition(".")[0] in whole}
    # peft fails if it is told of both a head, which it knows of itself, and a part of that head.
    plain = [x for x in heads if not any(f"{path}.".startswith(x) for path in adapters)]
    whole = {next((x[:-1] for x in plain if f"{path}.".startswith(x)), path) for path in whole}
    tensors = {
        _PREFIX + re.sub(r"lora_[AB]$", r"\g<0>.weight", _torch_name(model, path)): record[path]
        for path in record
        if path in wanted
    }
    is_gpt2 = "gpt2" in getattr(model, "model_types", ())
    flipped = [x for x in tensors if is_gpt2 and re.search(r"\.c_\w+(\.base_layer)?\.weight$", x)]

    names = {_torch_name(model, path): x for path, x in adapters.items()}
    short = sorted({name.rpartition(".")[2] for name in names})
    everything = [_torch_name(model, path) for path in ex.modules(model)]
    is_enough = names.keys() == {name for name in everything if _is_target(name, short)}
    rank, alpha = collections.Counter((x.rank, x.alpha) for x in names.values()).most_common(1)[0][
        0
    ]
    config = {
        "peft_type": "LORA",
        "task_type": _task(model),
        "base_model_name_or_path": base_model or _base_name(model),
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": max(x.dropout.p for x in names.values()),
        "rank_pattern": {name: x.rank for name, x in names.items() if x.rank != rank},
        "alpha_pattern": {name: x.alpha for name, x in names.items() if x.alpha != alpha},
        "target_modules": short if is_enough else list(names),
        "modules_to_save": sorted(_torch_name(model, path) for path in whole) or None,
        "fan_in_fan_out": is_gpt2,
        "bias": "none",
        "inference_mode": True,
    }
    write_folder(folder, ADAPTER, {_WEIGHTS: Weights(tensors, flipped)}, {_CONFIG: config})


def load_adapter(
    model: M,
    folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    check_base: bool = True,
) -> M:
    """A copy of `model` with the adapters of a peft folder or Hub name, ready to train further.

    `check_base=False` accepts an adapter that names another base model, if its shapes fit.
    """
    require_module("load_adapter", model)
    source = Pretrained(folder, revision, _CONFIG)
    _check_options(source)
    if old := _adapters(model):
        model = ex.map_modules(model, lambda path, x: x.base_layer if path in old else x)
    pairs, others = _read(source, model)
    if check_base:
        _check_base_name(source, model)
    if kept := old.keys() - pairs.keys():
        raise ex.ConfigError(
            f"The model has an adapter at {min(kept)} already, and {source.name} has none for it. "
            "Call nn.merge_lora(model) first, or start from the base model."
        )

    for alias, origin in ties(model).items():
        if any(others.get(path, (None, False))[1] for path in (alias, origin)):
            # peft trains its own copy of a whole module, so the other end of the tie stays.
            owner, _, name = alias.rpartition(".")
            layer = ex.modules(model)[owner]
            model = ex.replace(
                model, {owner: ex.replace(layer, {name: jnp.copy(getattr(layer, name))})}
            )
    held = _leaves(model)
    model = ex.replace(model, {k: jnp.asarray(x, held[k].dtype) for k, (x, _) in others.items()})

    groups = collections.defaultdict(list)
    for path, (name, first, _) in pairs.items():
        patterns = source.get("alpha_pattern", dict, None) or {}
        alphas = (x for key, x in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", name))
        alpha = next(alphas, source.get("lora_alpha", float, 8))
        gain = math.sqrt(len(first)) if source.get("use_rslora", bool, False) else 1
        groups[len(first), alpha * gain].append(path)
    dropout = source.get("lora_dropout", float, 0.0)
    for (rank, alpha), paths in groups.items():
        model = nn.add_lora(model, *paths, rank=rank, alpha=alpha, dropout=dropout)
    arrays = {
        f"{k}.lora_{side}": x
        for k, pair in pairs.items()
        for side, x in zip("AB", pair[1:], strict=True)
    }
    held = _leaves(model)
    model = ex.replace(
        model, {path: jnp.asarray(x, held[path].dtype) for path, x in arrays.items()}
    )
    places = {path.replace(".base_layer.", "."): path for path in held}
    trained = [places[path] for path, (_, is_trained) in others.items() if is_trained]
    return ex.unfreeze(model, *trained) if trained else model


def _leaves(model: ex.Module) -> dict[str, Any]:
    held = ex.params(model) | ex.buffers(model)
    return held | {alias: held[source] for alias, source in ties(model).items()}


def _check_options(source: Pretrained) -> None:
    source.require("peft_type", "LORA")
    for key in source.config.keys() - _UNDERSTOOD:
        if source.config[key]:
            raise source.refusal(
                key, "embrax lacks that option. Merge the adapter in peft, and load the result"
            )
    if source.config.get("init_lora_weights", True) not in (
        True,
        False,
        "gaussian",
        "eva",
        "orthogonal",
    ):
        raise source.refusal(
            "init_lora_weights",
            "that start changes the base's weights. Have peft convert it to a plain LoRA",
        )


def _check_base_name(source: Pretrained, model: ex.Module) -> None:
    theirs, ours = source.get("base_model_name_or_path", str, None), _base_name(model)
    if not theirs or not ours or Path(theirs).name.lower() == Path(ours).name.lower():
        return
    message = (
        f"{source.name} is an adapter for the base model {theirs}, but this model is {ours}. "
        "Load that base, or pass check_base=False if they have the same weights."
    )
    if all(re.fullmatch(r"\w[\w.-]*/[\w.-]+", x) and not os.path.isdir(x) for x in (theirs, ours)):
        raise ex.ConfigError(message)
    if os.path.isdir(theirs) and os.path.isdir(ours) and not os.path.samefile(theirs, ours):
        warn(message)


def _read(source: Pretrained, model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """By path, each adapter's name and matrices, and each other tensor and if it is trained."""
    file = source.find(_WEIGHTS) or source.find("adapter_model.bin")
    if file is None:
        raise FileNotFoundError(f"{source.name} has no {_WEIGHTS}.")
    with open_weights(file, "") as stored:
        # With bias="all", peft repeats some biases under its wrappers' names.
        keys = (x for x in stored.shapes if not re.search("modules_to_save|original_module", x))
        tensors = {key.removeprefix(_PREFIX): stored.read(key) for key in keys}
    layers, held = ex.modules(model), _leaves(model)
    # An adapter may be from the same model with or without its head, which shifts the names.
    names = {name: path for path in (*layers, *held) for name in (path, _torch_name(model, path))}
    names = {re.sub(_BODY, "", name): path for name, path in names.items()} | names

    def misfit(detail: str) -> ex.RecordError:
        base = source.config.get("base_model_name_or_path") or "that it was trained on"
        return ex.RecordError(
            f"{source.name} is an adapter for another base model: {detail}. Load the base {base}, "
            "with the same head."
        )

    def find(name: str) -> str:
        if (path := names.get(name, names.get(re.sub(_BODY, "", name)))) is None:
            raise misfit(f"{type(model).__name__} has no {name}")
        return path

    pairs, others = {}, {}
    for key, array in tensors.items():
        name, _, side = key.removesuffix(".weight").rpartition(".lora_")
        if not name:
            path = find(key.replace(".base_layer.", "."))
            is_flipped = "gpt2" in getattr(model, "model_types", ()) and ".c_" in key
            array = array.T if is_flipped else array
            if array.shape != held[path].shape:
                raise misfit(f"its {key} is {array.shape}, and the model's {held[path].shape}")
            others[path] = array, not key.endswith(".base_layer.weight")
            continue
        layer = layers.get(path := find(name))
        if side not in ("A", "B") or not isinstance(layer, nn.Linear | nn.QuantizedLinear):
            raise ex.ConfigError(
                f"{source.name} holds {key}, but embrax has plain adapters on Linear layers only. "
                "Merge the adapter in peft, and load the result."
            )
        first, second = (tensors.get(f"{name}.lora_{x}.weight") for x in "AB")
        if first is None or second is None or second.shape[1:] != first.shape[:1]:
            raise ex.RecordError(f"{file} is damaged: {name} lacks a matching lora_A or lora_B.")
        sizes = first.shape[1], second.shape[0]
        if sizes != (own := (layer.in_features, layer.out_features)):
            raise misfit(f"its {name} has inputs and outputs {sizes}, and the model's {own}")
        pairs[path] = name, first, second
    if not pairs:
        raise ex.RecordError(f"{file} holds no LoRA matrices.")
    if missed := _missed(source.config, model, layers, pairs):
        raise misfit(f"its target_modules take in {missed[0]}, for which it has no weights")
    return pairs, others


def _missed(config: Mapping[str, Any], model: Any, layers: Any, pairs: Any) -> list[str]:
    """The layers that the adapter names but lacks, as it would for a deeper model."""
    if config.get("layers_to_transform") is not None or config.get("exclude_modules"):
        return []
    linear = (x for x in layers if isinstance(layers[x], nn.Linear | nn.QuantizedLinear))
    in_blocks = (path for path in linear if re.search(r"\.\d+\.", path) and path not in pairs)
    return [x for x in in_blocks if _is_target(_torch_name(model, x), config.get("target_modules"))]
