"""Tiny models of transformers, timm and torchvision, and inputs for them at any batch size."""

import functools
import importlib
import sys
from pathlib import Path

import torch
import transformers as T

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 40, "max_position_embeddings": 32}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
IMAGE = SIZES | {"image_size": 16, "patch_size": 8}
BOTH = {"d_model": 16, "vocab_size": 40, "pad_token_id": 1, "decoder_start_token_id": 0}
for side in ("encoder", "decoder"):
    BOTH |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, length - 2 :] = 0
    return {"input_ids": torch.randint(3, 40, (batch, length)), "attention_mask": mask}


def labelled(batch, length):
    inputs = text(batch, length)
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def pairs(batch, length):
    return text(batch, length) | {"labels": torch.randint(3, 40, (batch, length - 1))}


def images(name, side):
    return lambda batch, _: {name: torch.randn(batch, 3, side, side)}


def speech(batch, length):
    ids = text(batch, length)["input_ids"]
    return {"input_features": torch.randn(batch, 8, 20), "decoder_input_ids": ids}


def sound(batch, length):
    return {"input_values": torch.randn(batch, 30 * length)}


def of_transformers(name, head, inputs, **settings):
    return lambda: getattr(T, name + head)(getattr(T, f"{name}Config")(**settings)), inputs


@functools.cache
def library(name):
    """From the folder that `make parity` fills. torchvision needs two operators declared."""
    if "torchvision" not in sys.modules:
        T.utils.is_torchvision_available()  # It remembers that there is none.
        for operator in ("nms", "qnms"):
            torch.library.define(
                f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor"
            )
    sys.path.append(str(Path(sys.prefix) / "vision"))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.pop()


def of_timm(name, side=32, **settings):
    return lambda: library("timm").create_model(name, num_classes=5, **settings), images("x", side)


def of_torchvision(build, side=32):
    return lambda: build(library("torchvision").models), images("x", side)


PIXELS, LM = images("pixel_values", 16), "ForCausalLM"
ARCHITECTURES = {
    "bert": of_transformers("Bert", "ForMaskedLM", labelled, **TEXT),
    "roberta": of_transformers("Roberta", "ForSequenceClassification", text, **TEXT),
    "albert": of_transformers("Albert", "Model", text, **TEXT, embedding_size=8),
    "deberta": of_transformers("DebertaV2", "Model", text, **TEXT, relative_attention=True),
    "gpt2": of_transformers("GPT2", "LMHeadModel", labelled, **TEXT),
    "llama": of_transformers("Llama", LM, labelled, **DECODER),
    "gemma2": of_transformers("Gemma2", LM, text, **DECODER, sliding_window=4),
    "bloom": of_transformers("Bloom", LM, text, vocab_size=40, hidden_size=16, n_layer=1, n_head=2),
    "opt": of_transformers("OPT", LM, text, **TEXT, ffn_dim=24, word_embed_proj_dim=8),
    "mixtral": of_transformers("Mixtral", LM, labelled, **DECODER, num_local_experts=4),
    "mamba": of_transformers(
        "Mamba", LM, lambda n, _: text(n, 5), vocab_size=40, hidden_size=16, num_hidden_layers=1
    ),
    "t5": of_transformers(
        "T5",
        "ForConditionalGeneration",
        pairs,
        vocab_size=40,
        d_model=16,
        d_kv=8,
        d_ff=24,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    ),
    "bart": of_transformers("Bart", "ForConditionalGeneration", pairs, **BOTH),
    "whisper": of_transformers(
        "Whisper",
        "ForConditionalGeneration",
        speech,
        **BOTH,
        num_mel_bins=8,
        max_source_positions=10,
    ),
    "wav2vec2": of_transformers(
        "Wav2Vec2",
        "ForCTC",
        sound,
        **SIZES,
        conv_dim=(8, 8),
        conv_stride=(5, 2),
        conv_kernel=(10, 3),
        layerdrop=0.0,
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        mask_time_prob=0.0,
    ),
    "vit": of_transformers("ViT", "ForImageClassification", PIXELS, **IMAGE),
    "dinov2": of_transformers("Dinov2", "Model", images("pixel_values", 24), **IMAGE),
    "swin": of_transformers(
        "Swin",
        "ForImageClassification",
        PIXELS,
        image_size=16,
        patch_size=2,
        embed_dim=8,
        depths=[2, 1],
        num_heads=[2, 2],
        window_size=4,
    ),
    "clip": of_transformers(
        "CLIP",
        "Model",
        lambda n, length: text(n, length) | PIXELS(n, 0),
        text_config=TEXT | {"eos_token_id": 2},
        vision_config=IMAGE,
    ),
    "segformer": of_transformers(
        "Segformer",
        "ForSemanticSegmentation",
        PIXELS,
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[8, 16],
        num_attention_heads=[1, 2],
        decoder_hidden_size=8,
    ),
    "timm-resnet": of_timm("test_resnet"),
    "timm-efficientnet": of_timm("test_efficientnet", drop_path_rate=0.1),
    "timm-convnext": of_timm("test_convnext", drop_path_rate=0.1),
    "timm-vit": of_timm("test_vit", img_size=32, depth=1),
    "mobilenet-v2": of_torchvision(
        lambda m: m.MobileNetV2(5, 0.25, [[1, 16, 1, 1], [6, 24, 2, 2]])
    ),
    "densenet": of_torchvision(lambda m: m.DenseNet(4, (2, 1), 8, num_classes=5)),
}
