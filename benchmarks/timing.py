"""Timing contestants in turns, so that the machine's moods hit them all alike."""

import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np


def machine():
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu" and Path("/proc/cpuinfo").exists():
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next((x.partition(": ")[2] for x in lines if x.startswith("model name")), name)
    return (
        f"{name}, {os.cpu_count()} cores, Python {platform.python_version()}, JAX {jax.__version__}"
    )


def interleaved(contestants, rounds=9, seconds=0.3, least=2):
    """Each contestant's seconds per call in each round. A call returns what to wait for."""

    def timed(call, count):
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        jax.block_until_ready(result)
        if hasattr(result, "cpu"):
            result.cpu()
        return (time.perf_counter() - start) / count

    counts = {}
    for name, call in contestants.items():
        timed(call, least + 1)
        counts[name] = max(least, round(seconds / timed(call, least)))
    times = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, call in contestants.items():
            time.sleep(0.1)  # PyTorch's threads spin for a while after a call.
            if counts[name] > 1:
                timed(call, 1)
            times[name].append(timed(call, counts[name]))
    return times


def compare(parts, rounds=7):
    """Prints a table for each part, which is a function that gives its contestants."""
    print(machine(), "\n")
    for part, contestants in parts.items():
        times = interleaved(contestants(), rounds=rounds, least=1)
        rows = [(name, milliseconds(x), ratio(x, times["embrax"])) for name, x in times.items()]
        print_table((part, "ms", "embrax's speed-up"), *rows)


def ratio(numerators, denominators):
    """The median of the rounds' ratios, with their quartiles."""
    low, middle, high = np.percentile(np.divide(numerators, denominators), [25, 50, 75])
    return f"{middle:.2f}x ({low:.2f}-{high:.2f})"


def milliseconds(times):
    return (
        f"{1000 * statistics.median(times):.3g}"
        if statistics.median(times) < 1
        else f"{1000 * statistics.median(times):.0f}"
    )


def peak_megabytes():
    """The accelerator's peak where it reports one, and otherwise the process's."""
    stats = jax.devices()[0].memory_stats()
    if stats:
        return stats["peak_bytes_in_use"] / 1e6
    if Path("/proc/self/status").exists():  # Linux carries ru_maxrss over from the parent.
        return (
            int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
            * 1024
            / 1e6
        )
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def in_new_process(module, *arguments):
    """The JSON that `python -m module arguments` prints last."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(done.stdout.splitlines()[-1])


def print_table(*rows):
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        print(
            "  ".join(f"{cell!s:{width}}" for cell, width in zip(row, widths, strict=True)).rstrip()
        )
    print(flush=True)
