"""Stopping a writer at every one of its file operations, by a kill or by a full disk.

A kill runs no cleanup, so it leaves exactly what was on the disk at that moment. The writer
therefore runs once, and the folder is photographed before each operation. For a full disk it runs
once for each operation: that one fails, and so does every later one that needs room.

Operations are seen in all threads, but only if Python makes them. What native code such as
TensorStore writes between two of them is added to the photographs one file at a time, and
`native=True` makes its writes fail on the full disk too.
"""

import builtins
import contextlib
import errno
import io
import itertools
import os
import resource
import shutil
import stat
import threading
from pathlib import Path
from typing import NamedTuple
from unittest import mock

HOW = "kill", "full disk"
_NEED_ROOM = "open", "write", "fsync", "fdatasync", "mkdir", "rename", "replace", "link", "symlink"
_OTHERS = "unlink", "remove", "rmdir", "truncate", "ftruncate", "chmod", "utime"
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


def check_writer(folder, write, read, old, new, how, *, users_files=(), native=False):
    """After each interruption `read()` gives `old` or `new`, and `write()` then gives `new`.

    `folder` holds the old save. Both functions must wait for their threads, and `read` gives
    something that `==` compares. `users_files` are names in `folder` that must stay as they are,
    and are made if absent. Returns what was read after each interruption.
    """
    for file in (folder / name for name in users_files):
        if not os.path.lexists(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"The user's own {file.name}")
    theirs = {Path(name): photograph(folder)[Path(name)] for name in users_files}
    assert read() == old
    assert old != new
    found = []
    for stop in interruptions(folder, write, how, native=native):
        try:
            found.append(read())
            assert found[-1] in ((new,) if stop.has_returned else (old, new))
            write()
            assert read() == new
            now = photograph(folder)
            assert {name: now.get(name) for name in theirs} == theirs
        except Exception as error:
            error.add_note(f"After a {how} at {stop.operation}")
            raise
    assert old in found, "No operation was interrupted."
    return found


class Stop(NamedTuple):
    """`has_returned` says that the writer reported no failure, so its save must be there."""

    operation: str
    has_returned: bool = False


def interruptions(folder, write, how, *, native=False):
    """Yields once for each interruption of `write()`, with `folder` as that left it."""
    return {"kill": _kills, "full disk": _full_disks}[how](Path(folder), write, native)


def _kills(folder, write, native):
    moments = []
    with _watching(folder, lambda name, path: moments.append((name, path, photograph(folder)))):
        write()
    moments.append(("the end", "", photograph(folder)))
    last = None
    for index, (name, path, picture) in enumerate(moments):
        between = _one_file_at_a_time(last, picture) if native and last is not None else ()
        for state in (*between, picture) if picture != last else ():
            restore(folder, state)
            yield Stop(f"operation {index}: {name} {path}")
        last = picture


def _one_file_at_a_time(before, after):
    """The states on the way, with each new file first half written."""
    state = dict(before)
    files = [name for name in after if name not in before and stat.S_ISREG(after[name].mode)]
    if before.keys() - after.keys() and any(stat.S_ISDIR(x.mode) for x in _gone(before, after)):
        return  # A folder was renamed, which brings all of its files at once.
    for name in sorted(files, key=lambda name: after[name].modified):
        if after[name].content in (x.content for x in _gone(before, after)):
            continue  # Likewise a file.
        state |= {above: after[above] for above in name.parents if above in after}
        yield state | {name: after[name]._replace(content=_first_half(after[name].content))}
        state[name] = after[name]


def _gone(before, after):
    return (entry for name, entry in before.items() if name not in after)


