"""The folders of GPT-2, and its pickles from before it had a config."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

import embrax as ex
from embrax.core.node import Layout
from embrax.core.static import FrozenDict, Static
from embrax.models.hub.format import Format, Reading, Writing, construct, renamed
from embrax.models.hub.generation import with_generation_config
from embrax.models.hub.source import Pretrained

_END_OF_TEXT = 50256
_TRANSPOSED = ("h.*.c_*.weight",)
_ALIASES = {
    "max_position_embeddings": "n_positions",
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
}
"""The other families' names for the sizes. In a file that has both, transformers takes these."""


class GPT2Format(Format):
    def depth(self, source: Pretrained) -> tuple[str, int]:
        key = "num_hidden_layers" if "num_hidden_layers" in source.config else "n_layer"
        return key, source.get(key, int, 0)

    def build(
        self, cls: Any, source: Pretrained, num_labels: int | None, settings: Mapping[str, Any]
    ) -> Any:
        if num_labels:
            raise ex.ConfigError(
                "GPT2 has no classifier, so it takes no num_labels. Put an nn.Linear on "
                "model.features(input_ids) in a module of your own."
            )
        source.require("model_type", "gpt2")
        source.require("scale_attn_weights", True)
        source.require("is_causal", True, None)
        source.require("scale_attn_by_inverse_layer_idx", False)
        if "activation_function" not in settings:
            source.require("activation_function", *cls.config_type.gelu_forms)
        read = dict.fromkeys(("bos_token_id", "eos_token_id"), _END_OF_TEXT)
        read |= source.fields(cls.config_type)
        read |= {own: source.get(x, int) for x, own in _ALIASES.items() if x in source.config}
        model = construct(cls, source, read | cls.config_type.spelled_out(settings))
        return with_generation_config(model, source, settings, _END_OF_TEXT)

    def reading(self, model: Any, source: Pretrained) -> tuple[Any, Reading]:
        rename = {r"^transformer\.": ""}
        shapes = dict(zip(renamed(source.tensors, rename)[1], source.tensors.values(), strict=True))
        # transformers stores these weights as (in, out), and ex.save as (out, in).
        first, width = shapes.get("h.0.attn.c_attn.weight"), model.config.n_embd
        as_saved = first is not None and first.shape == (3 * width, width)
        return model, Reading(rename, r"\.attn\.(masked_)?bias$", () if as_saved else _TRANSPOSED)

    def writing(self, model: Any) -> Writing:
        content = _config_of_layers(model, model.config).to_json("GPT2LMHeadModel", None)
        content |= {alias: content[own] for alias, own in _ALIASES.items() if alias in content}
        rename = {"^(?!lm_head)": "transformer."}
        return Writing(content, model.generation_config, rename, _TRANSPOSED)

    def torch_name(self, model: Any, path: str) -> str:
        return path if path.startswith("lm_head") else f"transformer.{path}"


def _config_of_layers(model: Any, config: Any) -> Any:
    """`config`, with what the layers now say. A layer of the user's own says nothing."""
    layers, params = ex.modules(model), ex.params(model)

    def setting(path: str, name: str) -> Any:
        return getattr(layers.get(path), name, None)

    words, places = (getattr(setting(x, "weight"), "shape", (None, None)) for x in ("wte", "wpe"))
    found = {
        "vocab_size": words[0],
        "n_positions": places[0],
        "n_embd": words[1] or places[1] or setting("h.0.attn.c_attn", "in_features"),
        "n_layer": len(model.h),
        "n_head": setting("h.0.attn", "n_head"),
        "resid_pdrop": setting("h.0.drop", "p"),
        "embd_pdrop": setting("drop", "p"),
        "attn_pdrop": setting("h.0.attn", "dropout"),
        "layer_norm_epsilon": setting("ln_f", "eps"),
        "tie_word_embeddings": "lm_head.weight" not in params,
    }
    inner, form = setting("h.0.mlp.c_fc", "out_features"), setting("h.0.mlp.act", "approximate")
    if inner != (config.n_inner or 4 * (found["n_embd"] or config.n_embd)):
        found["n_inner"] = inner
    if form != config.gelu_forms[config.activation_function]:
        found["gelu_approximation"] = form
    return config.changed({name: x for name, x in found.items() if x is not None})


def layout_with_config(model: Any, old: Layout) -> Layout:
    """For a pickle of 0.1, which has its settings in its layers, and its stop token in a field."""
    held = {name: x.value for name, x in old.statics.items()}
    stop, generation = held.get("eos_token_id"), held.get("generation_config")
    tokens = None if stop is None else np.asarray(stop).tolist()
    config = _config_of_layers(model, model.config_type(eos_token_id=tokens))
    generation = FrozenDict({"eos_token_id": stop, **generation}) if generation else None
    statics = {**old.statics, "config": Static(config), "generation_config": Static(generation)}
    order = [field.name for field in dataclasses.fields(model) if field.name in statics]
    return dataclasses.replace(old, statics={name: statics[name] for name in order})
