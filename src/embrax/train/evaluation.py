"""Exact metrics over a data set."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from embrax.core import precision
from embrax.core.errors import ConfigError
from embrax.core.marks import Mark, marking, run_marked
from embrax.core.mean import Mean, finished_on_host
from embrax.core.module import Module
from embrax.core.node import leaves
from embrax.core.processes import checksum, exchange
from embrax.core.query import require_initialized
from embrax.data import DataLoader
from embrax.data.loader import aside, order_of, own_copy
from embrax.parallel.batch import Rows, place_batch
from embrax.parallel.devices import by_rows, replicated
from embrax.parallel.virtual import require_real
from embrax.train.results import as_mean, call_loss, read_loss, read_metrics
from embrax.train.strategies.engines import constrain_rows
from embrax.train.strategies.placement import warn_of_undone_splits
from embrax.train.strategies.protocol import Strategy, require_strategy

_IN_FLIGHT = 8


def _weighed(results: Callable[[], dict[str, Any]], rows: int) -> dict[str, Mean]:
    """A built-in loss counts by its labels, and whatever has none to count counts for nothing."""
    with marking():
        traced, shapes = jax.make_jaxpr(results, return_shape=True)()
    counted: list[Any] = []

    def note(mark: Mark) -> Any:
        counted.extend([mark] if mark.divisor is not None else [])
        return mark.value

    def weigh(value: Any) -> Mean:
        own = next((Mean(x.total, x.divisor) for x in counted if x.value is value), value)
        mean, is_empty = as_mean(own, rows), sum((x.divisor == 0).sum() for x in counted) > 0
        is_void = is_empty & jnp.isnan(mean.total)
        return jax.tree.map(lambda part: jnp.where(is_void, 0, part), mean)  # type: ignore[no-any-return]

    values = run_marked(traced, note, enters_remat=False)
    return {k: weigh(x) for k, x in jax.tree.unflatten(jax.tree.structure(shapes), values).items()}


@functools.lru_cache(maxsize=16)
def _program(fn: Callable[..., Any], mesh: Any, axes: tuple[str, ...], is_loss: bool) -> Any:
    def evaluate_batch(rows: Rows, model: Module, batch: Any, index: Any) -> dict[str, Mean]:
        batch = constrain_rows(mesh, axes, rows.unpadded(batch))
        key, read = jax.random.fold_in(jax.random.key(0), index), (read_metrics, read_loss)[is_loss]
        return _weighed(lambda: read(call_loss(model, fn, batch, key).output), rows.total)

    if mesh is None:
        return jax.jit(evaluate_batch, static_argnums=0)
    layout = {"in_shardings": (None, by_rows(mesh), None), "out_shardings": replicated(mesh)}
    return jax.jit(evaluate_batch, static_argnums=0, **layout)  # type: ignore[call-overload]


def _placed(model: Module, strategy: Strategy) -> Module:
    placed = strategy.place(model)
    arrays = {leaf.path: leaf.value for leaf in leaves(model)}
    warn_of_undone_splits(strategy, arrays, (leaf.value.sharding for leaf in leaves(placed)))
    return placed


def measure(
    model: Module,
    fn: Callable[..., Any],
    batches: Iterable[Any],
    strategy: Strategy | None,
    autocast: DTypeLike | None,
    is_loss: bool = False,
) -> dict[str, float]:
    """`evaluate`, where `fn` may be a loss function."""
    require_initialized("ex.evaluate", model)
    require_strategy(strategy)
    mesh = None if strategy is None else strategy.mesh
    require_real(mesh)
    require_batches("batches", batches, strategy)
    half = precision.as_autocast_dtype(precision.autocast_dtype() if autocast is None else autocast)
    if mesh is not None and mesh.is_multi_process:
        arrays = (f"{x.path} {x.value.dtype}{list(x.value.shape)}" for x in leaves(model))
        exchange(
            "starting to evaluate",
            model=", ".join(arrays),
            weights_checksum=None if is_loss else checksum(model),
            loader_settings_and_seed=isinstance(batches, DataLoader) and order_of(batches),
        )
    model = model.eval() if strategy is None else _placed(model.eval(), strategy)
    axes = strategy.batch_axes if strategy else ()
    program = _program(fn if _is_hashable(fn) else functools.partial(fn), mesh, axes, is_loss)
    totals: dict[str, Mean] = {}
    pending: collections.deque[dict[str, Mean]] = collections.deque()

    def collect(keep: int) -> None:
        while len(pending) > keep:
            # float32 would lose whole examples once a total passes 2**24.
            means = jax.tree.map(lambda x: np.asarray(x, np.float64), pending.popleft())
            totals.update({k: totals[k].merge(x) if k in totals else x for k, x in means.items()})

    seen = 0
    with aside(batches) if isinstance(batches, DataLoader) else contextlib.nullcontext():
        for seen, batch in enumerate(batches, 1):
            batch, rows = place_batch(own_copy(batch, batches), mesh, "evaluating a batch")
            with precision.autocast(half):
                pending.append(program(rows, model, batch, np.uint32(seen)))
            collect(_IN_FLIGHT)
    collect(0)
    if mesh is not None and mesh.is_multi_process:
        exchange("ending an evaluation")
    if not seen:
        raise ConfigError(
            "There are no batches to evaluate. Pass a loader or a list that holds some, "
            "not an iterator that is used up."
        )
    return {name: finished_on_host(mean) for name, mean in totals.items()}


def _is_hashable(value: object) -> bool:
    return type(value).__hash__ is not None


def require_batches(name: str, batches: Any, strategy: Strategy | None) -> None:
    is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if not is_iterable or isinstance(batches, dict | str | np.ndarray | jax.Array):
        raise ConfigError(
            f"{name} must be an iterable of batches, but got {type(batches).__name__}. "
            "Wrap arrays in ex.DataLoader(data, batch_size), or one batch in a list."
        )
    is_alone = strategy is None or not strategy.mesh.is_multi_process
    if jax.process_count() > 1 and is_alone and isinstance(batches, DataLoader):
        raise ConfigError(
            f"{name} gives each process only its share of the data, so the processes must work "
            "together. Pass a strategy over all devices, such as strategy=ex.Synchronous()."
        )


def evaluate(
    model: Module,
    metric_fn: Callable[[Any, Any], Any],
    batches: Iterable[Any],
    strategy: Strategy | None = None,
    *,
    autocast: DTypeLike | None = None,
) -> dict[str, float]:
    """The metrics of `model.eval()` over all batches, each sample counted once.

    `metric_fn(model, batch)` returns a dict of scalar means, per-example arrays or `Mean`s.
    A `DataLoader` is read from its first batch, and left where it was. `autocast` is as for
    `make_train_step`.
    """
    if not callable(metric_fn):
        raise ConfigError(f"metric_fn must be a function of (model, batch), but got {metric_fn!r}.")
    return measure(model, metric_fn, batches, strategy, autocast)
