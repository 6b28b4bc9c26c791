"""A user's program, which `make lint` type-checks.

Strict mypy reports an unused `type: ignore`, so each one below asserts that a mistake is seen.
`test_program.py` runs every function but those of mistakes, and holds the asserted types true.
"""

from pathlib import Path
from typing import Literal, assert_type

import jax
import jax.numpy as jnp
import optax
from jax import Array

import embrax as ex
from embrax import nn
from embrax.nn import functional as F


class Scale(ex.Module):
    """Gets its `__init__` from its fields."""

    weight: Array = ex.param()
    offset: Array | None = ex.buffer(default=None)
    label: str = ex.skip(default="scale")

    def __call__(self, x: Array) -> Array:
        return x * self.weight


class Net(ex.Module):
    """Writes its own `__init__`."""

    body: nn.Sequential
    pool: nn.MaxPool1d
    head: nn.Linear

    def __init__(self, width: int, *, classes: int = 2) -> None:
        self.body = nn.Sequential(nn.Linear(4, 2 * width), nn.ReLU())
        self.pool = nn.MaxPool1d(2)
        self.head = nn.Linear(width, classes)

    def features(self, x: Array) -> Array:
        return self.pool(self.body(x))

    def __call__(self, x: Array, temperature: float = 1.0) -> Array:
        return self.head(self.features(x)) / temperature


class Sharper(Net, init=False):
    """Inherits an `__init__` that the user wrote, and so has to say so."""

    def __call__(self, x: Array, temperature: float = 0.5) -> Array:
        return super().__call__(x, temperature)


class Doubled(nn.Linear):
    """Inherits a layer's `__init__`."""

    def __call__(self, input: Array) -> Array:
        return 2 * super().__call__(input)


class Leakier(nn.LeakyReLU):
    """Adds a field to a layer whose `__init__` comes from its fields."""

    gain: float = 2.0


class SquaredEntropy(nn.CrossEntropyLoss):
    def __call__(self, input: Array, target: Array) -> Array:
        return super().__call__(input, target) ** 2


def a_model_keeps_its_class(key: Array, x: Array, folder: Path) -> None:
    model = assert_type(Net(3, classes=4), Net)
    model = assert_type(model.init(key), Net)
    assert_type(model.train().eval(), Net)
    assert_type(ex.apply(model, x, rng=key)[1], Net)
    assert_type(ex.replace(model, {"head.bias": None}), Net)
    assert_type(ex.unfreeze(ex.freeze(model, "body")), Net)
    assert_type(ex.cast(model, jnp.bfloat16), Net)
    assert_type(ex.to_device(model, "cpu"), Net)
    assert_type(ex.map_params(model, lambda path, array: 2 * array), Net)
    assert_type(ex.tie(Net(2, classes=4), "head.bias", to="body.0.bias"), Net)
    assert_type(nn.merge_lora(nn.add_lora(model, "head", rank=1).init(key)), Net)
    assert_type(ex.load_record(model, ex.to_record(model)), Net)
    ex.save(model, folder / "net.safetensors")
    assert_type(ex.load(model, folder / "net.safetensors"), Net)
    assert_type(model.head, nn.Linear)
    assert_type(model.head.weight, Array)
    assert_type(model(x, temperature=2.0), Array)


def a_class_has_its_constructor(x: Array) -> None:
    assert_type(Scale(x, label="twice"), Scale)
    assert_type(Sharper(3, classes=4), Sharper)
    assert_type(Doubled(4, 2, bias=False), Doubled)
    assert_type(Leakier(0.1, gain=3.0), Leakier)
    assert_type(SquaredEntropy(label_smoothing=0.1), SquaredEntropy)
    assert_type(nn.Conv2d(1, 2, (3, 3), padding="same"), nn.Conv2d)
    assert_type(nn.LazyConv2d(2, 3), nn.LazyConv2d)
    assert_type(nn.BatchNorm1d(4, affine=False).eval(), nn.BatchNorm1d)
    assert_type(nn.MSELoss(reduction="sum"), nn.MSELoss)
    assert_type(nn.MaxPool2d(2), nn.MaxPool2d)


