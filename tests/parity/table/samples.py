"""The samples of PyTorch's installed module table, and both libraries' layers for each."""

import dataclasses
import inspect
import random

import jax.numpy as jnp
import torch
from torch.testing._internal.common_modules import module_db

from embrax import nn

TABLE = {info.module_cls.__name__: info for info in module_db}
MOST_SAMPLES = 100


def samples(name, training):
    """Numbered samples: all of them, or a seeded selection where there are over a hundred."""
    info = TABLE[name]
    torch.manual_seed(0)
    random.seed(0)
    made = info.module_inputs_func(
        info, device="cpu", dtype=torch.float64, requires_grad=True, training=training
    )
    numbered = list(enumerate(made))
    if len(numbered) > MOST_SAMPLES:
        numbered = sorted(random.Random(0).sample(numbered, MOST_SAMPLES))
    return numbered


def map_nested(fn, value):
    if isinstance(value, dict):
        return {key: map_nested(fn, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_nested(fn, item) for item in value)
    return fn(value)


def encoder_arguments(layer):
    """The arguments that built the one kind of module that the table passes to a constructor."""
    return {
        "d_model": layer.linear1.in_features,
        "nhead": layer.self_attn.num_heads,
        "dim_feedforward": layer.linear1.out_features,
        "dropout": layer.dropout.p,
        "activation": layer.activation,
        "layer_norm_eps": layer.norm1.eps,
        "batch_first": layer.self_attn.batch_first,
        "norm_first": layer.norm_first,
        "bias": layer.linear1.bias is not None,
    }


def _convert(value):
    if isinstance(value, torch.Tensor):
        return value.detach().numpy().copy()
    if isinstance(value, torch.dtype):
        return jnp.dtype(str(value).removeprefix("torch."))
    if isinstance(value, torch.nn.TransformerEncoderLayer):
        return nn.TransformerEncoderLayer(**convert(encoder_arguments(value)))
    if dataclasses.is_dataclass(value):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        return getattr(nn, type(value).__name__)(**convert(fields))
    return getattr(nn.functional, value.__name__) if callable(value) else value


def convert(value):
    """The counterpart in embrax of PyTorch's tensors, dtypes, layers, options and functions."""
    return map_nested(_convert, value)


def constructor_arguments(name, sample):
    """The sample's arguments, with dropout off: the two libraries draw different masks."""
    args, kwargs = sample.constructor_input.args, sample.constructor_input.kwargs
    signature = inspect.signature(TABLE[name].module_cls)
    if "dropout" in signature.parameters or "dropout" in kwargs:
        bound = signature.bind(*args, **kwargs)
        if "dropout" not in signature.parameters:
            return args, {**kwargs, "dropout": 0.0}
        bound.arguments["dropout"] = 0.0
        return bound.args, bound.kwargs
    return args, kwargs


def build_theirs(name, sample):
    def fresh(value):
        if isinstance(value, torch.nn.TransformerEncoderLayer):
            return torch.nn.TransformerEncoderLayer(**encoder_arguments(value))
        return value

    args, kwargs = map_nested(fresh, constructor_arguments(name, sample))
    layer = TABLE[name].module_cls(*args, **kwargs).double()
    if TABLE[name].is_lazy:
        layer(*sample.forward_input.args, **sample.forward_input.kwargs)
    return layer


def build_ours(name, sample):
    args, kwargs = convert(constructor_arguments(name, sample))
    return getattr(nn, name)(*args, **kwargs)


def initialize(layer, key, sample):
    call = sample.forward_input
    return layer.init(key, *convert(call.args), **convert(call.kwargs))
