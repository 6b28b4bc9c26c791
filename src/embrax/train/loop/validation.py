"""`fit`'s validation of one state, or of several."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from embrax.core.errors import ConfigError
from embrax.core.module.base import Module
from embrax.data.feed import Feed
from embrax.train.evaluation import Measurer, measure, require_batches
from embrax.train.loop.average import MovingAverage
from embrax.train.loop.run import Callback
from embrax.train.results import read_loss, read_metrics
from embrax.train.state.state import TrainState, packed_of
from embrax.train.state.trees import map_items
from embrax.train.strategies.protocol import Strategy


class _NoModel(Module):
    """Stands for the model where a function takes several."""


def _require_usable(validation: Any, metric_fn: Any, loss_fn: Any, strategy: Any) -> None:
    if not callable(loss_fn if metric_fn is None else metric_fn):
        raise ConfigError(
            f"To validate, metric_fn must be a function of (model, batch), but got {metric_fn!r}."
        )
    require_batches("validation", validation, strategy)
    if (feed := Feed(validation)).is_one_shot:
        raise ConfigError(
            "validation is a one-shot iterator, but is read after every epoch. "
            "Pass a list, or an ex.DataLoader over something that can be read again."
        )
    if feed.length == 0:
        raise ConfigError("validation holds no batches. Pass some, or leave it out.")


def validator(
    validation: Any,
    loss_fn: Any,
    metric_fn: Any,
    strategy: Strategy | None,
    autocast: DTypeLike | None,
    extra: tuple[Any, ...],
    callbacks: Sequence[Callback],
) -> Callable[[Any, int], dict[str, float]] | None:
    """A function from the states and the step count to scalar metrics."""
    averages = {x.of: x for x in callbacks if isinstance(x, MovingAverage) and x.validate}
    if validation is None:
        if metric_fn is not None or averages:
            name = "MovingAverage(validate=True)" if metric_fn is None else "metric_fn"
            raise ConfigError(f"{name} is for validation. Pass validation=batches with it.")
        return None
    if isinstance(validation, tuple) and len(validation) == 2 and any(map(callable, validation)):
        metric_fn, validation = validation if callable(validation[0]) else validation[::-1]
    _require_usable(validation, metric_fn, loss_fn, strategy)

    def named(*arguments: Any) -> dict[str, Any]:
        if metric_fn is None:
            return read_loss(loss_fn(*arguments))
        metrics = metric_fn(*arguments)
        if loss_fn is None or (isinstance(metrics, Mapping) and "loss" in metrics):
            return read_metrics(metrics)
        output = loss_fn(*arguments)
        return read_loss((output[0] if isinstance(output, tuple) else output, metrics))

    def of_several(_: Any, batch: Any, models: Any, *extra: Any) -> dict[str, Any]:
        return named(models, batch, *extra)

    one, several = Measurer(named, strategy, dict), Measurer(of_several, strategy, dict)

    def model_of(name: str, item: Any) -> Any:
        if isinstance(item, TrainState):
            state = packed_of(item, "fit")
            item = (
                averages[name].model_for(state) if name in averages else state.model_to_evaluate()
            )
        return item.eval() if isinstance(item, Module) else item

    def validate(states: Any, step: int) -> dict[str, float]:
        models, count = map_items(model_of, states), np.int32(step)
        if isinstance(states, TrainState):
            found = measure(models, one, validation, autocast, extra, count)
        else:
            found = measure(_NoModel(), several, validation, autocast, (models, *extra), count)
        return {name: value for name, value in found.items() if isinstance(value, float)}

    return validate