def a_call_has_its_result(key: Array, x: Array) -> None:
    assert_type(Scale(x)(x), Array)
    assert_type(nn.Linear(4, 2).init(key)(x), Array)
    assert_type(nn.LazyLinear(2).init(key, x)(x), Array)
    assert_type(nn.Dropout(0.1).eval()(x), Array)
    assert_type(nn.Identity()((x, x)), tuple[Array, Array])
    assert_type(nn.GRU(4, 2).init(key)(x), tuple[Array, Array])
    assert_type(nn.LSTM(4, 2).init(key)(x), tuple[Array, tuple[Array, Array]])
    assert_type(nn.MultiheadAttention(4, 2).init(key)(x, x, x), tuple[Array, Array | None])
    assert_type(nn.Sequential(nn.ReLU(), jax.nn.gelu)(x), Array)
    assert_type(nn.Sequential[tuple[Array, Array]](nn.GRU(4, 2)).init(key)(x), tuple[Array, Array])
    assert_type(nn.Stack([nn.Tanh(), nn.Tanh()])(x), Array)
    assert_type(F.linear(x, x), Array)


def a_setting_decides_the_result(x: Array, reduction: str) -> None:
    assert_type(nn.MSELoss()(x, x), Array)
    assert_type(nn.L1Loss(reduction=reduction)(x, x), Array)
    assert_type(nn.KLDivLoss(reduction="batchmean")(x, x), Array)
    assert_type(nn.CrossEntropyLoss(reduction="none")(x, x), Array)
    assert_type(nn.CrossEntropyLoss(reduction="weighted")(x, x), ex.Mean)
    assert_type(F.cross_entropy(x, x, reduction="sum"), Array)
    assert_type(F.cross_entropy(x, x, reduction="weighted"), ex.Mean)
    assert_type(nn.MaxPool1d(2)(x), Array)
    assert_type(nn.AdaptiveMaxPool1d(2, True)(x), tuple[Array, Array])
    assert_type(F.max_pool1d(x, 2), Array)
    assert_type(F.max_pool1d(x, 2, return_indices=True), tuple[Array, Array])
    declared: nn.MaxPool1d[Literal[True]] = nn.MaxPool1d(2, return_indices=True)
    assert_type(declared(x), tuple[Array, Array])


def mistakes_in_a_constructor(x: Array) -> None:
    nn.Linear(4)  # type: ignore[call-arg]
    nn.Linear(4, 2, biased=False)  # type: ignore[call-arg]
    nn.Conv2d(1, 2, kernel_size=2.5)  # type: ignore[arg-type]
    nn.LazyConv2d(2, 3, in_channels=1)  # type: ignore[call-arg]
    nn.LeakyReLU(slope=0.1)  # type: ignore[call-arg]
    nn.MSELoss(reduction=None)  # type: ignore[type-var]
    nn.MaxPool2d(2, return_indices="yes")  # type: ignore[type-var]
    Net(3, 4)  # type: ignore[call-arg]
    Sharper("3")  # type: ignore[arg-type]
    Doubled(weight=x)  # type: ignore[call-arg]
    Scale()  # type: ignore[call-arg]
    Scale(x, label=1)  # type: ignore[arg-type]


def mistakes_in_a_call(model: Net, x: Array) -> None:
    model(x, temperature="hot")  # type: ignore[arg-type]
    model.heads(x)  # type: ignore[attr-defined]
    model.init(0)  # type: ignore[arg-type]
    nn.Linear(4, 2)(x, x)  # type: ignore[call-arg]
    nn.LazyLinear(2)(inputs=x)  # type: ignore[call-arg]
    nn.MultiheadAttention(4, 2)(x)  # type: ignore[call-arg]
    nn.LSTM(4, 2)(x).sum()  # type: ignore[attr-defined]
    nn.MSELoss()(x)  # type: ignore[call-arg]
    nn.MSELoss(reduction="weighted")(x, x).sum()  # type: ignore[attr-defined]
    F.relu(x, slope=0.1)  # type: ignore[call-arg]
    F.cross_entropy(x, x, smoothing=0.1)  # type: ignore[call-overload]
    F.max_pool2d(x, "2x2")  # type: ignore[arg-type]


def a_state_keeps_the_model_s_class(key: Array, x: Array) -> None:
    def loss_fn(model: Net, batch: Array) -> Array:
        return model(batch).mean()

    state = ex.TrainState.create(Net(3).init(key), optax.sgd(0.1), key)
    assert_type(state.model, Net)
    state, metrics = ex.make_train_step(loss_fn)(state, x)
    assert_type(metrics["loss"], Array)
    assert_type(ex.fit(state, loss_fn, [x], steps=2, progress=False).state.model, Net)
