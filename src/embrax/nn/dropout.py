"""Dropout layers."""

from typing import ClassVar

from jax import Array

from embrax.core.checks import require_probability
from embrax.core.forward.scope import next_key
from embrax.core.module.base import Module, WritesInit
from embrax.nn.functional.dropouts import (
    alpha_dropout,
    drop_channels,
    dropout,
    feature_alpha_dropout,
)

__all__ = ["AlphaDropout", "Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "FeatureAlphaDropout"]


class _Dropout(Module, metaclass=WritesInit):
    p: float
    inplace: bool

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = require_probability("p", p)
        self.inplace = bool(inplace)

    def _key(self) -> Array | None:
        return next_key(self) if self.training and self.p else None


class Dropout(_Dropout):
    """In training, zeroes each element with probability `p`, and divides the rest by `1 - p`.

    Shapes: any, kept.

    >>> import jax, embrax as ex
    >>> output, _ = ex.apply(Dropout(0.5), jax.numpy.ones(100), rng=jax.random.key(0))
    >>> sorted(set(output.tolist()))
    [0.0, 2.0]
    """

    def __call__(self, input: Array) -> Array:
        return dropout(input, self.p, self.training, rng=self._key())


class _ChannelDropout(_Dropout):
    _dims: ClassVar[int]

    channels_last: bool

    def __init__(
        self, p: float = 0.5, inplace: bool = False, *, channels_last: bool = False
    ) -> None:
        super().__init__(p, inplace)
        self.channels_last = bool(channels_last)

    def __call__(self, input: Array) -> Array:
        key = self._key()
        return drop_channels(input, self._dims, self.p, self.training, key, self.channels_last)


class Dropout1d(_ChannelDropout):
    """`Dropout` of whole channels. Shapes: `(N, C, L)` or `(C, L)`, kept."""

    _dims = 1


class Dropout2d(_ChannelDropout):
    """`Dropout` of whole channels. Shapes: `(N, C, H, W)`, kept."""

    _dims = 2


class Dropout3d(_ChannelDropout):
    """`Dropout` of whole channels. Shapes: `(N, C, D, H, W)` or `(C, D, H, W)`, kept."""

    _dims = 3


class AlphaDropout(_Dropout):
    """`Dropout` for `SELU` networks: an input of mean 0 and variance 1 keeps both.

    Shapes: any, kept.
    """

    def __call__(self, input: Array) -> Array:
        return alpha_dropout(input, self.p, self.training, rng=self._key())


class FeatureAlphaDropout(_ChannelDropout):
    """`AlphaDropout` of whole channels. Shapes: `(N, C, ...)`, kept."""

    def __call__(self, input: Array) -> Array:
        return feature_alpha_dropout(
            input, self.p, self.training, rng=self._key(), channels_last=self.channels_last
        )
