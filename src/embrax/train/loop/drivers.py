"""The two ways in which `fit` takes a step: from a loss, or by the user's own function."""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import jax
import numpy as np

from embrax.core.errors import ConfigError
from embrax.core.numerics.mean import Mean, PerExample
from embrax.core.processes import to_host
from embrax.train.loop.diagnose import first_non_finite, recompile_cause
from embrax.train.state.state import TrainState, packed_of
from embrax.train.state.trees import states_of
from embrax.train.stepper import Stepper

Shares = tuple[int, ...] | None


class Verdict(enum.Enum):
    GOOD = enum.auto()
    SCALING = enum.auto()
    """While a float16 loss scale can still fall, an overflow is its normal working."""
    BAD = enum.auto()


class Driver(Protocol):
    def step(self, states: Any, batch: Any, shares: Shares) -> tuple[Any, Any, int]:
        """The next states, the metrics on their devices, and the rows of the global batch."""

    def read(self, metrics: Any) -> tuple[dict[str, float], Verdict]:
        """Waits for a step's metrics."""

    def non_finite_cause(self, states: Any, batch: Any) -> str: ...

    def recompile_cause(self, allowed: int) -> str | None:
        """Why the step has compiled more often than `allowed`, if it has."""


@dataclasses.dataclass
class LossDriver:
    stepper: Stepper
    extra: tuple[Any, ...]

    def step(self, states: Any, batch: Any, shares: Shares) -> tuple[Any, Any, int]:
        state, metrics, rows = self.stepper.run(packed_of(states, "fit"), batch, self.extra, shares)
        return TrainState(state), metrics, rows

    def read(self, metrics: Any) -> tuple[dict[str, float], Verdict]:
        values = {name: float(np.asarray(x)) for name, x in metrics.items() if not np.ndim(x)}
        is_scaling = values.get("loss_scale", 1) > 1 and math.isfinite(values["loss"])
        if not values["skipped"]:
            return values, Verdict.GOOD
        return values, Verdict.SCALING if is_scaling else Verdict.BAD

    def non_finite_cause(self, states: Any, batch: Any) -> str:
        return first_non_finite(self.stepper, states, batch, self.extra)

    def recompile_cause(self, allowed: int) -> str | None:
        return recompile_cause(self.stepper) if len(self.stepper.traces) > allowed else None


class OwnDriver:
    """Nested metrics get joined names, as in `d_loss`. An ensemble's are averaged."""

    def __init__(self, train_step: Callable[..., Any], extra: tuple[Any, ...], states: Any) -> None:
        self._train_step, self._extra = train_step, extra
        self._outline = self._outline_of(states)
        self._scalars = {(), *(x.step.shape for x in states_of(states, "fit").values())}
        self._bad: list[str] = []

    @staticmethod
    def _outline_of(states: Any) -> Any:
        return jax.tree.structure(states, is_leaf=lambda x: isinstance(x, TrainState))

    def step(self, states: Any, batch: Any, shares: Shares) -> tuple[Any, Any, int]:
        result = self._train_step(states, batch, *self._extra)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not is_pair or not isinstance(result[1], Mapping):
            raise ConfigError(
                "train_step must return (states, metrics), with the metrics in a dict, but gave "
                f"{self._outline_of(result)}."
            )
        if self._outline_of(result[0]) != self._outline:
            raise ConfigError(
                f"train_step was given the states {self._outline}, but returned "
                f"{self._outline_of(result[0])}. Return them in the same structure."
            )
        if jax.process_count() > 1:  # Each process must weigh a step alike.
            rows = sum(shares or (1,))
        else:
            rows = next((len(x) for x in jax.tree.leaves(batch) if np.ndim(x)), 1)
        return result[0], dict(result[1]), rows

    def _flat(self, metrics: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
        for name, value in metrics.items():
            if isinstance(value, Mapping):
                yield from self._flat(value, f"{prefix}{name}_")
            elif (
                np.shape(x := value.value if isinstance(value, Mean | PerExample) else value)
                in self._scalars
            ):
                yield f"{prefix}{name}", float(np.mean(to_host(x), dtype=np.float64))

    def read(self, metrics: Any) -> tuple[dict[str, float], Verdict]:
        values = dict(self._flat(metrics))
        lost = [k for k, x in values.items() if k.endswith("loss") and not math.isfinite(x)]
        skipped = [k for k, x in values.items() if k.rpartition("_")[2] == "skipped" and x]
        if not lost and not skipped:
            return values, Verdict.GOOD
        if not lost and any(k.endswith("loss_scale") and x > 1 for k, x in values.items()):
            return values, Verdict.SCALING
        self._bad = [f"{name}={values[name]}" for name in (*lost, *skipped)]
        return values, Verdict.BAD

    def non_finite_cause(self, states: Any, batch: Any) -> str:
        return f"train_step reported {', '.join(self._bad)}."

    def recompile_cause(self, allowed: int) -> str | None:
        return None
