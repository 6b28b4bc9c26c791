"""Choosing a model's class by its `config.json`."""

import os
from typing import Any

from jax.typing import DTypeLike

import embrax as ex
from embrax.models.bert import Bert
from embrax.models.gpt2 import GPT2
from embrax.models.hub.loading import build, load
from embrax.models.hub.model import HubModel
from embrax.models.hub.source import Pretrained
from embrax.models.llama import Llama
from embrax.models.resnet import ResNet
from embrax.models.vit import ViT

_CLASSES: dict[str, type[HubModel]] = {
    name: family for family in (Bert, GPT2, Llama, ResNet, ViT) for name in family.model_types
}


def _class_of(source: Pretrained) -> type[HubModel]:
    is_timm = str(source.config.get("architecture")).startswith("resnet")
    kind = source.config.get("model_type", "resnet" if is_timm else None)
    if not isinstance(kind, str) or kind not in _CLASSES:
        raise source.refusal(
            "model_type",
            f"ex.models has only {', '.join(sorted(_CLASSES))}. For any other, load the model in "
            "PyTorch, and convert it with ex.from_torch(model, example_input)",
        )
    return _CLASSES[kind]


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    device: Any = None,
    strategy: ex.Strategy | None = None,
    revision: str | None = None,
    num_labels: int | None = None,
    adapter: bool | None = None,
    progress: bool = True,
    **settings: Any,
) -> Any:
    """The model of a folder or of a name on the Hugging Face Hub, with its head, in eval mode.

    Args:
        dtype: Of the weights. The default is float32, and `"auto"` takes the file's.
        strategy: Each tensor goes straight to its shards on this strategy's devices.
        num_labels: Gives a classifier of that size: the file's if it fits, and else a new one,
            which is lazy until `model.init(key)`.
        adapter: Whether to apply an adapter that lies beside the weights.
        settings: Replace those of the file, as in `hidden_dropout_prob=0.0` or `head="token"`.
    """
    source = Pretrained(name_or_folder, revision)
    options = dtype, device, strategy, num_labels, adapter, progress
    return load(_class_of(source), source, settings, *options)


def from_config(
    name_or_folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    num_labels: int | None = None,
    **settings: Any,
) -> Any:
    """The lazy model that a `config.json` describes, for `ex.estimate`, `init` or `ex.load`."""
    source = Pretrained(name_or_folder, revision)
    return build(_class_of(source), source, settings, num_labels)
