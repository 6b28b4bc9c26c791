"""Reading ahead in a background thread."""

import collections
import itertools
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

T = TypeVar("T")


def prefetched(read: Callable[[int], T], items: Iterable[int], depth: int) -> Generator[T]:
    """`map(read, items)`, at most `depth` results ahead. Closing it ends its thread."""
    if not depth:
        for item in items:
            yield read(item)
        return
    x64, device = jax.enable_x64.value, jax.default_device.value
    reader = None

    def work(item: int) -> T:
        nonlocal reader
        reader = threading.current_thread()
        with jax.enable_x64(x64), jax.default_device(device):  # Both are set for each thread.
            return read(item)

    executor = ThreadPoolExecutor(1, "embrax-prefetch")
    try:
        jobs = (executor.submit(work, item) for item in items)
        ahead = collections.deque(itertools.islice(jobs, depth))
        while ahead:
            ahead.extend(itertools.islice(jobs, 1))
            yield ahead.popleft().result()
    finally:
        # The garbage collector may close an abandoned pass from the reading thread itself.
        executor.shutdown(wait=threading.current_thread() is not reader, cancel_futures=True)
