"""Reading ahead in a background thread."""

import collections
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax

T = TypeVar("T")
_END: Any = object()


def prefetched(
    items: Iterator[T], depth: int, interrupt: Callable[[], None] | None = None
) -> Generator[T]:
    """`items`, read at most `depth` ahead. Closing it ends its thread.

    `interrupt` ends whatever that thread may be waiting for.
    """
    if not depth:
        yield from items
        return
    x64, device = jax.enable_x64.value, jax.default_device.value
    reader = None

    def work() -> T:
        nonlocal reader
        reader = threading.current_thread()
        with jax.enable_x64(x64), jax.default_device(device):  # Both are set for each thread.
            return next(items, _END)

    executor = ThreadPoolExecutor(1, "embrax-prefetch")
    try:
        ahead = collections.deque(executor.submit(work) for _ in range(depth))
        while True:
            ahead.append(executor.submit(work))
            if (item := ahead.popleft().result()) is _END:
                return
            yield item
    finally:
        if interrupt is not None:
            interrupt()
        # The garbage collector may close an abandoned pass from the reading thread itself.
        executor.shutdown(wait=threading.current_thread() is not reader, cancel_futures=True)
