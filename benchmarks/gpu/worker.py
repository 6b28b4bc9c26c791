"""One contestant on one model. It compiles, says so, and is timed when it reads a line.

A contestant's `prepare(workload, idiom)` compiles, and gives a function that takes the device's
memory and gives the call to time.
"""

import collections
import importlib
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.gpu.workloads import WORKLOADS

CONTESTANTS = {
    "torch.compile": ("with_torch", "compile"),
    "torch": ("with_torch", "eager"),
    "embrax": ("with_embrax", None),
    "flax": ("with_flax", None),
}


def wait(result):
    return np.asarray(result.cpu() if hasattr(result, "cpu") else result, np.float64)


def seconds_per_call(call, rounds, seconds):
    def timed(count):
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / count

    count = max(1, round(seconds / timed(1)))
    return [timed(count) for _ in range(rounds)]


def jax_peak_bytes():
    import jax

    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def kernel_times(call, calls=3):
    """The milliseconds and launches of each GPU kernel in one call, the longest first."""
    import jax

    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(calls):
                wait(call())
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    times = collections.defaultdict(list)
    for plane in (plane for plane in data.planes if "GPU" in plane.name):
        for event in (x for line in plane.lines if "Stream" in line.name for x in line.events):
            times[event.name].append(event.duration_ns / 1e6)
    rows = [(sum(x) / calls, len(x) // calls, name) for name, x in times.items()]
    return sorted(rows, reverse=True)


def matmul_peak(tiny):
    """The device, and the floating-point operations per second of a large bfloat16 product."""
    import jax

    from benchmarks.timing import machine

    size = 256 if tiny else 8192
    a, product = (
        jax.random.normal(jax.random.key(0), (size, size), "bfloat16"),
        jax.jit(jax.lax.dot),
    )
    corner = jax.jit(lambda x: x[0, 0])
    corner(product(a, a))
    yield None
    best = min(seconds_per_call(lambda: corner(product(a, a)), 5, 0.02))
    yield {"machine": machine(), "peak": 2 * size**3 / best}


def contest(model, contestant, tiny, rounds, profile):
    name, idiom = CONTESTANTS[contestant]
    module, begun = importlib.import_module(f"benchmarks.gpu.{name}"), time.perf_counter()
    workload = WORKLOADS[model](tiny)
    start = module.prepare(workload, idiom)
    result = {"prepared": time.perf_counter() - begun}
    yield None
    call = start()
    first = [wait(call()) for _ in range(3)]
    # The first losses, or each prompt's first new token.
    check = first if workload.loss else first[0][:, workload.batch["ids"].shape[1]]
    result |= {
        "check": np.ravel(check).tolist(),
        "seconds": seconds_per_call(call, rounds, 0.02 if tiny else 0.3),
        "bytes": getattr(module, "peak_bytes", jax_peak_bytes)(),
        "operations": (6 if workload.loss else 2) * workload.multiply_adds,
    }
    yield result | {"kernels": kernel_times(call) if profile and name != "with_torch" else []}


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    phases = contest(**job) if "model" in job else matmul_peak(job["tiny"])
    channel, sys.stdout = sys.stdout, sys.stderr
    print(json.dumps(next(phases)), file=channel, flush=True)
    if sys.stdin.readline():
        print(json.dumps(next(phases)), file=channel, flush=True)
