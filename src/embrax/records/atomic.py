"""Replacing a file so that a reader sees the old bytes or the new ones, never a mixture."""

import contextlib
import errno
import os
import re
import secrets
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from embrax.core.errors import ConfigError, UnwritableError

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


def require_writable(folder: Path, name: str) -> None:
    try:
        as_path(folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(b"0")
    except OSError as error:
        raise UnwritableError(
            f"{name} {folder} cannot be written: {error.strerror}. Choose a writable folder."
        ) from None


def partial_path(target: Path, token: str | None = None) -> Path:
    """A hidden name beside `target`, for what is still being written.

    The name holds a checksum of itself, so no file that someone else named is taken for one.
    """
    start = f".{target.name[:50]}.{token or secrets.token_hex(4)}"
    return target.with_name(f"{start}{zlib.crc32(os.fsencode(start)):08x}.partial")


def remove_abandoned(target: Path) -> None:
    """Deletes what killed writers of `target` left. A live one takes a lock before it writes."""
    for path in target.parent.glob(".*.partial"):
        if path == partial_path(target, path.stem[-16:-8]):
            remove_if_abandoned(path)


def remove_if_abandoned(path: Path) -> None:
    with contextlib.suppress(OSError), locked(path) as is_abandoned:
        if is_abandoned and path.is_dir() and any(path.iterdir()):
            shutil.rmtree(path)
        elif is_abandoned and path.is_file() and path.stat().st_size:
            path.unlink()


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is whole and on the disk."""
    target = Path(os.path.realpath(as_path(path)))
    if target.exists() and not target.is_file():
        raise ConfigError(
            f"{path} is a folder or a device. Name a file, such as model.safetensors."
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(target)
    partial = partial_path(target)
    try:
        with open(partial, "xb") as file, locked(partial):
            # It may be new, and some file systems have no modes.
            with contextlib.suppress(OSError):
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
            file.close()
            os.replace(partial, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(partial)):
            error.filename = str(target)
        raise
    sync_folder(target.parent)


@contextlib.contextmanager
def locked(path: Path, *, waits: bool = False) -> Iterator[bool | None]:
    """Locks a file or folder until the block or the process ends.

    Yields whether it got the lock on what is now at `path`, or `None` where there are no locks.
    """
    with contextlib.ExitStack() as stack:
        is_held = None
        try:
            if sys.platform != "win32":
                stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A fork shares the lock.
                is_held = os.path.samestat(os.fstat(descriptor), path.stat())
        except OSError as error:
            is_held = False if isinstance(error, BlockingIOError | FileNotFoundError) else None
        yield is_held


def sync_folder(folder: Path) -> None:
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
