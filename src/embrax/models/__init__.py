"""Whole models, written with the public API so that they can be copied."""

from embrax.models.auto import from_config, from_pretrained
from embrax.models.bert import Bert, BertConfig
from embrax.models.generation.decoder import generate, stream
from embrax.models.gpt2 import GPT2, GPT2Config
from embrax.models.hub.adapters import load_adapter, save_adapter
from embrax.models.llama import Llama, LlamaConfig
from embrax.models.resnet import ResNet
from embrax.models.vit import ViT, ViTConfig

__all__ = [
    "GPT2",
    "Bert",
    "BertConfig",
    "GPT2Config",
    "Llama",
    "LlamaConfig",
    "ResNet",
    "ViT",
    "ViTConfig",
    "from_config",
    "from_pretrained",
    "generate",
    "load_adapter",
    "save_adapter",
    "stream",
]
