"""Exact metrics over a data set."""

import collections
import contextlib
import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from embrax.core import precision
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.marks import Mark, marking, run_marked
from embrax.core.mean import Mean, PerExample, finished_on_host
from embrax.core.module import Module
from embrax.core.node import leaves
from embrax.core.processes import checksum, exchange
from embrax.core.query import require_initialized
from embrax.data import DataLoader
from embrax.data.loader import aside, order_of, own_copy
from embrax.parallel.batch import Rows, place_batch
from embrax.parallel.devices import replicated
from embrax.parallel.virtual import require_real
from embrax.train.results import as_mean, call_loss, read_loss, read_metrics
from embrax.train.strategies.engines import constrain_rows
from embrax.train.strategies.placement import warn_of_undone_splits
from embrax.train.strategies.protocol import Strategy, require_strategy

_IN_FLIGHT, _KEPT = 8, 16
_compiled: dict[Any, Any] = {}


def _weighed(results: Callable[[], dict[str, Any]], rows: int) -> dict[str, Any]:
    """A built-in loss counts by its labels, and whatever has none to count counts for nothing."""
    with marking():
        traced, shapes = jax.make_jaxpr(results, return_shape=True)()
    counted: list[Any] = []

    def note(mark: Mark) -> Any:
        counted.extend([mark] if mark.divisor is not None else [])
        return mark.value

    def weigh(value: Any) -> Any:
        if isinstance(value, PerExample):
            if jnp.shape(value.values)[:1] != (rows,):
                raise ShapeError(
                    f"ex.PerExample needs a row for each of the batch's {rows} examples, "
                    f"but got shape {jnp.shape(value.values)}."
                )
            return value
        own = next((Mean(x.total, x.divisor) for x in counted if x.value is value), value)
        mean, is_empty = as_mean(own, rows), sum((x.divisor == 0).sum() for x in counted) > 0
        is_void = is_empty & jnp.isnan(mean.total)
        return jax.tree.map(lambda part: jnp.where(is_void, 0, part), mean)

    values = run_marked(traced, note, enters_remat=False)
    return {k: weigh(x) for k, x in jax.tree.unflatten(jax.tree.structure(shapes), values).items()}


class Measurer:
    """Runs a function on batches. It is traced anew, since what it closes over may have changed.

    Only a program that comes out the same to the letter is not compiled again.
    """

    def __init__(self, fn: Callable[..., Any], strategy: Strategy | None, is_loss: bool) -> None:
        require_strategy(strategy)
        self.strategy, self.is_loss, self._fn = strategy, is_loss, fn
        self._programs: dict[Any, Any] = {}

    def __call__(self, rows: Rows, *arguments: Any) -> dict[str, Any]:
        arrays, structure = jax.tree.flatten(arguments)
        places = tuple(getattr(x, "sharding", None) for x in arrays)
        key = rows, structure, places, tuple(map(jax.typeof, arrays))
        if key not in self._programs:
            self._programs[key] = self._compile(rows, arguments, places)
        program, constants, results = self._programs[key]
        return jax.tree.unflatten(results, program(constants, arrays))  # type: ignore[no-any-return]

    def _compile(self, rows: Rows, arguments: Any, places: Any) -> Any:
        strategy, read = self.strategy, read_loss if self.is_loss else read_metrics
        mesh, axes = (strategy.mesh, strategy.batch_axes) if strategy else (None, ())

        def results(model: Module, batch: Any, index: Any) -> Any:
            batch = constrain_rows(mesh, axes, rows.unpadded(batch))
            key = jax.random.fold_in(jax.random.key(0), index)
            return _weighed(lambda: read(call_loss(model, self._fn, batch, key).output), rows.total)

        traced, shapes = jax.make_jaxpr(results, return_shape=True)(*arguments)

        def evaluate_batch(constants: Any, arrays: Any) -> Any:
            return jax.core.eval_jaxpr(traced.jaxpr, constants, *arrays)

        constants = list(traced.consts)
        program = jax.jit(evaluate_batch, out_shardings=mesh and replicated(mesh))
        if not traced.effects:  # A callback's Python code is no part of the text.
            text = program.lower(constants, jax.tree.leaves(arguments)).as_text()
            key = hashlib.blake2b(text.encode()).digest(), mesh, places
            program = program if "callback" in text else _compiled.pop(key, program)
            _compiled[key] = program
            for oldest in list(_compiled)[:-_KEPT]:
                del _compiled[oldest]
        return program, constants, jax.tree.structure(shapes)


def _placed(model: Module, strategy: Strategy) -> Module:
    placed = strategy.place(model)
    arrays = {leaf.path: leaf.value for leaf in leaves(model)}
    warn_of_undone_splits(strategy, arrays, (leaf.value.sharding for leaf in leaves(placed)))
    return placed


def measure(
    model: Module, program: Measurer, batches: Iterable[Any], autocast: DTypeLike | None
) -> dict[str, Any]:
    require_initialized("ex.evaluate", model)
    strategy, is_loss = program.strategy, program.is_loss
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
    totals: dict[str, Mean] = {}
    per_example: dict[str, list[Any]] = collections.defaultdict(list)
    pending: collections.deque[dict[str, Any]] = collections.deque()

    def collect(keep: int) -> None:
        while len(pending) > keep:
            for name, found in pending.popleft().items():
                if isinstance(found, PerExample):
                    per_example[name].append(np.asarray(found.values))
                else:  # float32 would lose whole examples once a total passes 2**24.
                    mean = jax.tree.map(lambda x: np.asarray(x, np.float64), found)
                    totals[name] = totals[name].merge(mean) if name in totals else mean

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
    found = {name: np.concatenate(parts) for name, parts in per_example.items()}
    return {name: finished_on_host(mean) for name, mean in totals.items()} | found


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
) -> dict[str, Any]:
    """The metrics of `model.eval()` over all batches, each sample counted once.

    `metric_fn(model, batch)` returns a dict of scalar means, per-example arrays or `Mean`s,
    which are averaged, and of `Sum`s and `PerExample`s, which keep their shapes.
    A `DataLoader` is read from its first batch, and left where it was. `autocast` is as for
    `make_train_step`.
    """
    if not callable(metric_fn):
        raise ConfigError(f"metric_fn must be a function of (model, batch), but got {metric_fn!r}.")
    return measure(model, Measurer(metric_fn, strategy, False), batches, autocast)
