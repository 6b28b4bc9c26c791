"""Time and peak memory of `ex.load`, against a bare safetensors read onto the device.

    python benchmarks/loading.py [--megabytes 100 1000] [--rounds 7]

Each measurement is one load in a fresh process, from a file in the page cache. The contestants
take turns. Peak memory is the growth of the process's resident set, as Linux reports it.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from safetensors import safe_open

import embrax as ex
from embrax import nn

WIDTH = 1024
LAYER_BYTES = 4 * WIDTH * (WIDTH + 1)
MAX_TIME_RATIO, MAX_MEMORY_RATIO = 1.5, 1.3


def build(layers):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))


def load_bare(model, path):
    with safe_open(path, "np") as file:
        return {key: jax.device_put(file.get_tensor(key)) for key in file.keys()}  # noqa: SIM118


CONTESTANTS = {"safetensors": load_bare, "embrax": ex.load}


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(name, path, layers):
    model = build(layers)
    jax.device_put(np.zeros(1, np.float32)).block_until_ready()
    before, start = resident("VmRSS"), time.perf_counter()
    loaded = jax.block_until_ready(CONTESTANTS[name](model, path))
    seconds, peak = time.perf_counter() - start, resident("VmHWM")
    size = sum(x.nbytes for x in jax.tree.leaves(loaded))
    assert size == layers * LAYER_BYTES
    return seconds, (peak - before) / size


def compare(megabytes, rounds, folder):
    """Prints a row for each contestant, and says whether embrax met both targets."""
    layers, path = max(1, round(megabytes * 1e6 / LAYER_BYTES)), folder / "model.safetensors"
    rng = np.random.default_rng(0)
    values = {x: rng.standard_normal(x, np.float32) for x in [(WIDTH, WIDTH), (WIDTH,)]}
    ex.save({key: values[x.shape] for key, x in ex.params(build(layers)).items()}, path)
    results = {name: [] for name in CONTESTANTS}
    for _ in range(rounds):
        for name, runs in results.items():
            command = [sys.executable, __file__, "--measure", name, path, str(layers)]
            runs.append(json.loads(subprocess.check_output(command)))
    seconds = {name: statistics.median(x for x, _ in runs) for name, runs in results.items()}
    memory = {name: max(x for _, x in runs) for name, runs in results.items()}
    ratios = {name: x / seconds["safetensors"] for name, x in seconds.items()}
    for name in CONTESTANTS:
        print(
            f"| {layers * LAYER_BYTES / 1e6:.0f} MB | {name} | {1e3 * seconds[name]:.0f} "
            f"| {ratios[name]:.2f} | {memory[name]:.2f} |"
        )
    return ratios["embrax"] <= MAX_TIME_RATIO and memory["embrax"] <= MAX_MEMORY_RATIO


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        name, path, layers = arguments.measure
        print(json.dumps(measure(name, path, int(layers))))
        return
    print("| Model | Loader | Median ms | Time / bare read | Peak growth / model size |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        met = [compare(size, arguments.rounds, Path(folder)) for size in arguments.megabytes]
    verdict = "met" if all(met) else "MISSED"
    print(f"\nTargets (time {MAX_TIME_RATIO}, memory {MAX_MEMORY_RATIO}): {verdict}")


if __name__ == "__main__":
    main()
