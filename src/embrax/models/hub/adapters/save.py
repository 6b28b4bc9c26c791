"""Writing a model's adapters, with all else in which it differs from its base."""

import collections
import json
import os
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import embrax as ex
from embrax import nn
from embrax.core.edit.query import require_initialized
from embrax.core.paths import join
from embrax.models.hub.adapters import names
from embrax.models.hub.adapters.config import NARROWING, layer_settings
from embrax.models.hub.adapters.fingerprint import fingerprint
from embrax.models.hub.adapters.names import Tensor, torch_name
from embrax.models.hub.companions import companions_of_adapter
from embrax.models.hub.config import HubConfig
from embrax.models.hub.folder import ADAPTER, Weights, write_folder
from embrax.nn.lora import classifiers_of, notes_of
from embrax.records.record import Record, ancestors

_TASKS = {"sequence": "SEQ_CLS", "token": "TOKEN_CLS", "question_answering": "QUESTION_ANS"}
_TASKS["seq2seq"] = "SEQ_2_SEQ_LM"
_PEFT_EMBEDDINGS = "embed_tokens", "lm_head"


def save_adapter(
    model: ex.Module, folder: str | os.PathLike[str], *, base_model: str | None = None
) -> None:
    """Writes the adapters as peft does, with a fingerprint of the base model's weights.

    With them go any classifier, a vocabulary of another size, and whatever else is not frozen.
    `base_model` is the name to record for the base, by default the one that it was loaded by.
    """
    require_initialized("save_adapter", model)
    adapters = names.adapters_of(model)
    if not adapters:
        raise ex.ConfigError(f"{type(model).__name__} has no adapter to save. See nn.add_lora.")
    if "" in adapters:
        raise ex.ConfigError(
            "peft's format names each adapter by its layer, so it cannot hold a lone LoRA. "
            "Use ex.save(model, path), or put the layer in an nn.Sequential."
        )
    notes = json.loads(next(filter(None, map(notes_of, adapters.values())), "{}"))
    loaded, base = notes.get("config", {}), nn.without_lora(model)
    tensors = names.tensors_of(base)
    config, keys = contents(base, tensors, adapters, loaded, notes.get("tensors", ()))
    if config == notes.get("stands_for"):
        config = loaded
    else:
        config = {key: x for key, x in loaded.items() if key not in NARROWING} | config
    loaded_for = loaded.get("base_model_name_or_path")
    name = base_model or names.setting_of(model, "name_or_path") or loaded_for
    config["base_model_name_or_path"] = None if name is None else os.fspath(name)
    if name != loaded_for and config.get("revision"):
        config["revision"] = None

    plain = ex.to_record(base)
    arrays = {
        key: nn.dequantize(tensors[path].layer).weight
        if tensors[path].is_quantized
        else plain[path]
        for path, key in keys.items()
    }
    settings = {}
    for path, layer in adapters.items():
        for side, array in (("A", layer.lora_A), ("B", layer.lora_B)):
            key = f"{names.PREFIX}{torch_name(model, path)}.lora_{side}.weight"
            arrays[key], settings[key] = array, {"alpha": layer.alpha}
    rates = {torch_name(model, path): x.dropout.p for path, x in adapters.items()}
    usual = config.get("lora_dropout", 0.0)
    extras = {torch_name(model, path): tensors[path] for path in keys}
    own = {
        "lora_dropout": usual,
        "dropout": {name: x for name, x in rates.items() if x != usual},
        "trained": [name for name, x in extras.items() if x.changes_in_training],
        "resized": [name for name, x in extras.items() if x.is_resized],
    }
    rest = {torch_name(model, path): x for path, x in tensors.items() if path not in keys}
    metadata = {names.METADATA_KEY: own, names.FINGERPRINT_KEY: fingerprint(rest)}
    weights = Weights(
        Record(arrays, settings=settings),
        [key for key in keys.values() if names.is_transposed(model, key)],
        metadata={key: json.dumps(x) for key, x in metadata.items()},
    )
    of_model = getattr(model, "config", None)
    companions = companions_of_adapter(of_model) if isinstance(of_model, HubConfig) else {}
    texts = {names.CONFIG: config}
    write_folder(folder, ADAPTER, {names.WEIGHTS: weights}, texts, list(companions.values()))


class Contents(NamedTuple):
    """An adapter's config, and by path the key of each of the base's tensors in its file."""

    config: dict[str, Any]
    keys: dict[str, str]


