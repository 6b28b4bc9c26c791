"""Exact metrics, and outputs, over a data set."""

import collections
import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from embrax.core.edit.query import require_initialized
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.forward.faults import error_of, is_error, refusing_nan
from embrax.core.module.base import Module
from embrax.core.module.bundle import bundled
from embrax.core.node import leaves
from embrax.core.numerics import precision
from embrax.core.numerics.mean import PerExample, finished_on_host
from embrax.core.processes import checksum, exchange
from embrax.data import DataLoader
from embrax.data.loader import aside, order_of
from embrax.parallel.batch import Rows, describe_batch, place_batch
from embrax.parallel.extras import ExtraPlacer, as_extra
from embrax.parallel.virtual import require_real
from embrax.train import parts
from embrax.train.measurer import Blend, Measurer
from embrax.train.results import read_metrics
from embrax.train.strategies.placement import warn_of_undone_splits
from embrax.train.strategies.protocol import Strategy

_IN_FLIGHT = 8
_OUTPUT = "the output"


class _Tally:
    """The batches' results so far, and some of the batches, on which to try the bare scalars."""

    def __init__(self) -> None:
        self.parts: dict[str, list[Any]] = collections.defaultdict(list)
        self.samples: dict[str, tuple[Any, Rows]] = {}

    def add(self, results: dict[str, Any], fault: Any, batch: Any, rows: Rows) -> None:
        if fault is not None and is_error(fault := np.asarray(fault)):
            raise error_of(fault)
        for name, found in results.items():
            known = self.parts[name]
            if isinstance(found, PerExample):
                known.append(jax.tree.map(np.asarray, found))
                continue
            # float32 would lose whole examples once a total passes 2**24.
            found = jax.tree.map(lambda x: np.asarray(x, np.float64), found)
            known[:] = [known[0].merge(found) if known else found]
            if isinstance(found, Blend) and rows.total:
                self.samples.setdefault("first", (batch, rows))
                self.samples["last"] = batch, rows
                if found.added:  # A count of 0 is both the sum and the average of its parts.
                    self.samples.setdefault(f"first with {name}", (batch, rows))

    def pools(self) -> list[Any]:
        """The rows of the sampled batches, joined where they have one shape."""
        by_shape = collections.defaultdict(list)
        for batch, rows in {id(x): (x, rows) for x, rows in self.samples.values()}.values():
            by_shape[describe_batch(batch, with_rows=False)].append(parts.on_host(batch, rows))
        return [jax.tree.map(_joined, *each) for each in by_shape.values()]


def _joined(*arrays: Any) -> Any:
    return (jax.numpy if isinstance(arrays[0], jax.Array) else np).concatenate(arrays)


def measure(
    model: Module,
    program: Measurer,
    batches: Iterable[Any],
    autocast: DTypeLike | None,
    extra: tuple[Any, ...],
    step: Any = None,
) -> dict[str, Any]:
    """`step` is that of the run that `fit` validates, whose processes are known to agree."""
    strategy, model = program.strategy, model.eval()
    mesh = None if strategy is None else strategy.mesh
    require_real(mesh)
    require_batches("batches", batches, strategy)
    half = precision.as_autocast_dtype(precision.autocast_dtype() if autocast is None else autocast)
    if mesh is not None and mesh.is_multi_process:
        arrays = (f"{x.path} {x.value.dtype}{list(x.value.shape)}" for x in leaves(model))
        exchange(
            "starting to evaluate",
            model=", ".join(arrays),
            weights_checksum=checksum(model) if step is None else None,
            loader_settings_and_seed=isinstance(batches, DataLoader) and order_of(batches),
        )
    if strategy is not None:
        warn_of_undone_splits(strategy, model, {x.path: x.value for x in leaves(model)})
        model = strategy.place(model)
    extra = extra and ExtraPlacer(mesh).place(extra)
    tally, pending, seen = _Tally(), collections.deque[Any](), 0
    with aside(batches) if isinstance(batches, DataLoader) else contextlib.nullcontext():
        for seen, batch in enumerate(batches, 1):
            batch, rows = place_batch(batch, mesh, "evaluating a batch")
            with precision.autocast(half):
                results = program(rows, model, batch, extra, np.uint32(seen), step)
            pending.append((*results, batch, rows))
            if len(pending) > _IN_FLIGHT:
                tally.add(*pending.popleft())
    for each in pending:
        tally.add(*each)
    if mesh is not None and mesh.is_multi_process:
        exchange("ending an evaluation")
    if not seen:
        raise ConfigError(
            "There are no batches to evaluate. Pass a loader or a list that holds some, "
            "not an iterator that is used up."
        )
    is_split = seen > 1 and tally.samples
    sums = program.sums_among_scalars((model, extra, step), tally.pools) if is_split else ()
    return {
        name: float(found[0].added) if name in sums else _finished(name, found)
        for name, found in tally.parts.items()
    }


def _finished(name: str, parts: list[Any]) -> Any:
    try:
        return finished_on_host(parts)
    except ShapeError as error:
        raise type(error)(f"In {name}, {error}") from None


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
    model: Any,
    metric_fn: Callable[..., Any],
    batches: Iterable[Any],
    strategy: Strategy | None = None,
    *,
    autocast: DTypeLike | None = None,
    extra: tuple[Any, ...] = (),
) -> dict[str, Any]:
    """The metrics of `model.eval()` over all batches, each sample counted once.

    `metric_fn(model, batch, *extra)` returns a dict. Arrays and `Mean`s are averaged, and `Sum`s
    and `PerExample`s keep their shapes. A scalar must be a mean or a sum over the examples.
    A `DataLoader` is read from its first batch, and left where it was. `autocast` is as for
    `make_train_step`.
    """
    require_initialized("ex.evaluate", model := bundled(model, "ex.evaluate"))
    if not callable(metric_fn):
        raise ConfigError(f"metric_fn must be a function of (model, batch), but got {metric_fn!r}.")
    program = Measurer(metric_fn, strategy, read_metrics)
    return measure(model, program, batches, autocast, as_extra(extra))


def _call(model: Any, batch: Any, *extra: Any) -> Any:
    try:
        return model(batch, *extra)
    except Exception as error:
        if not isinstance(batch, jax.Array):
            error.add_note(
                f"ex.predict gave the model the whole batch, a {type(batch).__name__}. To pick its "
                "input, pass a function such as fn=lambda model, batch: model(batch['x'])."
            )
        raise


def predict(
    model: Any,
    batches: Iterable[Any],
    fn: Callable[..., Any] | None = None,
    strategy: Strategy | None = None,
    *,
    autocast: DTypeLike | None = None,
    extra: tuple[Any, ...] = (),
) -> Any:
    """The outputs of `model.eval()` for every sample, in order, as NumPy arrays.

    `fn(model, batch, *extra)` replaces `model(batch, *extra)`. It may give any pytree of arrays
    that have a row for each example. The other arguments are those of `evaluate`. NaN in the
    model's output is an error.
    """
    require_initialized("ex.predict", model := bundled(model, "ex.predict"))
    if isinstance(batches, DataLoader) and (batches.shuffle or batches.drop_last):
        raise ConfigError(
            "ex.predict gives every sample in order, but this loader shuffles or drops some. "
            "Make one without shuffle and drop_last."
        )
    fn = _call if fn is None else fn
    if not callable(fn):
        raise ConfigError(f"fn must be a function of (model, batch), but got {fn!r}.")
    program = Measurer(fn, strategy, lambda output: {_OUTPUT: PerExample(output)})
    with refusing_nan():
        return measure(model, program, batches, autocast, as_extra(extra))[_OUTPUT]
