"""How long a checkpoint of a 1 GB state stalls `fit`, beside a bare write of as many bytes.

python -m benchmarks.saving [FOLDER]
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import optax

import embrax as ex
from benchmarks import timing
from embrax import nn

WIDTH, DEPTH, SAVES, EVERY = 2048, 20, 5, 4


def bare_write(path, arrays):
    start = time.perf_counter()
    with open(path, "wb") as file:
        for array in arrays:
            file.write(array.data)
        file.flush()
        os.fsync(file.fileno())
    seconds = time.perf_counter() - start
    path.unlink()
    return seconds


class Clock(ex.callbacks.Callback):
    """Times the gap between a step's end and the next batch, in which `fit` saves."""

    def __init__(self, folder, arrays):
        self.folder, self.arrays, self.stalls, self.writes = folder, arrays, [], []

    def on_step(self, run):
        if run.step % EVERY == 0:  # A real run's last checkpoint is long finished by now.
            while run.step > EVERY and not any(self.folder.glob(f"step-*0{run.step - EVERY}.*")):
                time.sleep(0.1)
            self.writes.append(bare_write(self.folder / "bare", self.arrays))
            self.ended = time.perf_counter()

    def __iter__(self):
        while True:
            for _ in range(EVERY):
                yield np.ones((4, WIDTH), np.float32)
            self.stalls.append(time.perf_counter() - self.ended)


def main():
    model = nn.Stack(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)).init(jax.random.key(0))
    state = ex.TrainState.create(model, optax.adamw(1e-4), jax.random.key(1))
    arrays = [np.asarray(x) for x in jax.tree.leaves(model)] * 3
    with tempfile.TemporaryDirectory(dir=(*sys.argv[1:], None)[0]) as folder:
        clock = Clock(Path(folder), arrays)
        options = {"checkpoint_dir": folder, "checkpoint_every": EVERY, "keep_last": 1}
        options |= {"callbacks": [clock], "log_every": 1, "progress": False}
        ex.fit(state, lambda m, x: m(x).mean(), clock, steps=SAVES * EVERY + 1, **options)
    print(timing.machine(), "\n")
    size = f"{sum(x.nbytes for x in arrays) / 1e9:.2f}"
    first, usual = clock.stalls[0], statistics.median(clock.stalls)
    times = (timing.milliseconds(x) for x in (clock.writes, [first], [usual]))
    timing.print_table(
        ("GB", "bare write ms", "first stall ms", "median stall ms", "stall over bare write"),
        (size, *times, timing.ratio(clock.stalls, clock.writes)),
    )


if __name__ == "__main__":
    main()
