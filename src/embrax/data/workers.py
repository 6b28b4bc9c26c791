"""Processes that read and transform the samples of one pass.

They are forked, so they share the data's memory and take any function, a lambda included. A pool of
threads drives them, each process over a socket of its own. `ProcessPoolExecutor` would not do: it
waits for ever on a worker that is killed while it sends, and cannot say which task that was.
"""

import atexit
import collections
import contextlib
import gc
import io
import multiprocessing
import os
import pickle
import queue
import signal
import socket
import stat
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

from embrax.core.errors import ConfigError, EmbraxError
from embrax.data.collate import is_tensor
from embrax.data.generators import generators_of, reseed
from embrax.data.reader import Reader, Request

T = TypeVar("T")
_NO_SAMPLE = -1


def can_fork() -> bool:
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not is_tensor(value):
            return NotImplemented
        # A row of a tensor would take all the other rows along.
        try:
            return sys.modules["torch"].from_numpy, (value.numpy(force=True),)
        except TypeError:
            return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _pickled(value: Any, request: Request) -> memoryview:
    try:
        _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    except Exception as error:
        raise ConfigError(
            f"One of the samples {list(request.indices)} cannot pass between processes: {error}. "
            "Make samples of arrays, numbers and text, or pass workers=0."
        ) from error
    return buffer.getbuffer()


def _portable(error: Exception) -> Exception:
    """The error with its traceback as a note, in a form that the parent can unpickle."""
    text, notes = "".join(traceback.format_exception(error)), getattr(error, "__notes__", [])
    if any(x in str(error) for x in ("no_tracing", "no_execution", "Disallowed")):
        error = ConfigError(
            "A DataLoader's worker cannot run JAX. Keep the data in NumPy arrays and use NumPy "
            "in the dataset and the transform, or pass workers=0."
        )
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = EmbraxError(f"{type(error).__name__}: {error}")
    error.__notes__ = [*notes, f"In the worker:\n{text}"]
    return error


def _reopen_files() -> None:
    """Forked processes share each open file's offset, so one's seek would spoil another's read."""
    import fcntl

    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            number = int(name)
            is_read_only = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_read_only and stat.S_ISREG(os.fstat(number).st_mode):
                with open(f"/proc/self/fd/{name}", "rb", buffering=0) as own:
                    own.seek(os.lseek(number, 0, os.SEEK_CUR))
                    os.dup2(own.fileno(), number)


def _follow(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _become_worker(parent: int) -> None:
    gc.freeze()  # The parent's garbage is the parent's to finalise.
    for number in (signal.SIGINT, signal.SIGTERM):  # The parent may want to save before it ends.
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    _reopen_files()
    # A fork leaves JAX's and PyTorch's threads behind, and both would wait for them for ever.
    jax.config.update("jax_no_tracing", True)
    jax.config.update("jax_no_execution", True)
    jax.config.update("jax_transfer_guard", "disallow_explicit")
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(1)


def _serve(reader: Reader, link: socket.socket, at: Any, parent: int) -> None:
    _become_worker(parent)
    held = generators_of(reader.source.data) | generators_of(reader.transform)
    generators, inbox = list(held.values()), link.makefile("rb")
    link.sendall(pickle.dumps(None))
    with contextlib.suppress(EOFError, OSError):  # The parent has gone.
        while True:
            request = pickle.load(inbox)
            # Each worker would otherwise repeat the draws of the others, and of the last epoch.
            key = 1, request.epoch, request.indices[0]
            reseed(generators, np.random.SeedSequence(reader.seed, spawn_key=key))
            try:
                samples = reader.read(request, lambda index: setattr(at, "value", index))
                reply = _pickled(samples, request)
            except Exception as error:
                reply = _pickled(_portable(error), request)
            at.value = _NO_SAMPLE
            sys.stdout.flush()
            link.sendall(reply)


class _Worker:
    def __init__(self, reader: Reader) -> None:
        context = multiprocessing.get_context("fork")
        self._at = context.RawValue("q", _NO_SAMPLE)
        self._link, theirs = socket.socketpair()
        self._link.settimeout(None)
        theirs.settimeout(None)
        self._inbox = self._link.makefile("rb")
        self.process = context.Process(
            target=_serve, args=(reader, theirs, self._at, os.getpid()), daemon=True
        )
        with theirs, warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*fork\(\)")  # See _become_worker.
            self.process.start()

    def wait_until_ready(self) -> None:
        pickle.load(self._inbox)

    def read(self, request: Request) -> list[Any]:
        try:
            self._link.sendall(_pickled(request, request))
            reply: list[Any] | Exception = pickle.load(self._inbox)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._death(request) from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _death(self, request: Request) -> EmbraxError:
        self.process.join(1)
        status, index = self.process.exitcode or 0, self._at.value
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        where = f"sample {index}" if index >= 0 else f"one of the samples {list(request.indices)}"
        return EmbraxError(
            f"A worker of the DataLoader died at {where}: it {how}. If memory ran out, use fewer "
            "workers. Otherwise pass workers=0 to meet the crash in this process."
        )

    def interrupt(self) -> None:
        self.process.kill()
        with contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)

    def release(self) -> None:
        self.process.join()
        self._inbox.close()
        self._link.close()


class Workers:
    def __init__(self, reader: Reader, count: int) -> None:
        self._workers: list[_Worker] = []
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(count, "embrax-loader")
        self._depth = 2 * count
        atexit.register(self.close)
        try:
            for _ in range(count):
                self._workers.append(_Worker(reader))
            for worker in self._workers:
                worker.wait_until_ready()
                self._idle.put(worker)
        except BaseException:
            self.close()
            raise

    def _read(self, request: Request) -> list[Any]:
        worker = self._idle.get()
        try:
            return worker.read(request)
        finally:
            self._idle.put(worker)

    def read_all(self, jobs: Iterator[tuple[Request, T]]) -> Generator[tuple[list[Any], T]]:
        """The samples of each request, in order."""
        ahead: collections.deque[tuple[Future[list[Any]], T]] = collections.deque()
        failure = None
        while True:
            try:
                while len(ahead) < self._depth and (job := next(jobs, None)):
                    ahead.append((self._threads.submit(self._read, job[0]), job[1]))
            except Exception as error:
                failure = error  # It belongs to a later batch than those under way.
            if not ahead:
                break
            future, rest = ahead.popleft()
            yield future.result(), rest
        if failure is not None:
            raise failure

    def close(self) -> None:
        atexit.unregister(self.close)
        for worker in self._workers:
            worker.interrupt()
        # The garbage collector may close an abandoned pass from one of these threads.
        is_outside = not threading.current_thread().name.startswith("embrax-loader")
        self._threads.shutdown(wait=is_outside, cancel_futures=True)
        while is_outside and self._workers:
            self._workers.pop().release()
