"""What a run shows: its log, its plot and its progress."""

import io
import struct
import sys

import pytest

from embrax.train.fit.callbacks import TensorBoard
from tests.train.fit.test_fit import batches, fit


@pytest.mark.slow
def test_tensorboard_gets_each_steps_loss(tmp_path):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    fit(batches(1, 10), epochs=1, callbacks=[TensorBoard(tmp_path)])
    data, losses = next(tmp_path.iterdir()).read_bytes(), []
    while data:
        (size,) = struct.unpack_from("<Q", data)
        event, data = events.Event.FromString(data[12 : 12 + size]), data[16 + size :]
        losses += [(event.step, x.simple_value) for x in event.summary.value if x.tag == "loss"]
    assert losses == [(1, 0), (2, -10)]


def test_the_plot_has_both_curves(tmp_path):
    pytest.importorskip("matplotlib")
    figure = fit(batches(1, 10), epochs=1, validation=batches(1)).history.plot(tmp_path / "a.png")
    assert [line.get_xydata().tolist() for line in figure.axes[0].lines] == [
        [[1, 0], [2, -10]],
        [[2, -11]],
    ]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_a_bar_in_a_terminal_and_one_line_in_a_log(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    fit(batches(0), steps=120, progress=True)
    text = stream.getvalue()
    assert all(part in text for part in ("120/120", "loss 0", "samples/s"))
    assert ("\r" in text, text.count("\n")) == (is_terminal, 1)
