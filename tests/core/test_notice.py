import io
import threading

import pytest

from embrax.core import notice


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.was_written = lambda: is_terminal, threading.Event()

    def write(self, text):
        self.was_written.set()
        return super().write(text)


@pytest.mark.parametrize(("is_terminal", "patience"), [(True, 0), (True, 60), (False, 0)])
def test_only_a_long_compile_says_so_and_only_on_a_terminal(monkeypatch, is_terminal, patience):
    monkeypatch.setattr("sys.stderr", screen := Screen(is_terminal))
    monkeypatch.setattr(notice, "_PATIENCE_SECONDS", patience)
    is_shown = is_terminal and not patience
    with notice.compiling("the train step"):
        screen.was_written.wait(30 if is_shown else 0.05)
    assert ("Compiling the train step" in screen.getvalue()) == is_shown
