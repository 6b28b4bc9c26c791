"""Exact metrics, and outputs, over a data set."""

import collections
import contextlib
import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from embrax.core.edit.query import require_initialized
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.forward.marks import Mark, marking, run_marked
from embrax.core.module.base import Module
from embrax.core.node import leaves
from embrax.core.numerics import precision
from embrax.core.numerics.mean import Mean, PerExample, Sum, finished_on_host
from embrax.core.processes import checksum, exchange
from embrax.data import DataLoader
from embrax.data.loader import aside, order_of, own_copy
from embrax.kernels.rewrite.options import compiler_options, is_tuned_for_cpu
from embrax.kernels.rewrite.replay import run_rewritten
from embrax.parallel.batch import Rows, place_batch, require_no_model
from embrax.parallel.devices import replicated
from embrax.parallel.extras import Extras, as_extra
from embrax.parallel.virtual import require_real
from embrax.train.results import as_result, call_loss, read_metrics
from embrax.train.strategies.engines import constrain_rows
from embrax.train.strategies.placement import warn_of_undone_splits
from embrax.train.strategies.protocol import Strategy, require_strategy

_IN_FLIGHT, _KEPT = 8, 16
_OUTPUT = "the output"
_compiled: dict[Any, Any] = {}


def _weighed(results: Callable[[], dict[str, Any]], rows: int) -> dict[str, Any]:
    """A built-in loss counts by its labels, and whatever has none to count counts for nothing."""
    with marking():
        traced, shapes = jax.make_jaxpr(results, return_shape=True)()
    counted: list[Any] = []

    def note(mark: Mark) -> Any:
        counted.extend([mark] if mark.divisor is not None else [])
        return mark.value

    def weigh(name: str, value: Any) -> Any:
        own = next((Mean(x.total, x.divisor) for x in counted if x.value is value), value)
        mean, is_empty = (
            as_result(name, own, rows),
            sum((x.divisor == 0).sum() for x in counted) > 0,
        )
        if isinstance(mean, PerExample | Sum):
            return mean
        is_void = is_empty & jnp.isnan(mean.total)
        return jax.tree.map(lambda part: jnp.where(is_void, 0, part), mean)

    values = run_marked(traced, note, enters=False)
    return {
        k: weigh(k, x) for k, x in jax.tree.unflatten(jax.tree.structure(shapes), values).items()
    }


Reader = Callable[[Any], dict[str, Any]]
"""Names the parts of a function's result."""


