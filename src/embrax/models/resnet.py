"""Residual networks for images, with the keys of torchvision and timm."""

from collections.abc import Sequence
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

import embrax as ex
from embrax import nn
from embrax.models.hub.model import HubModel
from embrax.models.hub.resnet import ResNetFormat
from embrax.nn import functional as F

_BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    draw = nn.init.kaiming_normal(mode="fan_out", nonlinearity="relu")
    return ex.replace(conv, {"weight": ex.lazy(conv.weight.shape, draw)})


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Sequential | nn.Identity:
    if stride == 1 and inputs == outputs:
        return nn.Identity()
    return nn.Sequential(_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class BasicBlock(ex.Module):
    """Two 3x3 convolutions beside a shortcut."""

    conv1: nn.Conv2d
    bn1: nn.BatchNorm2d
    conv2: nn.Conv2d
    bn2: nn.BatchNorm2d
    downsample: nn.Sequential | nn.Identity

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _conv(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def __call__(self, x: Array) -> Array:
        y = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class Bottleneck(ex.Module):
    """A 3x3 convolution on a quarter of the channels, between two 1x1, beside a shortcut."""

    conv1: nn.Conv2d
    bn1: nn.BatchNorm2d
    conv2: nn.Conv2d
    bn2: nn.BatchNorm2d
    conv3: nn.Conv2d
    bn3: nn.BatchNorm2d
    downsample: nn.Sequential | nn.Identity

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        narrow = outputs // 4
        self.conv1, self.bn1 = _conv(inputs, narrow, 1), nn.BatchNorm2d(narrow)
        self.conv2, self.bn2 = _conv(narrow, narrow, 3, stride), nn.BatchNorm2d(narrow)
        self.conv3, self.bn3 = _conv(narrow, outputs, 1), nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def __call__(self, x: Array) -> Array:
        y = F.relu(self.bn1(self.conv1(x)))
        y = F.relu(self.bn2(self.conv2(y)))
        return F.relu(self.bn3(self.conv3(y)) + self.downsample(x))


class ResNet(HubModel):
    """ResNet-18, 34, 50, 101 or 152. With `num_classes=0` it has no head, and returns features.

    For other sizes, `blocks` and `channels` give the four stages' lengths and output widths.
    `depth` then only chooses the block: `BasicBlock` below 50, and else `Bottleneck`.

    Shapes: `(batch, in_channels, height, width) -> (batch, num_classes)`.

    >>> ex.num_params(ResNet(18))
    11689512
    """

    hub_format = ResNetFormat()
    model_types: ClassVar[tuple[str, ...]] = ("resnet",)
    classifiers: ClassVar[tuple[str, ...]] = ("fc",)

    conv1: nn.Conv2d
    bn1: nn.BatchNorm2d
    layer1: nn.Sequential
    layer2: nn.Sequential
    layer3: nn.Sequential
    layer4: nn.Sequential
    fc: nn.Linear | nn.Identity
    num_features: int

    def __init__(
        self,
        depth: int = 18,
        num_classes: int = 1000,
        *,
        in_channels: int = 3,
        stem_channels: int = 64,
        blocks: Sequence[int] | None = None,
        channels: Sequence[int] | None = None,
    ) -> None:
        if depth not in _BLOCKS:
            raise ex.ConfigError(f"depth must be one of {list(_BLOCKS)}, but got {depth!r}.")
        block, expansion = (BasicBlock, 1) if depth < 50 else (Bottleneck, 4)
        blocks = _BLOCKS[depth] if blocks is None else blocks
        channels = [expansion * x for x in (64, 128, 256, 512)] if channels is None else channels
        for name, sizes in {"blocks": blocks, "channels": channels}.items():
            if len(sizes) != 4 or not all(isinstance(x, int) and x > 0 for x in sizes):
                raise ex.ConfigError(
                    f"{name} must be a positive whole number for each of the four stages, "
                    f"but got {sizes!r}."
                )
        self.conv1 = _conv(in_channels, stem_channels, 7, stride=2)
        self.bn1 = nn.BatchNorm2d(stem_channels)
        stages, inputs = [], stem_channels
        for count, outputs, stride in zip(blocks, channels, (1, 2, 2, 2), strict=True):
            rest = [block(outputs, outputs, 1) for _ in range(count - 1)]
            stages.append(nn.Sequential(block(inputs, outputs, stride), *rest))
            inputs = outputs
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.num_features = inputs
        self.fc = nn.Linear(inputs, num_classes) if num_classes else nn.Identity()

    def features(self, images: Array) -> Array:
        """What the head sees. Shapes: `(batch, in_channels, h, w) -> (batch, num_features)`."""
        images = images if isinstance(images, Array) else jnp.array(images)
        if images.ndim != 4 or not jnp.issubdtype(images.dtype, jnp.floating):
            raise ex.ShapeError(
                "The images must be floating and (batch, channels, height, width), but got "
                f"{images.dtype} {images.shape}. Scale and normalise pixels first."
            )
        x = F.relu(self.bn1(self.conv1(images)))
        x = F.max_pool2d(x, 3, stride=2, padding=1)
        return jnp.mean(self.layer4(self.layer3(self.layer2(self.layer1(x)))), axis=(2, 3))

    def __call__(self, images: Array) -> Array:
        return self.fc(self.features(images))
