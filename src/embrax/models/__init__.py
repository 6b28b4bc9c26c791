"""Whole models, written with the public API alone so that they can be copied."""

from embrax.models.gpt2 import GPT2
from embrax.models.resnet import ResNet

__all__ = ["GPT2", "ResNet"]
