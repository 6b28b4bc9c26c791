"""Taking one step of a run, and reading what it reported: alone, and as a part of its epoch."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from embrax.core.errors import ConfigError
from embrax.core.numerics.mean import Mean, PerExample, finished_on_host, merged_on_host
from embrax.core.processes import to_host
from embrax.train.health import Supervision, supervising
from embrax.train.state import TrainState
from embrax.train.states import states_of


def _outline(states: Any) -> Any:
    return jax.tree.structure(states, is_leaf=lambda x: isinstance(x, TrainState))


def _flat(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}_")
        else:
            yield f"{prefix}{name}", value


class Outcome(NamedTuple):
    """A step's metrics, still on the device. Nested ones have joined names, as in `d_loss`."""

    metrics: dict[str, Any]
    shapes: set[tuple[int, ...]]
    """Those of the metrics that are recorded: scalars, and one for each member of an ensemble."""
    rows: int
    steps: Supervision

    def read(self) -> tuple[dict[str, float], dict[str, Any]]:
        """Waits for the metrics. Gives their values, and the parts of those that have them."""
        values, parts = {}, {}
        for name, x in self.metrics.items():
            part, x = (
                (x, x.value)
                if isinstance(x, Mean | PerExample)
                else (self.steps.parts.get(id(x), (x, None))[1], x)
            )
            if (shape := np.shape(x)) in self.shapes and hasattr(x, "__float__"):
                values[name] = float(to_host(x).mean(dtype=np.float64) if shape else to_host(x))
                if part is not None and not shape:
                    dtype = None if isinstance(part, PerExample) else np.float64
                    parts[name] = jax.tree.map(
                        lambda y, dtype=dtype: np.asarray(to_host(y), dtype), part
                    )
        return values, parts


def take_step(
    train_step: Callable[..., Any], states: Any, extra: Any, steps: Supervision
) -> tuple[Any, Outcome]:
    with supervising(steps):
        result = train_step(states, steps.batch, *extra)
    if not (
        isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)
    ):
        raise ConfigError(
            f"train_step must return (states, metrics), with the metrics in a dict, but gave "
            f"{_outline(result)}."
        )
    if _outline(result[0]) != _outline(states):
        raise ConfigError(
            f"train_step was given the states {_outline(states)}, but returned "
            f"{_outline(result[0])}. Return them in the same structure."
        )
    rows = steps.rows
    if rows is None and jax.process_count() > 1:  # Each process must weigh a step alike.
        rows = sum(steps.shares or ())
    elif rows is None:
        rows = next((len(x) for x in jax.tree.leaves(steps.batch) if np.ndim(x)), 0)
    shapes = {(), *(x.packed.step.shape for x in states_of(result[0]).values())}
    steps.batch = None
    return result[0], Outcome(dict(_flat(result[1])), shapes, rows or 1, steps)


def signs_of_trouble(values: Mapping[str, float]) -> list[str]:
    """What shows that a step of the user's own making was not finite."""
    lost = [k for k, x in values.items() if k.endswith("loss") and not math.isfinite(x)]
    is_scaling = not lost and any(k.endswith("loss_scale") and x > 1 for k, x in values.items())
    skipped = [
        k for k, x in values.items() if k.rpartition("_")[2] == "skipped" and x and not is_scaling
    ]
    return [f"{name}={values[name]}" for name in (*lost, *skipped)]


class EpochMetrics:
    """The training metrics of the epoch so far, as of one batch: not a mean of F1s."""

    def __init__(self, known: Mapping[str, float] = {}, arrays: Mapping[str, Any] = {}) -> None:
        """A resumed epoch starts from its `values` and `arrays`. Its next step gives the types."""
        self._known, self._loaded = dict(known), dict(arrays)
        self._parts: dict[str, list[Any]] = {}

    def add(self, values: Mapping[str, float], parts: Mapping[str, Any], rows: int) -> None:
        for name, value in values.items():
            part = (
                parts[name] if name in parts else Mean(np.float64(value * rows), np.float64(rows))
            )
            if name not in self._parts:
                structure: Any = jax.tree.structure(part)
                keys = (f"{name}.{index}" for index in range(structure.num_leaves))
                before = [self._loaded.pop(key) for key in keys if key in self._loaded]
                self._parts[name] = (
                    [structure.unflatten(before)] if len(before) == structure.num_leaves else []
                )
            known = self._parts[name]
            known[-1:] = (
                [known[-1].merge(part)] if known and isinstance(part, Mean) else [*known[-1:], part]
            )

    def values(self) -> dict[str, float]:
        return self._known | {name: finished_on_host(x) for name, x in self._parts.items()}

    def arrays(self) -> dict[str, Any]:
        merged = ((name, jax.tree.leaves(merged_on_host(x))) for name, x in self._parts.items())
        return self._loaded | {
            f"{name}.{i}": np.asarray(x) for name, each in merged for i, x in enumerate(each)
        }