def contents(
    base: ex.Module,
    tensors: dict[str, Tensor],
    adapters: dict[str, nn.LoRA],
    loaded_config: dict[str, Any],
    loaded_tensors: Collection[str],
) -> Contents:
    adapted = {above for path in adapters for above in (path, *ancestors(path))}
    everything = [torch_name(base, path) for path in ex.modules(base)]
    wanted, whole = _beside_adapters(base, tensors, adapted, loaded_tensors)

    # peft takes a name for the end of others too, and fails if the file lacks their tensors.
    counts = collections.Counter(x for name in everything for x in names.endings(name))
    copied = sorted(torch_name(base, x) for x in whole)
    copied = [x for x in copied if counts[x] == 1 and re.fullmatch(r"[\w.-]+", x)]
    biased = {
        x.layer_path
        for path, x in tensors.items()
        if _is_bias(path) and x.changes_in_training and whole.isdisjoint(ancestors(path))
    }
    vocabulary = [tensors[x] for x in names.vocabulary_of(tensors)]
    is_tied = len(vocabulary) == 2 and vocabulary[0].leaf.path == vocabulary[1].leaf.path
    is_tie_copied = is_tied and all(torch_name(base, x.layer_path) in copied for x in vocabulary)
    # With a task, peft makes the classifier a copy, which can hold no adapter.
    has_adapted_head = any(head[:-1] in adapted for head in classifiers_of(base))
    named = {torch_name(base, path): x for path, x in adapters.items()}
    config = {
        "peft_type": "LORA",
        "task_type": None if has_adapted_head else _task(base) or loaded_config.get("task_type"),
        **layer_settings(named, everything, loaded_config.get("use_rslora", False)),
        "modules_to_save": copied or None,
        "fan_in_fan_out": names.is_gpt2(base),
        "bias": "all" if biased - adapters.keys() else "lora_only" if biased else "none",
        "inference_mode": True,
    }
    keeps_tie = is_tie_copied and any(x.rpartition(".")[2] in _PEFT_EMBEDDINGS for x in copied)
    if keeps_tie or "ensure_weight_tying" in loaded_config:
        config["ensure_weight_tying"] = keeps_tie

    def key(path: str) -> str:
        layer = tensors[path].layer_path
        inside = join(layer, "base_layer", path.rpartition(".")[2]) if layer in adapters else path
        return names.PREFIX + torch_name(base, inside)

    return Contents(config, {path: key(path) for path in tensors if path in wanted})


def _is_bias(path: str) -> bool:
    return path.rpartition(".")[2] == "bias"


def _task(model: ex.Module) -> str | None:
    """What peft's `AutoPeftModelFor...` classes choose by."""
    is_language = hasattr(model, "empty_cache") and getattr(model, "lm_head", None) is not None
    return _TASKS.get(str(names.setting_of(model, "head"))) or (
        "CAUSAL_LM" if is_language else None
    )


def _beside_adapters(
    base: ex.Module, tensors: dict[str, Tensor], adapted: set[str], loaded: Collection[str]
) -> tuple[set[str], set[str]]:
    """The tensors that may not be the base model's, and the modules that peft is to copy."""
    heads = classifiers_of(base)
    # A classifier's file may have had no pooler, which is then random.
    heads += ("bert.pooler.",) * any(path.startswith(heads) for path in tensors)
    trained = {path for path, x in tensors.items() if x.changes_in_training}
    wanted = trained | {path for path in tensors if path.startswith(heads)}
    whole = {head[:-1] for head in heads if any(path.startswith(head) for path in wanted)}
    whole |= {tensors[path].layer_path for path in trained if not _is_bias(path)}
    wanted |= {path for path, x in tensors.items() if x.is_resized} | (tensors.keys() & loaded)

    vocabulary = names.vocabulary_of(tensors)
    size = names.setting_of(base, "vocab_size")
    if vocabulary and size not in (None, tensors[vocabulary[0]].shape[0]):
        wanted.update(vocabulary)
    matrices = {path: tensors[path] for path in vocabulary if not _is_bias(path)}
    is_untied = len({x.leaf.path for x in matrices.values()}) > 1
    if is_untied and names.setting_of(base, "tie_word_embeddings") and wanted & matrices.keys():
        whole |= {x.layer_path for x in matrices.values()}  # Only a copy leaves peft's tie.

    whole -= {"", *adapted}
    whole = {path for path in whole if whole.isdisjoint(ancestors(path))}
    wanted |= {path for path in tensors if not whole.isdisjoint(ancestors(path))}
    sources = {tensors[path].leaf.path for path in wanted}
    return {path for path, x in tensors.items() if x.leaf.path in sources}, whole