def _first_half(data):
    return data[: (len(data) + 1) // 2]


def _full_disks(folder, write, native):
    start = photograph(folder)
    for index in itertools.count():
        restore(folder, start)
        if (stop := _fill_disk_at(index, folder, write, native)) is None:
            return
        yield stop


def _fill_disk_at(index, folder, write, native):
    count, failed, limits = itertools.count(), [], resource.getrlimit(resource.RLIMIT_FSIZE)

    def before(name, path):
        if next(count) == index or (failed and name in _NEED_ROOM):
            failed.append(f"operation {index}: {name} {path}")
            if native:
                resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    earlier = threading.enumerate()
    try:
        with _watching(folder, before):
            try:
                write()
            finally:
                _wait_for_event_loops(earlier)
    except Exception:
        if not failed:
            raise
        return Stop(failed[0])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return Stop(failed[0], has_returned=True) if failed else None


def _wait_for_event_loops(earlier):
    """A loop that is closed by an error leaves its workers to finish their one operation."""
    for thread in threading.enumerate():
        if thread not in earlier and thread.name.startswith("asyncio_"):
            thread.join(2)


class Entry(NamedTuple):
    """A file's bytes, a link's target, or a folder."""

    mode: int
    content: bytes | str | None = None
    modified: int = 0


def photograph(folder):
    """All that is in `folder`, by relative path."""
    found = {}
    for above, folders, files in os.walk(folder):
        for path in (Path(above, name) for name in (*folders, *files)):
            with contextlib.suppress(FileNotFoundError):  # Native code does not wait.
                entry = Entry((status := path.lstat()).st_mode)
                if not stat.S_ISDIR(entry.mode):
                    content = os.readlink(path) if path.is_symlink() else path.read_bytes()
                    entry = Entry(entry.mode, content, status.st_mtime_ns)
                found[path.relative_to(folder)] = entry
    return found


def restore(folder, picture):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name, (mode, content, modified) in sorted(picture.items()):
        path = folder / name
        if stat.S_ISDIR(mode):
            path.mkdir(stat.S_IMODE(mode))
            continue
        if stat.S_ISLNK(mode):
            path.symlink_to(content)
        else:
            path.write_bytes(content)
            path.chmod(stat.S_IMODE(mode))
        os.utime(path, ns=(modified, modified), follow_symlinks=False)


@contextlib.contextmanager
def _watching(folder, before):
    """Calls `before(name, path)` ahead of each operation in `folder`, one thread at a time."""
    root, lock, real_open = os.path.realpath(folder), threading.RLock(), io.open
    descriptors, is_over = {}, False

    def inside(target, dir_fd=None):
        """The path from `folder` on, or `None` for one elsewhere."""
        if not isinstance(target, int | str | bytes | os.PathLike):
            return None
        if isinstance(target, int):
            return descriptors.get(_identity(target))
        if dir_fd is not None:
            return (above := inside(dir_fd)) and os.path.join(above, os.fsdecode(target))
        above, name = os.path.split(os.path.abspath(os.fsdecode(target)))
        path = Path(os.path.realpath(above), name)
        return str(path.relative_to(root)) if path.is_relative_to(root) else None

    def perform(name, path, action):
        if path is None or is_over:
            return action()
        with lock:
            before(name, path)
            return action()

    def watched(name, real):
        def call(*args, **named):
            target = args[1] if name in ("link", "symlink") else (*args, *named.values())[0]
            path = inside(target, named.get("dir_fd"))
            is_idle = (name == "open" and not (*args, named.get("flags"))[1] & _WRITING) or (
                name == "mkdir" and os.path.isdir(target)
            )
            result = perform(name, None if is_idle else path, lambda: real(*args, **named))
            if name == "open":
                descriptors[_identity(result)] = path
            return result

        return call

    class File(io.FileIO):
        def write(self, data):
            data, path = memoryview(data).cast("B"), inside(self.fileno())
            half = _first_half(data)
            for part in filter(len, (half, data[len(half) :])):
                perform("write", path, lambda part=part: io.FileIO.write(self, part))
            return len(data)

        def truncate(self, size=None):
            return perform(
                "truncate", inside(self.fileno()), lambda: io.FileIO.truncate(self, size)
            )

    def open_file(file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, *a, **k):
        if not set(mode) & set("wxa+") or (path := inside(file)) is None:
            return real_open(file, mode, buffering, encoding, errors, newline, *a, **k)
        plain = mode.replace("b", "").replace("t", "")
        stream = perform("open", path, lambda: File(file, plain, *a, **k))
        descriptors[_identity(stream.fileno())] = path
        if buffering:
            stream = (io.BufferedRandom if "+" in mode else io.BufferedWriter)(stream)
        if "b" in mode:
            return stream
        return io.TextIOWrapper(stream, encoding, errors, newline, line_buffering=buffering == 1)

    calls = {x: watched(x, getattr(os, x)) for x in (*_NEED_ROOM, *_OTHERS) if hasattr(os, x)}
    with (
        mock.patch.multiple(os, **calls),
        mock.patch.object(io, "open", open_file),
        mock.patch.object(builtins, "open", open_file),
    ):
        try:
            yield
        finally:
            is_over = True  # A file that is still open, or a module imported meanwhile, calls on.


def _identity(descriptor):
    """A descriptor's number alone is used again once it is closed."""
    status = os.fstat(descriptor)
    return descriptor, status.st_dev, status.st_ino
