"""Changing several files of a folder at once, so that no reader meets old ones beside new ones.

The new files are written into a hidden folder. One rename of that folder commits the change. Then
the old files leave and the new ones move in, by a plan that anyone can take up after a kill.
"""

import contextlib
import dataclasses
import errno
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from embrax.core.errors import RecordError
from embrax.records.atomic import locked, partial_path, remove_abandoned, replacing, sync_folder

_COMMITTED = ".embrax-unfinished-save"
_PLAN, _NEW, _HAVE_LEFT = "plan.json", "new", "old-files-have-left"


@dataclasses.dataclass
class Change:
    """What is to happen in a folder. Names are relative to it, and are handled in their order.

    Attributes:
        staging: Where to write the new files.
        arriving: The files in `staging`. The one without which a reader finds nothing goes last.
        leaving: The old files, each with whether it may be deleted. The others, and any that is in
            the way of a new file, move to a subfolder `replaced-...`.
    """

    staging: Path
    arriving: list[str] = dataclasses.field(default_factory=list)
    leaving: dict[str, bool] = dataclasses.field(default_factory=dict)


@contextlib.contextmanager
def changing(folder: Path) -> Iterator[Change]:
    """Carries out the change after the block. If the block fails, the folder is as it was."""
    folder.mkdir(parents=True, exist_ok=True)
    with _turn_to_write(folder), contextlib.ExitStack() as stack:
        finish_interrupted_change(folder)
        remove_abandoned(folder / _COMMITTED)
        (partial := partial_path(folder / _COMMITTED)).mkdir(mode=0o700)
        stack.enter_context(locked(partial))
        try:
            (change := Change(partial / _NEW)).staging.mkdir()
            yield change
            _write_plan(folder, partial, change)
            _commit(folder, partial)
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        try:
            _carry_out(folder)
        except OSError as error:
            error.add_note(f"The new save is whole. Loading {folder} with embrax puts it in place.")
            raise


@contextlib.contextmanager
def _turn_to_write(folder: Path) -> Iterator[None]:
    """Waits for other writers, since a plan holds only for the folder as it was when planned."""
    lock = partial_path(folder / _COMMITTED, "0" * 8)
    while True:
        with contextlib.suppress(FileExistsError):
            lock.mkdir()
        with locked(lock, waits=True) as is_held:
            if is_held is False:  # The writer before has removed it.
                continue
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    lock.rmdir()
            return


def finish_interrupted_change(folder: Path) -> None:
    """Completes a change that was committed. It waits for a writer that is still alive."""
    if not (folder / _COMMITTED).is_dir():
        return
    try:
        with locked(folder / _COMMITTED, waits=True) as is_held:
            if is_held is not False:
                _carry_out(folder)
    except OSError as error:
        raise RecordError(
            f"A save to {folder} was interrupted, and cannot be completed: {error}. It is whole, "
            f"partly in {_COMMITTED}. Load it as its owner, or from a copy that can be written."
        ) from error


def _stamp(file: Path) -> list[int]:
    """Changes if another program writes the file."""
    status = file.lstat()
    return [status.st_size, status.st_mtime_ns]


def _write_plan(folder: Path, partial: Path, change: Change) -> None:
    for name in change.arriving:
        if (old := folder / name).is_file() and not old.is_symlink():
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                shutil.copymode(old, change.staging / name)
    present = (name for name in change.leaving if os.path.lexists(_inside(folder, name)))
    plan = {
        "leaving": {x: _stamp(folder / x) if change.leaving[x] else None for x in present},
        "arriving": change.arriving,
        "aside": f"replaced-{secrets.token_hex(4)}",
    }
    with replacing(partial / _PLAN) as file:
        file.write(json.dumps(plan).encode())


def _read_plan(committed: Path) -> Any:
    """A copy of an unfinished save may have been cut short. Then no old file may leave."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        plan = json.loads((committed / _PLAN).read_bytes())
        is_whole = all((committed / _NEW / name).exists() for name in plan["arriving"])
        if is_whole or (committed / _HAVE_LEFT).exists():
            return plan
    raise RecordError(
        f"{committed} holds an interrupted save, of which a part is damaged or missing. Copy it "
        "again, or move it out of the folder to go on with the files that are there."
    )


def _commit(folder: Path, partial: Path) -> None:
    while True:
        try:
            partial.rename(folder / _COMMITTED)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            finish_interrupted_change(folder)  # Without locks, another writer can be first.


def _inside(folder: Path, name: str) -> Path:
    """A plan may have come with a folder from elsewhere, so it must not lead out of it."""
    if not (folder / name).parent.resolve().is_relative_to(folder.resolve()) or ".." in name:
        raise RecordError(f"A save cannot change {name}, which leads out of its folder {folder}.")
    return folder / name


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)


def _carry_out(folder: Path) -> None:
    """Each part can be run again, from wherever it was stopped."""
    committed = folder / _COMMITTED
    if (committed / _PLAN).exists():
        sync_folder(folder)
        plan = _read_plan(committed)
        aside = _inside(folder, plan["aside"])
        if not (committed / _HAVE_LEFT).exists():
            for name, stamp in plan["leaving"].items():
                if os.path.lexists(old := _inside(folder, name)):
                    old.unlink() if _stamp(old) == stamp else _move(old, _inside(aside, name))
            sync_folder(folder)
            (committed / _HAVE_LEFT).touch()
            sync_folder(committed)
        for name in plan["arriving"]:
            if (new := _inside(committed, f"{_NEW}/{name}")).exists():
                if os.path.lexists(target := _inside(folder, name)):
                    _move(target, _inside(aside, name))
                _move(new, target)
        sync_folder(folder)
        (committed / _PLAN).unlink()
    committed.rename(spent := partial_path(committed))
    shutil.rmtree(spent, ignore_errors=True)
