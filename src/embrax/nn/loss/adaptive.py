"""A classifier for very many classes of very unequal frequency."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import Placement
from embrax.core.checks import require_features, require_positive
from embrax.core.errors import ConfigError
from embrax.core.module.base import Module, WritesInit
from embrax.nn.container import ModuleList, Sequential
from embrax.nn.functional.losses.clustered import clustered_log_probs, clustered_loss
from embrax.nn.functional.losses.operands import require_number
from embrax.nn.linear import Linear


class AdaptiveOutput(NamedTuple):
    """Each target's log-probability, and minus their mean."""

    output: Array
    loss: Array


jax.export.register_namedtuple_serialization(
    AdaptiveOutput, serialized_name="embrax.AdaptiveOutput"
)


class AdaptiveLogSoftmaxWithLoss(Module, metaclass=WritesInit):
    """A last layer and its cross-entropy, for classes that are sorted from frequent to rare.

    `cutoffs` splits the classes into a head and clusters. Each cluster sees the input through a
    projection that is `div_value` times narrower than the one before.

    Shapes: `(..., in_features), (...) -> (...), ()`.
    """

    head: Linear
    tail: ModuleList
    in_features: int
    n_classes: int
    cutoffs: tuple[int, ...]
    div_value: float
    head_bias: bool

    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.in_features = require_positive("in_features", in_features)
        self.n_classes = require_positive("n_classes", n_classes)
        self.div_value = require_number("div_value", div_value, 0, strict=True)
        self.head_bias = bool(head_bias)
        ends = [0, *cutoffs, n_classes] if np.ndim(cutoffs) == 1 else []
        if len(ends) < 3 or any(a >= b or b != int(b) for a, b in itertools.pairwise(ends)):
            raise ConfigError(
                f"cutoffs must be one or more rising whole numbers from 1 to {n_classes - 1}, "
                f"but got {cutoffs!r}."
            )
        self.cutoffs = tuple(map(int, ends[1:]))
        self.head = Linear(in_features, self.cutoffs[0] + len(cutoffs), head_bias, device, dtype)
        clusters = []
        for depth, (start, end) in enumerate(itertools.pairwise(self.cutoffs), 1):
            width = int(in_features // self.div_value**depth)
            sizes = (in_features, width), (width, end - start)
            clusters.append(Sequential(*(Linear(*pair, False, device, dtype) for pair in sizes)))
        self.tail = ModuleList(clusters)

    def _logits(self, input: Array) -> tuple[Array, list[Array]]:
        require_features(self, input, self.in_features)
        return self.head(input), [cluster(input) for cluster in self.tail]

    def __call__(self, input_: Array, target_: Array) -> AdaptiveOutput:
        return AdaptiveOutput(*clustered_loss(*self._logits(input_), target_))

    def log_prob(self, input: Array) -> Array:
        """Every class's log-probability. Shapes: `(..., in_features) -> (..., n_classes)`."""
        return clustered_log_probs(*self._logits(input))

    def predict(self, input: Array) -> Array:
        """The likeliest class. Shapes: `(..., in_features) -> (...)`."""
        return self.log_prob(input).argmax(-1)
