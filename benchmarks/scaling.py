"""How the step scales: over two devices, with accumulation, and with depth.

python -m benchmarks.scaling [devices] [engines] [accumulation] [guards] [depth] [stack]
"""

import sys
import time
from unittest import mock

import jax
import numpy as np

import embrax as ex
from benchmarks import timing, workloads
from benchmarks.contestants import plain_jax, with_embrax
from benchmarks.contestants.jax_common import OPTIMIZER, device_batch


def trainer(workload, **options):
    return with_embrax.trainer(workload, with_embrax.init(workload, 0.1), **options)


def compare(title, contestants, **options):
    times = timing.interleaved(contestants, **options)
    first = next(iter(times.values()))
    rows = ((name, timing.milliseconds(x), timing.ratio(x, first)) for name, x in times.items())
    timing.print_table((title, "step ms", "time over the first row's"), *rows)


def devices():
    workload, pair = workloads.mlp(), jax.devices()[:2]
    step, state = plain_jax.step_and_state(workload, plain_jax.init(workload, 0.0), "i")
    step, state = jax.pmap(step, "i", donate_argnums=0, devices=pair), ex.replicate(state, pair)
    batch = workload.x, workload.y
    shards, running = ex.split_batch(batch, len(pair)), []

    def plain():
        nonlocal state
        state, loss = step(state, *shards)
        running.append(loss)
        if len(running) > 4:  # As embrax does: a full queue can deadlock XLA's CPU collectives.
            running.pop(0).block_until_ready()
        return [loss]

    ours = trainer(workload, batch=batch, strategy=ex.Synchronous(devices=pair, engine="pmap"))
    compare(f"MLP on {len(pair)} devices", {"embrax": ours, "pmap, a psum for each leaf": plain})


def engines():
    for name, make in workloads.WORKLOADS.items():
        strategies = {x: ex.Synchronous(devices=2, engine=x) for x in ("jit", "pmap")}
        workload = make()
        options = {"workload": workload, "batch": (workload.x, workload.y)}
        compare(name, {x: trainer(**options, strategy=each) for x, each in strategies.items()})


def accumulation():
    workload = workloads.resnet()
    quarter = trainer(workload, batch=jax.tree.map(lambda x: x[:16], device_batch(workload)))
    contestants = {
        "four steps of 16": lambda: [quarter() for _ in range(4)],
        "accumulate=4 over 64": trainer(workload, accumulate=4),
    }
    compare("ResNet", contestants)


def guards():
    """What the range checks cost: the same step, traced with nothing to collect their faults."""
    for name in ("gpt", "resnet"):
        bare, checked = (trainer(workloads.WORKLOADS[name]()) for _ in range(2))
        with mock.patch("embrax.train.gradients.with_faults", lambda fn: (fn(), None)):
            bare()
        compare(name, {"without checks": bare, "with": checked}, rounds=31, seconds=0)


def compiled(workload):
    """The seconds to trace and compile the step, and the bytes that it needs."""
    state = ex.TrainState.create(with_embrax.init(workload, 0.1), OPTIMIZER, jax.random.key(0))
    step = ex.make_train_step(with_embrax.loss_fn(workload), donate=True)
    jax.clear_caches()
    start = time.perf_counter()
    memory = step.lower(state, device_batch(workload)).compile().memory_analysis()
    return time.perf_counter() - start, memory.argument_size_in_bytes + memory.temp_size_in_bytes


def at_depths(title, make, depths):
    models = {depth: make(depth) for depth in depths}
    costs = np.median([[compiled(x) for x in models.values()] for _ in range(3)], axis=0)
    times = timing.interleaved({depth: trainer(x) for depth, x in models.items()})
    rows = [(title, "step ms", "growth", "compile s", "growth", "MB", "growth")]
    for (depth, own), (seconds, size) in zip(times.items(), costs, strict=True):
        rows.append(
            (
                f"depth {depth}",
                timing.milliseconds(own),
                timing.ratio(own, times[depths[0]]),
                f"{seconds:.2f}",
                f"{seconds / costs[0][0]:.2f}x",
                f"{size / 1e6:.1f}",
                f"{size / costs[0][1]:.2f}x",
            )
        )
    timing.print_table(*rows)


def depth():
    at_depths("MLP", workloads.mlp, (48, 480))


def stack():
    at_depths("GPT", workloads.gpt, (4, 40))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    print(timing.machine(), "\n")
    for part in (devices, engines, accumulation, guards, depth, stack):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
