"""A tiny model of any type, by shrinking its default config."""

import re

import torch
import transformers

from embrax.models.from_transformers.skeleton import class_names

VOCABULARY = 96
SIZES = {
    "vocab_size|.*_vocab_size|vocab_size_.*": VOCABULARY,
    "type_vocab_size": 2,
    "hidden_size|d_model|n_embd|emb_dim|dim|embed_dim|embedding_size|word_embed_proj_dim": 32,
    "lru_width|attention_hidden_size|input_embedding_size|output_embedding_size": 32,
    "embedding_dim|projection_dim|pooler_hidden_size|cross_attention_hidden_size": 32,
    ".*intermediate_size.*|.*ffn_dim|d_ff|dff|n_inner|d_inner|dim_ff": 48,
    "hidden_dim|.*ffn_hidden_size": 48,
    "(.*_)?num_(.*_)?heads?|n_heads?|.*attention_heads|(.*_)?n_(kv_)?heads": 4,
    "(.*_)?num_key_value_heads|num_kv_heads|num_query_groups": 2,
    "(.*_)?head_dim|d_kv|d_head|dim_head|kv_channels|attention_head_size": 8,
    "rotary_dim": 4,
    ".*lora_rank|index_topk|hidden_size_per_layer_input": 16,
    "(.*_)?num_(local_|routed_)?experts|n_routed_experts|zero_expert_num": 4,
    "num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": 2,
    "n_group|topk_group|n_groups|mamba_n_groups|mamba_ngroups|first_k_dense_replace": 1,
    "num_dense_layers|num_expert_group": 1,
    "num_kv_shared_layers|num_nextn_predict_layers": 0,
    "state_size|.*d_state|ssm_state_size|time_step_rank|mamba_dt_rank|(mamba_)?chunk_size": 8,
    "mamba_d_ssm": 64,
    "(mamba_d_head|mamba_head_dim|mamba_headdim)": 16,
    "sliding_window|window_size|attention_window_size": 5,
    "max_position_embeddings|n_positions|max_seq_len|max_target_positions|context_length": 128,
    "max_source_positions|num_mel_bins|num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
    "image_size": 64,
    "num_groups": 2,
    ".*layerdrop|mask_time_prob|router_jitter_noise": 0,
}
DEPTHS = "depth|num_hidden_layers|n_layers?|num_layers|num_blocks|(num_)?(en|de)coder_layers"
UNSET = "vocab_size|num_(experts_per|key_value|routed)|n_routed"
SPECIAL = {"pad": 0, "bos": 1, "eos": 2, "decoder_start": 1}
HYBRID = ["linear_attention", "full_attention", "linear_attention"]
OWN = {
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2}
    | {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "mlp"] * 3},
    "dots1": {"n_shared_experts": 1},
    "granitemoehybrid": {"layer_types": HYBRID},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    "longcat_flash": {"qk_head_dim": 16},
    "mamba2": {"head_dim": 16},
    "ministral": {"head_dim": 8},
    "reformer": {"axial_pos_embds_dim": [16, 16], "attn_layers": ["local"] * 3},
    "swin": {"embed_dim": 24, "window_size": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["hybrid", "linear_attention", "hybrid"]}
    | {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zamba2": {"layers_block_type": ["hybrid", "linear_attention", "hybrid"]}
    | {"hybrid_layer_ids": [0, 2], "num_key_value_heads": 4, "attention_head_dim": 16}
    | {"attention_hidden_size": 64},
    "zaya": {"num_experts_per_tok": 1},
}
"""For the types whose settings must agree in a way of their own."""


def shrunk(settings, depth):
    """The settings that differ from these in a tiny model."""
    changes = {}
    layers = next((x for k, x in settings.items() if re.fullmatch(DEPTHS, k)), None)
    for name, value in settings.items():
        sizes = [size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)]
        if isinstance(value, dict) and name.endswith("config"):
            kind = {key: value[key] for key in ("model_type",) if key in value}
            changes[name] = kind | shrunk(value, depth)
        elif re.fullmatch(DEPTHS, name) and type(value) is int:
            changes[name] = depth
        elif sizes and type(value) in (int, float) and value > 0:
            changes[name] = type(value)(sizes[-1])
        elif sizes and value is None and re.match(UNSET, name):
            changes[name] = sizes[-1]
        elif name == "rope_parameters" and "mrope_section" in (value or ()):
            changes[name] = value | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
        elif name == "attn_layer_indices":
            changes[name] = [1]
        elif re.search("token_(id|index)$|^(pad|bos|eos)_index$", name) and value is not None:
            changes[name] = SPECIAL.get(re.sub("_(token_id|index)$", "", name), VOCABULARY - 1)
        elif isinstance(value, list) and len(value) == layers:
            kinds = [x for i, x in enumerate(value) if x not in value[:i]]
            changes[name] = [kinds[i % len(kinds)] for i in range(depth)]
        elif name in ("conv_dim", "hidden_sizes") and isinstance(value, list | tuple):
            changes[name] = [16] * len(value)
        elif name == "depths" and isinstance(value, list | tuple):
            changes[name] = [1] * len(value)
    if "kv_lora_rank" in changes and "num_key_value_heads" in changes:
        changes["num_key_value_heads"] = 4
    return changes | OWN.get(settings.get("model_type"), {})


def tiny_module(kind, head, depth=3, **settings):
    """Its weights are moved away from the zeros and ones at which a fault could hide."""
    config_class = transformers.CONFIG_MAPPING[kind]
    defaults = config_class().to_dict()
    changes = shrunk(defaults, depth)
    if head == "causal_lm" and "is_decoder" in defaults:
        changes["is_decoder"] = True
    if defaults.get("is_encoder_decoder") and defaults.get("decoder_start_token_id") is None:
        changes["decoder_start_token_id"] = 1
    if head == "sequence" and defaults.get("pad_token_id") is None:
        changes["pad_token_id"] = 0
    config = config_class(**changes | settings)
    cls = getattr(transformers, class_names(kind, head)[0])
    if cls.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    with torch.device("meta"):
        count = sum(x.numel() for x in cls(config).parameters())
    if count > 5e6:
        raise ValueError(f"it keeps {count:,} parameters")
    torch.manual_seed(0)
    module = cls(config).eval()
    with torch.no_grad():
        for weight in (x for x in module.parameters() if x.requires_grad):
            weight.add_(0.1 * torch.randn_like(weight))
    return module
