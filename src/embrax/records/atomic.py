"""Replacing a file so that a reader sees the old bytes or the new ones, never a mixture."""

import contextlib
import errno
import glob
import os
import re
import secrets
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from embrax.core.errors import ConfigError

if sys.platform != "win32":
    import fcntl

PathLike: TypeAlias = str | os.PathLike[str]


def is_url(path: PathLike) -> bool:
    """`Path` merges a URL's two slashes, so one is enough. fsspec chains schemes with `::`."""
    return bool(re.match(r"(\w+::)*[A-Za-z][\w+.-]+:/", str(path)))


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        given = repr(path) if isinstance(path, str) else type(path).__name__
        raise ConfigError(f"path must be the name of a file, as a str or Path, but got {given}.")
    if is_url(path):
        raise ConfigError(
            f"{path} is a URL, but this takes local paths only. Mount the bucket, or copy the "
            "files. For checkpoints, fit takes a URL as a str with checkpoint_format='orbax'."
        )
    return Path(os.path.expanduser(path))


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is whole and on the disk."""
    target = Path(os.path.realpath(as_path(path)))
    if target.exists() and not target.is_file():
        raise ConfigError(
            f"{path} is a folder or a device. Name a file, such as model.safetensors."
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    stem = f".{target.name[:50]}"
    _remove_abandoned(target.parent, stem)
    partial = target.with_name(f"{stem}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb") as file:
            _lock(file)
            if target.exists():
                with contextlib.suppress(OSError):  # Some file systems have no modes.
                    partial.chmod(stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":
                file.close()
            os.replace(partial, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(partial)):
            error.filename = str(target)
        raise
    _sync_folder(target.parent)


@contextlib.contextmanager
def owning(folder: Path) -> Iterator[bool]:
    """Locks a folder until the block or the process ends. Yields false if another holds it."""
    with contextlib.ExitStack() as stack:
        is_free = True
        if sys.platform != "win32":
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A fork shares the lock.
            except OSError as error:  # Some file systems have no locks.
                is_free = not isinstance(error, BlockingIOError)
        yield is_free


def _lock(file: BinaryIO) -> bool:
    """Takes a lock that ends with the process. False if it is held, or there are no locks."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _remove_abandoned(folder: Path, stem: str) -> None:
    """Deletes what killed writers left. A live writer locks its file before the first byte."""
    for path in folder.glob(f"{glob.escape(stem)}.{'[0-9a-f]' * 8}.partial"):
        with contextlib.suppress(OSError), open(path, "r+b") as file:
            if path.stat().st_size and _lock(file):
                path.unlink()


def _sync_folder(folder: Path) -> None:
    """Makes the new name survive a power cut, where the file system can promise that."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP, errno.EBADF):
            raise
