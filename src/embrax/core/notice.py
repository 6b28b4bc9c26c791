"""Says on a terminal that a compile is taking a while."""

import contextlib
import sys
import threading
from collections.abc import Iterator

import tqdm

_PATIENCE_SECONDS = 3
_NOTHING = contextlib.nullcontext()


def compiling(what: str, is_new: bool = True) -> contextlib.AbstractContextManager[None]:
    """Surrounds a call that compiles `what` if it `is_new`. The line is erased when that ends."""
    return _shown(what) if is_new and sys.stderr and sys.stderr.isatty() else _NOTHING


@contextlib.contextmanager
def _shown(what: str) -> Iterator[None]:
    has_ended = threading.Event()

    def show() -> None:
        if not has_ended.wait(_PATIENCE_SECONDS):
            with tqdm.tqdm(desc=f"Compiling {what}", bar_format="{desc} ...", leave=False):
                has_ended.wait()

    (thread := threading.Thread(target=show, daemon=True)).start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
