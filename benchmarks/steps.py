"""A full AdamW step on five models: embrax beside plain JAX, Equinox, Flax NNX and PyTorch.

python -m benchmarks.steps [MODEL ...] [--rounds N] [--startups N] [--eager]

All start from the same weights, and must agree on the first losses before they are timed.
Start-up and memory are measured in a new process for each contestant.
"""

import argparse
import importlib
import importlib.util
import json
import os
import statistics
import sys
import time

import jax
import numpy as np

from benchmarks import timing
from benchmarks.workloads import WORKLOADS

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

MODULES = {
    "embrax": "with_embrax",
    "jax": "plain_jax",
    "equinox": "with_equinox",
    "flax": "with_flax",
    "torch": "with_torch",
}
DROPOUT = 0.1


def contestant(library):
    return importlib.import_module(f"benchmarks.contestants.{MODULES[library]}")


def entries(workload):
    for library in filter(importlib.util.find_spec, MODULES):
        for idiom in contestant(library).IDIOMS:
            is_left_out = idiom == "compile" and "--eager" in sys.argv
            if not is_left_out and (idiom != "channels_last" or workload.x.ndim == 4):
                yield library, idiom


def checked_trainers(workload):
    weights = contestant("embrax").first_weights(workload)
    trainers, expected = {}, None

    def build(library, idiom, dropout):
        module = contestant(library)
        return module.trainer(workload, module.init(workload, dropout, weights), idiom)

    for entry in entries(workload):
        train = build(*entry, 0.0)
        losses = [float(train()) for _ in range(3)]
        expected = expected or losses
        np.testing.assert_allclose(losses[0], expected[0], rtol=1e-4, err_msg=str(entry))
        # Equinox's and Flax's LSTMs have one bias where the others train two.
        np.testing.assert_allclose(losses, expected, rtol=5e-3, err_msg=str(entry))
        trainers[entry] = build(*entry, DROPOUT) if "wte" in workload.layers else train
    return trainers


def startup(name, library, idiom):
    module, workload = contestant(library), WORKLOADS[name]()
    jax.block_until_ready(jax.random.key(0))
    before, start = timing.peak_megabytes(), time.perf_counter()
    model = jax.block_until_ready(module.init(workload, DROPOUT))
    initialised = time.perf_counter()
    train = module.trainer(workload, model, idiom)
    float(train())
    finished = time.perf_counter()
    for _ in range(5):
        float(train())
    return initialised - start, finished - start, timing.peak_megabytes() - before


def matmul_peak():
    """The best floating-point operations per second of square float32 products."""
    product = jax.jit(lambda a: a @ a)
    sizes = (512, 1024, 2048) if jax.default_backend() == "cpu" else (4096, 8192)
    calls = {n: lambda a=jax.numpy.ones((n, n)): product(a) for n in sizes}  # noqa: B008
    return max(2 * n**3 / min(x) for n, x in timing.interleaved(calls, rounds=3).items())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--startups", type=int, default=1, help="new processes for each; may be 0")
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    parser.add_argument("--startup-of", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.startup_of:
        print(json.dumps(startup(options.models[0], *options.startup_of)))
        return
    peak = matmul_peak()
    print(f"{timing.machine()}; matmul peak {peak / 1e9:.0f} GFLOP/s\n")
    for name in options.models:
        workload = WORKLOADS[name]()
        times = timing.interleaved(checked_trainers(workload), options.rounds)
        rows = [
            (name, "step ms", "embrax's speed-up", "of peak", "init s", "first step s", "peak MB")
        ]
        starts = {entry: [] for entry in times if entry != ("torch", "compile")}
        for entry in [*starts] * options.startups:
            command = "benchmarks.steps", name, "--startup-of", *entry
            starts[entry].append(timing.in_new_process(*command))
        for entry, own in times.items():
            cold = ["-"] * 3
            if starts.get(entry):
                medians = np.median(starts[entry], axis=0)
                cold = [f"{x:.{digits}f}" for x, digits in zip(medians, (3, 2, 0), strict=True)]
            share = 6 * workload.multiply_adds / statistics.median(own) / peak
            speed_up = timing.ratio(own, times["embrax", "default"])
            label = " ".join(entry).removesuffix(" default")
            rows.append((label, timing.milliseconds(own), speed_up, f"{share:.0%}", *cold))
        timing.print_table(*rows)


if __name__ == "__main__":
    main()
