"""What `fit` adds to a bare loop over the same step, in time and in memory, on the demo's model.

python -m benchmarks.fitting
"""

import itertools
import json
import sys
import time

import jax
import optax

import embrax as ex
from benchmarks import timing
from embrax.demo.digits import load_dataset
from embrax.demo.model import DigitNet, loss_fn

WARM_UP, STEPS = 50, 500


def setup():
    train, _, classes = load_dataset(None)
    model = DigitNet(1, 8, classes).init(jax.random.key(0), train["x"][:1])
    state = ex.TrainState.create(model, optax.adamw(1e-3), jax.random.key(1))
    return state, ex.DataLoader(train, 64, shuffle=True, drop_last=True)


def timed_loop(strategy):
    state, loader = setup()
    step = ex.make_train_step(loss_fn, strategy, donate=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for count in (WARM_UP, STEPS):
        start = time.perf_counter()
        for batch in itertools.islice(batches, count):
            state, _ = step(state, batch)
        jax.block_until_ready(state)
    return (time.perf_counter() - start) / STEPS


def timed_fit(strategy):
    """Both loops are timed from the end of their warm-up, which leaves out compilation."""

    class Clock(ex.callbacks.Callback):
        def on_step(self, run):
            if run.step == WARM_UP:
                jax.block_until_ready(run.state)
                self.start = time.perf_counter()

    (state, loader), clock = setup(), Clock()
    ex.fit(state, loss_fn, loader, steps=WARM_UP + STEPS, strategy=strategy, callbacks=[clock])
    return (time.perf_counter() - clock.start) / STEPS


def main():
    jax.config.update("jax_num_cpu_devices", 2)
    if len(sys.argv) > 1:
        state, loader = setup()
        ex.fit(state, loss_fn, loader, steps=int(sys.argv[1]), progress=False)
        print(json.dumps(timing.peak_megabytes()))
        return
    rows = [("strategy", "bare loop ms", "fit ms", "fit over bare loop")]
    for name, strategy in (("none", None), ("Synchronous", ex.Synchronous())):
        bare, fit = zip(
            *((timed_loop(strategy), timed_fit(strategy)) for _ in range(7)), strict=True
        )
        rows.append(
            (name, timing.milliseconds(bare), timing.milliseconds(fit), timing.ratio(fit, bare))
        )
    print(timing.machine(), "\n")
    timing.print_table(*rows)
    peaks = ((n, f"{timing.in_new_process('benchmarks.fitting', n):.1f}") for n in (1000, 10000))
    timing.print_table(("steps", "peak MB"), *peaks)


if __name__ == "__main__":
    main()
