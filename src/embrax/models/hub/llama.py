"""The folders of Llama, Mistral, Qwen2 and Qwen3."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

import embrax as ex
from embrax.models.hub.format import Format, Reading, Writing, construct
from embrax.models.hub.generation import with_generation_config
from embrax.models.hub.source import Pretrained
from embrax.models.rotary import ORIGINAL, is_rotary_setting, with_base_of

_HEADS = {"ForCausalLM": "causal_lm", "ForSequenceClassification": "sequence"}
_QWEN = {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"intermediate_size": 14336, "max_position_embeddings": 131072},
    "qwen2": _QWEN | {"num_key_value_heads": 32},
    "qwen3": _QWEN | {"num_key_value_heads": 32, "head_dim": 128},
}
_DEFAULTS["mistral"] |= {"num_key_value_heads": 8, "sliding_window": 4096}
_BIASES = {"attention_bias": ("llama", "qwen3"), "mlp_bias": ("llama",)}
"""The model types in which transformers heeds these settings."""
_UNREAD_ROTARY = "_unread_rope_parameters"


class LlamaFormat(Format):
    heads = "lm_head", "score"
    dropouts: ClassVar[Mapping[str, str]] = {"attention_dropout": r"\.self_attn$"}

    def build(
        self, cls: Any, source: Pretrained, num_labels: int | None, settings: Mapping[str, Any]
    ) -> Any:
        kind = source.require("model_type", *_DEFAULTS)
        source.require("is_causal", True, None)
        source.require("rope_interleaved", False)
        read = _DEFAULTS[kind] | source.fields(cls.config_type)
        idle = [key for key, kinds in _BIASES.items() if kind not in kinds]
        if (windows := _windows(source, kind, settings)) is None:
            idle += ["sliding_window", "layer_types"]
        read = {key: x for key, x in read.items() if key not in idle} | (windows or {})
        rope, unread = _rope_parameters(source)
        if "rope_parameters" in settings:
            rope, unread = with_base_of(rope, settings["rope_parameters"]), {}
        head = source.head(_HEADS, "causal_lm", settings, num_labels and "sequence")
        read |= {"head": head, "num_labels": num_labels or source.num_labels(), **settings}
        read["rope_parameters"] = rope
        source = source.with_settings({_UNREAD_ROTARY: unread} if unread else {})
        model = construct(cls, source, read, "rope_theta", "rope_scaling")
        if head != "causal_lm":
            return model
        return with_generation_config(model, source, settings, None if "qwen" in kind else 2)

    def reading(self, model: Any, source: Pretrained) -> tuple[Any, Reading]:
        rename = {r"^(embed_tokens|layers|norm)\.": r"model.\1."}
        absent = [f"^{name}" for name in self.heads if getattr(model, name) is None]
        return model, Reading(rename, "|".join([r"rotary_emb\.inv_freq$", *absent]))

    def writing(self, model: Any) -> Writing:
        params = ex.params(model)
        found = {"vocab_size": model.vocab_size, **self.edited_rates(model)}
        ending = "Model" if model.score is None else "ForSequenceClassification"
        if model.lm_head is not None:
            ending = "ForCausalLM"
            found["tie_word_embeddings"] = "lm_head.weight" not in params
        config = model.config.changed(found)
        labels = params["score.weight"].shape[0] if "score.weight" in params else None
        content = config.to_json(config.model_type.title() + ending, labels)
        if config.name_or_path is None:  # Left out, a reader would take its default for a stop.
            content.setdefault("eos_token_id", None)
        content["head_dim"] = config.head_size
        content["num_key_value_heads"] = config.num_key_value_heads or config.num_attention_heads
        _write_rotary(config, content)
        _write_windows_and_biases(config, content)
        return Writing(content, model.generation_config)

    def torch_name(self, model: Any, path: str) -> str:
        return path.removeprefix("model.") if model.config.head is None else path


def _rope_parameters(source: Pretrained) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that transformers reads, and the rest. Older files have them in three places."""
    inner = source.get("rope_scaling", dict, None) or source.get("rope_parameters", dict, None)
    outer = {key: source.get(key, float, None) for key in ("rope_theta", "partial_rotary_factor")}
    found = {key: x for key, x in outer.items() if x is not None} | (inner or {})
    if original := source.get(ORIGINAL, int, None):
        found[ORIGINAL] = original
    unread = {key: x for key, x in found.items() if not is_rotary_setting(key, x)}
    return {key: x for key, x in found.items() if key not in unread}, unread


def _windows(source: Pretrained, kind: str, settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """`None` where transformers ignores the file's windows."""
    if kind == "mistral":
        return {}
    if kind == "llama":
        source.require("sliding_window", None, source.get("max_position_embeddings", int, 2048))
    if kind == "llama" or not source.get("use_sliding_window", bool, False):
        return None
    first, depth = source.get("max_window_layers", int, 28), settings.get("num_hidden_layers")
    depth = depth if isinstance(depth, int) else source.get("num_hidden_layers", int, 32)
    kinds = ["sliding_attention" if i >= first else "full_attention" for i in range(depth)]
    window = source.get("sliding_window", int | None, 4096)
    return {"sliding_window": window, "layer_types": source.config.get("layer_types") or kinds}


def _write_rotary(config: Any, content: dict[str, Any]) -> None:
    """In both spellings, so that transformers 4 and 5 build the same model."""
    rope = content.pop(_UNREAD_ROTARY, {}) | dict(config.rope_parameters or {})
    rope["rope_theta"] = rope.get("rope_theta") or 10000.0
    scaling = {key: x for key, x in rope.items() if key != "rope_theta"}
    rope.setdefault("rope_type", rope.get("type", "default"))
    content |= {"rope_parameters": rope, "rope_theta": rope["rope_theta"]}
    content["rope_scaling"] = None if rope["rope_type"] == "default" else scaling
    if content.get(ORIGINAL):  # This one overrules that among the parameters.
        content[ORIGINAL] = rope.get(ORIGINAL) or config.max_position_embeddings


def _write_windows_and_biases(config: Any, content: dict[str, Any]) -> None:
    """A setting that this model type ignores goes back as it was read."""
    kind, windows, others = config.model_type, config.windows, json.loads(config.others)
    idle = [key for key, kinds in _BIASES.items() if kind not in kinds]
    if "qwen" in kind:
        content["layer_types"] = [f"{'sliding' if x else 'full'}_attention" for x in windows]
        if any(windows):
            content["use_sliding_window"] = True
            content["max_window_layers"] = next(i for i, x in enumerate(windows) if x)
        elif config.sliding_window is None:
            content["use_sliding_window"] = False
            idle.append("sliding_window")
    elif kind == "llama" and config.sliding_window is None:
        is_whole = others.get("sliding_window") == config.max_position_embeddings
        idle += ["layer_types", *["sliding_window"] * is_whole]
    content |= {key: others[key] for key in idle if key in others}
    if content["layer_types"] is None:
        del content["layer_types"]
