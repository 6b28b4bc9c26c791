"""Running a generation's steps: in one compiled loop, or in Python's for a stream and on a CPU."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from embrax.core.forward import faults
from embrax.core.notice import compiling
from embrax.core.tracing import is_top_level
from embrax.kernels.rewrite.options import is_tuned_for_cpu
from embrax.kernels.rewrite.stages import in_stages
from embrax.models.generation.steps import advance, read_chunk
from embrax.models.generation.task import Progress, Reader, Task


def decode(task: Task, progress: Progress, cache: Any, keeps_cache: bool) -> tuple[Progress, Any]:
    """The progress at the end, and the cache. A `cache` that is given is used up."""
    if not is_top_level():
        result, fault = _in_one_program(task, progress, cache, keeps_cache)
        faults.report(fault)
    elif _is_on_one_cpu(task):
        for result in step_by_step(task, progress, cache):  # noqa: B007
            pass
        return result if task.stops.count else (progress, None)
    else:
        with compiling("the decoder"):
            result, fault = _in_one_program(task, progress, cache, keeps_cache)
        _raise(fault)
    return result  # type: ignore[no-any-return]


def _raise(fault: Any) -> None:
    if fault is not None and faults.is_error(fault := np.asarray(fault)):
        raise faults.error_of(fault)


def _is_on_one_cpu(task: Task) -> bool:
    """A CPU spends far longer on a block than Python on calling it, so the loops can be here."""
    placed = [x.sharding for x in jax.tree.leaves(task) if getattr(x, "committed", False)]
    is_on_one_device = all(len(sharding.device_set) == 1 for sharding in placed)
    return is_on_one_device and is_tuned_for_cpu(next(iter(placed), None))


@functools.partial(jax.jit, static_argnums=3)
def _in_one_program(task: Task, progress: Progress, cache: Any, keeps_cache: bool) -> Any:
    def unfinished(carry: tuple[Progress, Any]) -> Any:
        return (carry[0].step < task.stops.count) & ~carry[0].ended.all()

    def run() -> Any:
        first = task.reader.empty_cache(*progress.rows.tokens.shape) if cache is None else cache
        read = functools.partial(read_chunk, task, progress.rows)
        filled = jax.lax.fori_loop(0, (task.start - task.first) // task.chunk_size, read, first)
        last = jax.lax.while_loop(unfinished, lambda x: advance(task, *x), (progress, filled))
        return last[0], last[1] if keeps_cache else None

    return faults.with_faults(run)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _empty_cache(reader: Reader, batch_size: int, slots: int) -> Any:
    return reader.empty_cache(batch_size, slots)


class _Step:
    """`fn(task, changing, cache)` with its faults, for a loop in Python. It uses the cache up."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        def checked(*arguments: Any) -> Any:
            return faults.with_faults(lambda: fn(*arguments))

        self._in_stages, self._whole = in_stages(checked), jax.jit(checked, donate_argnums=2)

    def for_task(self, task: Task, changing: Any, cache: Any) -> Callable[..., Any]:
        if _is_on_one_cpu(task):
            return self._in_stages(task, changing, cache)  # type: ignore[no-any-return]
        return functools.partial(self._whole, task)


_READ = _Step(lambda task, where, cache: read_chunk(task, where[0], where[1], cache))
_ADVANCE = _Step(advance)


def step_by_step(task: Task, progress: Progress, cache: Any) -> Iterator[tuple[Progress, Any]]:
    """The progress and the cache after each new token. The next step uses that cache up."""
    rows, chunks = progress.rows, (task.start - task.first) // task.chunk_size
    with compiling("the decoder"):
        cache = _empty_cache(task.reader, *rows.tokens.shape) if cache is None else cache
        step = _ADVANCE.for_task(task, progress, cache)
        read = _READ.for_task(task, (rows, np.int32(0)), cache) if chunks else None
    for index in np.arange(chunks, dtype=np.int32):
        with compiling("the decoder", not index):
            cache, fault = read((rows, index), cache)  # type: ignore[misc]
        _raise(fault)
    for count in range(task.stops.count):
        with compiling("the decoder", not count):
            (progress, cache), fault = step(progress, cache)
        _raise(fault)
        has_ended = np.asarray(progress.ended).all()
        yield progress, cache
        if has_ended:
            return
