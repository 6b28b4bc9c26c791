"""The harness finds the faults of careless writers, and none in careful ones."""

import concurrent.futures
import contextlib
import os
import shutil
import subprocess

import pytest

from tests.interruptions import HOW, check_writer, interruptions


def in_place(file):
    file.write_text("new")


def renaming(file):
    file.with_name("next").write_text("new")
    os.replace(file.with_name("next"), file)


def deleting_first(file):
    file.with_name("next").write_text("new")
    file.unlink()
    file.with_name("next").rename(file)


def in_a_thread(write):
    def threaded(file):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(write, file).result()

    return threaded


def tidying_up(file):
    renaming(file)
    shutil.rmtree(file.with_name("notes"), ignore_errors=True)


def undoing(file):
    old = file.rename(file.with_name("old"))
    try:
        file.write_text("new")
    finally:
        if not file.exists() or file.read_text() != "new":
            os.system(f"mv {old} {file}")


def silent(file):
    with contextlib.suppress(OSError):
        renaming(file)


def check(folder, write, how):
    (file := folder / "save").write_text("old")
    arguments = lambda: write(file), file.read_text, "old", "new", how
    return check_writer(folder, *arguments, users_files=["notes/save"])


@pytest.mark.parametrize(
    ("write", "fails"),
    [
        (renaming, ()),
        (in_a_thread(renaming), ()),
        (in_place, HOW),
        (in_a_thread(in_place), HOW),
        (deleting_first, HOW),
        (tidying_up, HOW),
        (undoing, ["kill"]),
        (silent, ["full disk"]),
    ],
)
@pytest.mark.parametrize("how", HOW)
def test_only_a_careless_writer_fails(tmp_path, write, fails, how):
    with contextlib.ExitStack() as stack:
        if how in fails:
            stack.enter_context(pytest.raises((AssertionError, FileNotFoundError), match="After a"))
        check(tmp_path, write, how)


@pytest.mark.parametrize(
    ("how", "expected"), [("kill", [None, "ne", "new\n"]), ("full disk", [""])]
)
def test_writes_that_python_does_not_see_are_interrupted_too(tmp_path, how, expected):
    def write():
        with contextlib.suppress(OSError):
            (tmp_path / "begun").mkdir()
        subprocess.run("echo new > save", shell=True, cwd=tmp_path, check=True)

    file = tmp_path / "save"
    stops = interruptions(tmp_path, write, how, native=True)
    assert [file.read_text() if file.exists() else None for _ in stops] == expected
