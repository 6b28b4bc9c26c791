"""`fit`'s validation of one state, or of several."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from jax.typing import DTypeLike

from embrax.core.errors import ConfigError
from embrax.core.module.base import Module
from embrax.core.module.bundle import bundled
from embrax.data.feed import Feed
from embrax.train.evaluate import measure, require_batches
from embrax.train.measurer import Measurer
from embrax.train.results import read_loss, read_metrics
from embrax.train.state import TrainState
from embrax.train.states import map_named
from embrax.train.strategies.protocol import Strategy

Validate: TypeAlias = Callable[[Any, Mapping[str, Any], int], dict[str, float]]
"""From the states, any models that stand in for theirs, and the step count, to scalar metrics."""


class _NoModel(Module):
    """Stands for the model where a function takes several."""


def validator(
    validation: Any,
    loss_fn: Any,
    metric_fn: Any,
    strategy: Strategy | None,
    autocast: DTypeLike | None,
    extra: tuple[Any, ...],
) -> Validate:
    if not callable(loss_fn if metric_fn is None else metric_fn):
        raise ConfigError(
            f"To validate, metric_fn must be a function of (model, batch), but got {metric_fn!r}."
        )
    require_batches("validation", validation, strategy)
    if isinstance(validation, tuple) and any(map(callable, validation)):
        raise ConfigError(
            "validation holds a function. Pass validation=batches, metric_fn=function."
        )
    if (feed := Feed(validation)).is_one_shot or feed.length == 0:
        raise ConfigError(
            "validation is a one-shot iterator or holds no batches, but is read after every epoch. "
            "Pass a list, or an ex.DataLoader over something that can be read again."
        )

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

    one = Measurer(named, strategy, dict, (loss_fn, metric_fn))
    several = Measurer(of_several, strategy, dict, (loss_fn, metric_fn))

    def validate(states: Any, others: Mapping[str, Any], step: int) -> dict[str, float]:
        def model_of(name: str, item: Any) -> Any:
            if isinstance(item, TrainState):
                item = others[name] if name in others else item.for_evaluation().model
            return map_named(lambda _, x: x.eval() if isinstance(x, Module) else x, item)

        models, count = map_named(model_of, states), np.int32(step)
        if isinstance(states, TrainState):
            found = measure(bundled(models, "fit"), one, validation, autocast, extra, count)
        else:
            found = measure(_NoModel(), several, validation, autocast, (models, *extra), count)
        return {f"val_{name}": value for name, value in found.items() if isinstance(value, float)}

    return validate
