"""Choosing a model's class by its `config.json`."""

import importlib
import os
from collections.abc import Mapping
from typing import Any

from jax.typing import DTypeLike

import embrax as ex
from embrax.models.bert import Bert
from embrax.models.gpt2 import GPT2
from embrax.models.hub.loading import build, dtype_for, load
from embrax.models.hub.model import HubModel
from embrax.models.hub.source import Pretrained
from embrax.models.llama import Llama
from embrax.models.resnet import ResNet
from embrax.models.vit import ViT

_CLASSES: dict[str, type[HubModel]] = {
    name: family for family in (Bert, GPT2, Llama, ResNet, ViT) for name in family.model_types
}


def _class_of(source: Pretrained, settings: Mapping[str, Any], convert: bool) -> Any:
    """The hand-written family, or `None` for a model that is to be converted."""
    is_timm = str(source.config.get("architecture")).startswith("resnet")
    kind = source.config.get("model_type", "resnet" if is_timm else None)
    if not isinstance(kind, str):
        raise source.refusal(
            "model_type",
            "it must name one of transformers. For any other model, load it in PyTorch, and "
            "convert it with ex.from_torch(model, example_input)",
        )
    is_decoder = {**source.config, **settings}.get("is_decoder") is True
    return None if convert or (_CLASSES.get(kind) is Bert and is_decoder) else _CLASSES.get(kind)


def _conversion(source: Pretrained) -> Any:
    try:
        for name in ("torch", "transformers"):
            importlib.import_module(name)
    except ImportError as error:
        raise source.refusal(
            "model_type",
            f"only {', '.join(sorted(_CLASSES))} load without PyTorch, and {error.name} cannot be "
            "imported. Run pip install 'embrax[transformers]'",
        ) from error
    return importlib.import_module("embrax.models.from_transformers.load")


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
    convert: bool = False,
    **settings: Any,
) -> Any:
    """The model of a folder or of a name on the Hugging Face Hub, with its head, in eval mode.

    A model type that has no hand-written class here is converted from transformers' code. That
    needs the `transformers` extra, but the result does not.

    Args:
        dtype: Of the weights. The default is float32, and `"auto"` takes the file's.
        strategy: Each tensor goes straight to its shards on this strategy's devices.
        num_labels: Gives a classifier of that size: the file's if it fits, and else a new one,
            which is lazy until `model.init(key)`.
        adapter: Whether to apply an adapter that lies beside the weights.
        convert: Converts even a model type that has a hand-written class.
        settings: Replace those of the file, as in `hidden_dropout_prob=0.0` or `head="token"`.
            A converted model also takes `example=`, a dict of the inputs that it is to take.
    """
    source = Pretrained(name_or_folder, revision)
    options = dtype, device, strategy, num_labels, adapter, progress
    if (family := _class_of(source, settings, convert)) is None:
        return _conversion(source).load(source, settings, *options)
    return load(family, source, settings, *options)


def from_config(
    name_or_folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    num_labels: int | None = None,
    dtype: DTypeLike | None = None,
    convert: bool = False,
    **settings: Any,
) -> Any:
    """The lazy model that a `config.json` describes, for `ex.estimate`, `init` or `ex.load`."""
    source = Pretrained(name_or_folder, revision)
    if (family := _class_of(source, settings, convert)) is None:
        return _conversion(source).build(source, settings, num_labels, dtype)
    model = build(family, source, settings, num_labels)
    return model if dtype is None else ex.cast(model, dtype_for(source, dtype))
