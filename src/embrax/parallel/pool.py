"""Threads that compute gradients, each on a device of its own."""

import collections
import functools
import itertools
import math
import numbers
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.arrays import require_fits, widen
from embrax.core.checks import require_at_least, require_choice, require_positive
from embrax.core.edit.query import require_initialized
from embrax.core.errors import ConfigError, WorkerTimeout, warn
from embrax.core.forward.replicas import REDUCTIONS
from embrax.core.node import Node
from embrax.core.numerics.precision import autocast, autocast_dtype
from embrax.kernels.switch import reference_kernels, uses_reference
from embrax.parallel.devices import Devices, resolve_devices
from embrax.parallel.reduce import (
    as_gradients,
    divided_sum,
    reduce_grads,
    require_alike,
    uncommitted,
)

_Grads = dict[str, Array]


class _Job(NamedTuple):
    batch_id: Any
    future: futures.Future[Any]


def _serve(inbox: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while (task := inbox.get()) is not None:
        task()
        del task  # An idle worker should not keep a model alive.


def _stop(closed: threading.Event, inboxes: Sequence[queue.SimpleQueue[Any]]) -> None:
    closed.set()
    for inbox in inboxes:
        inbox.put(None)


def _on_device(tree: Any, device: Any, name: str) -> Any:
    def put(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUMm":
            require_fits(leaf, name + jax.tree_util.keystr(path))
            # A copy, since the caller may refill its array while the job waits.
            return jax.device_put(leaf.astype(leaf.dtype.newbyteorder("="), order="C"), device)
        return jax.device_put(leaf, device) if isinstance(leaf, jax.Array) else leaf

    if isinstance(tree, Node):
        require_initialized("WorkerPool", tree)
    return jax.tree.map_with_path(put, tree)


def _seconds(timeout: Any) -> float | None:
    if timeout is None or timeout == math.inf:
        return None
    if not isinstance(timeout, numbers.Real) or not float(timeout) >= 0:
        raise ConfigError(f"timeout must be None or at least 0 seconds, but got {timeout!r}.")
    return float(timeout)


def _timed_out(workers: Iterable[int], timeout: float | None) -> WorkerTimeout:
    names = " or ".join(f"worker {worker}" for worker in workers)
    return WorkerTimeout(f"No result came from {names} within {timeout} seconds.")


class WorkerPool:
    """Runs `grad_fn(model, batch)` in several threads at once, each on its own device.

    There is one worker for each local device by default. More workers than devices share them
    round-robin. `grad_fn` is called as it is, so give it `jax.jit`. The gradients that come back
    are bound to no device.

    >>> with WorkerPool(lambda model, batch: {"w": 2 * batch}, num_workers=2) as pool:
    ...     pool.gradients(None, [np.array(1.0), np.array(3.0)], "mean")
    {'w': Array(4., dtype=float32)}
    """

    def __init__(
        self,
        grad_fn: Callable[[Any, Any], Mapping[str, Any]],
        num_workers: int | None = None,
        devices: Devices = None,
    ) -> None:
        if not callable(grad_fn):
            raise ConfigError(f"grad_fn must be a function of (model, batch), but got {grad_fn!r}.")
        available = resolve_devices(devices, local=True)
        if not set(available) <= set(jax.local_devices()):
            raise ConfigError(
                "A worker is a thread, so its device must be among this process's "
                f"{jax.local_devices()}, but got {list(available)}."
            )
        self.num_workers = require_positive(
            "num_workers", len(available) if num_workers is None else num_workers
        )
        self.devices = tuple(itertools.islice(itertools.cycle(available), self.num_workers))
        """The device of each worker."""
        self._grad_fn = grad_fn
        self._changed = threading.Condition()
        self._jobs: list[collections.deque[_Job]] = [collections.deque() for _ in self.devices]
        self._finished: list[int] = []
        """The worker of each result that nobody has received, oldest first."""
        self._closed = threading.Event()
        self._inboxes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in self.devices]
        self._stop = weakref.finalize(self, _stop, self._closed, self._inboxes)
        # Daemons, so that a worker that hangs cannot keep the program from ending.
        self._threads = [
            threading.Thread(target=_serve, args=(inbox,), name=f"embrax-worker-{i}", daemon=True)
            for i, inbox in enumerate(self._inboxes)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, worker: int, batch_id: Any, model: Any, batch: Any) -> None:
        """Queues a batch for a worker, and returns at once. A worker takes its batches in order."""
        device = self.devices[self._require_worker(worker)]
        model, batch = _on_device(model, device, "model"), _on_device(batch, device, "batch")

        def work() -> _Grads:
            grads = self._compute(worker, batch_id, model, batch)
            return {path: uncommitted(value) for path, value in grads.items()}

        def report(_: object) -> None:
            with self._changed:
                self._finished.append(worker)
                self._changed.notify_all()

        with self._changed:
            self._jobs[worker].append(_Job(batch_id, self._start(worker, work, report)))

    def receive(self, worker: int, timeout: float | None = None) -> tuple[Any, _Grads]:
        """The `(batch_id, grads)` of a worker's oldest batch, or the exception that it raised.

        After `timeout` seconds it raises `WorkerTimeout`; the result can still be received later.
        """
        self._require_worker(worker)
        with self._changed:
            if _seconds(timeout) is None and not self._jobs[worker]:
                raise ConfigError(
                    f"Worker {worker} has no batch, so receive would wait forever. "
                    "Call submit first."
                )
            if not self._wait(lambda: worker in self._finished, timeout):
                raise _timed_out([worker], timeout)
            job = self._take(worker)
        return job.batch_id, job.future.result()

    def as_completed(self, timeout: float | None = None) -> Iterator[tuple[int, Any, _Grads]]:
        """Yields `(worker, batch_id, grads)` as batches finish, until none is left.

        Batches that are submitted during the loop count too. `timeout` bounds each wait.
        """
        while True:
            with self._changed:
                if not self._wait(lambda: bool(self._finished) or not any(self._jobs), timeout):
                    raise _timed_out((i for i, jobs in enumerate(self._jobs) if jobs), timeout)
                if not self._finished:
                    return
                job = self._take(worker := self._finished[0])
            yield worker, job.batch_id, job.future.result()

    def all_reduce(self, grads_list: Sequence[Mapping[str, Any]], op: str = "mean") -> _Grads:
        """`reduce_grads` over exactly one set of gradients for each worker."""
        if not isinstance(grads_list, Mapping):
            grads_list = list(grads_list)
            if len(grads_list) != self.num_workers:
                raise ConfigError(
                    f"all_reduce takes the gradients of all {self.num_workers} workers, but got "
                    f"{len(grads_list)}. For any other number use ex.reduce_grads."
                )
        return reduce_grads(grads_list, op)

    def gradients(
        self, model: Any, batches: Iterable[Any], op: str = "mean", *, timeout: float | None = None
    ) -> _Grads:
        """Deals the batches round-robin, and reduces the workers' sums.

        `"mean"` divides by the number of workers, also where some have no batch or several.
        """
        self._require_open()
        require_choice("op", op, REDUCTIONS)
        seconds = _seconds(timeout)
        if isinstance(batches, Mapping) or not isinstance(batches, Iterable):
            raise ConfigError(
                f"batches must be a list of batches, but got a {type(batches).__name__}. "
                "For one batch, pass [batch]."
            )
        hands: list[list[tuple[int, Any]]] = [[] for _ in self.devices]
        for index, batch in enumerate(batches):
            worker = index % self.num_workers
            hands[worker].append((index, _on_device(batch, self.devices[worker], "batch")))
        if not hands[0]:
            raise ConfigError("gradients needs at least one batch, but got none.")
        abandoned = threading.Event()
        jobs = []
        try:
            for worker, hand in enumerate(filter(None, hands)):
                placed = _on_device(model, self.devices[worker], "model")
                work = functools.partial(self._sum, worker, placed, hand, abandoned)
                jobs.append(self._start(worker, work))
            done, late = futures.wait(jobs, seconds, futures.FIRST_EXCEPTION)
            results = [job.result() for job in jobs if job in done]
            if late:
                raise _timed_out((i for i, job in enumerate(jobs) if job in late), timeout)
        finally:
            abandoned.set()
        sums = [total for total, _ in results]
        for worker, total in enumerate(sums):
            require_alike(total, f"worker {worker}", sums[0], "worker 0")
        return divided_sum(sums, self.num_workers if op == "mean" else None, results[0][1])

    def close(self, timeout: float | None = 30.0) -> None:
        """Drops the batches that are queued, and waits for the workers to end.

        Python cannot interrupt a running `grad_fn`. One that outlasts `timeout` gets a warning,
        and its thread ends when it returns.
        """
        seconds, began = _seconds(timeout), time.monotonic()
        with self._changed:
            self._stop()
            self._changed.notify_all()
        for worker, thread in enumerate(self._threads):
            thread.join(None if seconds is None else max(began + seconds - time.monotonic(), 0))
            if thread.is_alive():
                warn(
                    f"Worker {worker} is still in grad_fn {timeout} seconds after the pool closed."
                )
        for jobs in self._jobs:
            jobs.clear()

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._closed.is_set():
            raise ConfigError("The WorkerPool is closed. Use it inside its `with` block.")

    def _require_worker(self, worker: int) -> int:
        self._require_open()
        if require_at_least("worker", worker, 0) >= self.num_workers:
            raise ConfigError(
                f"There is no worker {worker}: the pool has workers 0 to {self.num_workers - 1}."
            )
        return worker

    def _wait(self, ready: Callable[[], bool], timeout: float | None) -> bool:
        met = self._changed.wait_for(lambda: self._closed.is_set() or ready(), _seconds(timeout))
        self._require_open()
        return met

    def _take(self, worker: int) -> _Job:
        self._finished.remove(worker)
        return self._jobs[worker].popleft()

    def _start(
        self, worker: int, work: Callable[[], Any], on_done: Callable[[Any], None] | None = None
    ) -> futures.Future[Any]:
        # JAX keeps these settings for each thread.
        x64, precision = jax.enable_x64.value, jax.default_matmul_precision.value
        half, is_plain = autocast_dtype(), uses_reference()
        future: futures.Future[Any] = futures.Future()
        if on_done:
            future.add_done_callback(on_done)

        def task() -> None:
            try:
                self._require_open()
                with (
                    jax.default_device(self.devices[worker]),
                    jax.enable_x64(x64),
                    jax.default_matmul_precision(precision),
                    autocast(half),
                    reference_kernels(is_plain),
                ):
                    result = jax.block_until_ready(work())
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)

        with self._changed:
            self._require_open()
            self._inboxes[worker].put(task)
        return future

    def _compute(self, worker: int, batch_id: Any, model: Any, batch: Any) -> _Grads:
        try:
            return as_gradients(self._grad_fn(model, batch), f"worker {worker}")
        except Exception as error:
            error.add_note(f"Raised in worker {worker}, on batch {batch_id!r}.")
            raise

    def _sum(
        self, worker: int, model: Any, hand: list[tuple[int, Any]], abandoned: threading.Event
    ) -> tuple[_Grads, dict[str, Any]]:
        """The sum over a worker's batches, in at least float32, and the gradients' own dtypes."""
        total: _Grads = {}
        dtypes = {}
        for index, batch in hand:
            if abandoned.is_set():
                break
            self._require_open()
            grads = self._compute(worker, index, model, batch)
            if index == worker:
                total, dtypes = grads, {path: value.dtype for path, value in grads.items()}
            else:
                require_alike(grads, f"batch {index}", total, f"batch {worker}")
                total = {path: jnp.add(widen(total[path]), grads[path]) for path in total}
        return total, dtypes