class Measurer:
    """Runs a function on batches. It is traced anew, since what it closes over may have changed.

    Only a program that comes out the same to the letter is not compiled again.
    """

    def __init__(self, fn: Callable[..., Any], strategy: Strategy | None, read: Reader) -> None:
        require_strategy(strategy)
        self.strategy, self._read, self._fn = strategy, read, fn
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
        strategy = self.strategy
        mesh, axes = (strategy.mesh, strategy.batch_axes) if strategy else (None, ())
        held = replicated(mesh) if mesh else next(filter(None, places), None)
        on_cpu = is_tuned_for_cpu(held)

        def results(model: Module, batch: Any, extra: Any, index: Any, step: Any) -> Any:
            if mesh is not None and mesh.size > 1:
                require_no_model(batch)
            given = constrain_rows(mesh, axes, rows.unpadded(batch)), *extra
            key = jax.random.fold_in(jax.random.key(0), index)
            return _weighed(
                lambda: self._read(call_loss(model, self._fn, given, key, step).output), rows.total
            )

        traced, shapes = jax.make_jaxpr(results, return_shape=True)(*arguments)

        def run(constants: Any, arrays: Any) -> Any:
            return jax.core.eval_jaxpr(traced.jaxpr, constants, *arrays)

        def evaluate_batch(*operands: Any) -> Any:
            return run_rewritten(run, *operands) if on_cpu else run(*operands)

        constants, options = list(traced.consts), compiler_options(traced) if on_cpu else None
        program = jax.jit(
            evaluate_batch, out_shardings=mesh and replicated(mesh), compiler_options=options
        )
        if not traced.effects:  # A callback's Python code is no part of the text.
            text = program.lower(constants, jax.tree.leaves(arguments)).as_text()
            key = hashlib.blake2b(text.encode()).digest(), mesh, places, on_cpu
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
    model: Module,
    program: Measurer,
    batches: Iterable[Any],
    autocast: DTypeLike | None,
    extra: tuple[Any, ...],
    step: Any = None,
) -> dict[str, Any]:
    """`step` is that of the run that `fit` validates, whose processes are known to agree."""
    strategy = program.strategy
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
    model = model.eval() if strategy is None else _placed(model.eval(), strategy)
    extra = extra and Extras(mesh).place(extra)
    parts: dict[str, list[Any]] = collections.defaultdict(list)
    pending: collections.deque[dict[str, Any]] = collections.deque()

    def collect(keep: int) -> None:
        while len(pending) > keep:
            for name, found in pending.popleft().items():
                if isinstance(found, PerExample):
                    parts[name].append(jax.tree.map(np.asarray, found))
                else:  # float32 would lose whole examples once a total passes 2**24.
                    mean = jax.tree.map(lambda x: np.asarray(x, np.float64), found)
                    parts[name] = [parts[name][0].merge(mean) if parts[name] else mean]

    seen = 0
    with aside(batches) if isinstance(batches, DataLoader) else contextlib.nullcontext():
        for seen, batch in enumerate(batches, 1):
            batch, rows = place_batch(own_copy(batch, batches), mesh, "evaluating a batch")
            with precision.autocast(half):
                pending.append(program(rows, model, batch, extra, np.uint32(seen), step))
            collect(_IN_FLIGHT)
    collect(0)
    if mesh is not None and mesh.is_multi_process:
        exchange("ending an evaluation")
    if not seen:
        raise ConfigError(
            "There are no batches to evaluate. Pass a loader or a list that holds some, "
            "not an iterator that is used up."
        )
    return {name: _finished(name, found) for name, found in parts.items()}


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
    model: Module,
    metric_fn: Callable[..., Any],
    batches: Iterable[Any],
    strategy: Strategy | None = None,
    *,
    autocast: DTypeLike | None = None,
    extra: tuple[Any, ...] = (),
) -> dict[str, Any]:
    """The metrics of `model.eval()` over all batches, each sample counted once.

    `metric_fn(model, batch, *extra)` returns a dict of scalar means, per-example arrays or `Mean`s,
    which are averaged, and of `Sum`s and `PerExample`s, which keep their shapes.
    A `DataLoader` is read from its first batch, and left where it was. `autocast` is as for
    `make_train_step`.
    """
    require_initialized("ex.evaluate", model)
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
    model: Module,
    batches: Iterable[Any],
    fn: Callable[..., Any] | None = None,
    strategy: Strategy | None = None,
    *,
    autocast: DTypeLike | None = None,
    extra: tuple[Any, ...] = (),
) -> Any:
    """The outputs of `model.eval()` for every sample, in order, as NumPy arrays.

    `fn(model, batch, *extra)` replaces `model(batch, *extra)`. It may give any pytree of arrays
    that have a row for each example. The other arguments are those of `evaluate`.
    """
    require_initialized("ex.predict", model)
    if isinstance(batches, DataLoader) and (batches.shuffle or batches.drop_last):
        raise ConfigError(
            "ex.predict gives every sample in order, but this loader shuffles or drops some. "
            "Make one without shuffle and drop_last."
        )
    fn = _call if fn is None else fn
    if not callable(fn):
        raise ConfigError(f"fn must be a function of (model, batch), but got {fn!r}.")
    program = Measurer(fn, strategy, lambda output: {_OUTPUT: PerExample(output)})
    return measure(model, program, batches, autocast, as_extra(extra))[_OUTPUT]
