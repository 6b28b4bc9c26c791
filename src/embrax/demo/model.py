"""The demo's network, loss and metric."""

from typing import Any

import jax

import embrax as ex
from embrax import nn


class DigitNet(ex.Module):
    """Shapes: `(batch, channels, height, width) -> (batch, classes)`."""

    features: nn.Sequential
    drop: nn.Dropout
    head: nn.Linear

    def __init__(self, channels: int, size: int, classes: int) -> None:
        stride = max(1, size // 14)
        self.features = nn.Sequential(
            nn.Conv2d(channels, 16, 2 * stride + 1, stride, padding=stride, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1, bias=False),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.Flatten(),
        )
        self.drop = nn.Dropout(0.25)
        self.head = nn.LazyLinear(classes)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.drop(self.features(x)))


def loss_fn(model: DigitNet, batch: Any) -> Any:
    return nn.functional.cross_entropy(model(batch["x"]), batch["y"])


def metric_fn(model: DigitNet, batch: Any) -> dict[str, ex.Mean]:
    return {"accuracy": ex.metrics.accuracy(model(batch["x"]), batch["y"])}
