"""Small models and files for the tests of records."""

import json

import jax
import numpy as np

import embrax as ex
from embrax import nn


def net():
    return nn.Sequential(
        {"body": nn.Linear(4, 3), "norm": nn.BatchNorm1d(3), "head": nn.Linear(3, 2)}
    )


def tied():
    model = nn.ModuleDict({"embed": nn.Embedding(3, 2), "head": nn.Linear(2, 3, bias=False)})
    return ex.tie(model, "head.weight", to="embed.weight")


def net_arrays(dtype=np.float32):
    """The tensors of `net`, in PyTorch's order. The values are exact in every float dtype."""
    shapes = {"body.weight": (3, 4), "body.bias": (3,)}
    shapes |= {f"norm.{name}": (3,) for name in ("weight", "bias", "running_mean", "running_var")}
    shapes |= {"norm.num_batches_tracked": (), "head.weight": (2, 3), "head.bias": (2,)}
    return {
        name: (np.arange(np.prod(shape)).reshape(shape) / 4 + index).astype(dtype)
        if shape
        else np.array(7, np.int64)
        for index, (name, shape) in enumerate(shapes.items())
    }


def arrays_of(model):
    return ex.params(model) | ex.buffers(model)


def assert_holds(model, expected):
    found = arrays_of(model)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert isinstance(found[name], jax.Array), name
        assert found[name].shape == np.shape(value), name
        np.testing.assert_array_equal(
            np.asarray(found[name], np.float64), np.asarray(value, np.float64), name
        )


def split(path):
    """A safetensors file's parsed header, and its data."""
    raw = path.read_bytes()
    length = int.from_bytes(raw[:8], "little")
    return json.loads(raw[8 : 8 + length]), raw[8 + length :]


def assemble(header, data):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data
