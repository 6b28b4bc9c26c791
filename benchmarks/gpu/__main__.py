"""Real-size steps and generation in bfloat16: embrax beside PyTorch and Flax NNX.

Every contestant compiles in a process of its own, all at once. Then they are timed one at a time.
All start from the same weights, and must agree on the first losses or tokens.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.gpu.worker import CONTESTANTS
from benchmarks.gpu.workloads import WORKLOADS
from benchmarks.timing import milliseconds, print_table, ratio

ROOT = Path(__file__).parents[2]


def launch(job, folder, settings=()):
    paths = [str(ROOT / "src"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    defaults = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_COMPILATION_CACHE_DIR": folder,
        "TORCHINDUCTOR_COMPILE_THREADS": str(min(4, os.cpu_count())),
    }
    own = dict(setting.split("=", 1) for setting in settings)
    env = defaults | os.environ | own | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", "benchmarks.gpu.worker", json.dumps(job)]
    return subprocess.Popen(
        command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def finish(process):
    """Gives a prepared process its turn. `None` if it failed, and then it has said why."""
    output, _ = process.communicate("\n" if process.poll() is None else None)
    return json.loads(output) if process.returncode == 0 else None


def run_together(jobs):
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        processes = {name: launch(job, folder, settings) for name, (job, settings) in jobs.items()}
        for process in processes.values():
            stack.callback(process.kill)
        for process in processes.values():
            process.stdout.readline()
        return {name: finish(process) for name, process in processes.items()}


def agree(model, one, other):
    if model.endswith("generate"):  # In bfloat16, near ties fall either way.
        return np.mean(np.equal(one, other)) >= 0.5
    return np.allclose(one, other, rtol=0.03)


def report(model, results, peak):
    """Prints a model's table, and says whether all contestants ran and agreed."""
    rows = [(model, "ms", "embrax's speed-up", "of peak", "peak GB", "start-up s", "agrees")]
    finished = {name: result for name, result in results.items() if result}
    ours = finished.get("embrax") or next(iter(finished.values()), None)
    for name, result in finished.items():
        rows.append(
            (
                name,
                milliseconds(result["seconds"]),
                ratio(result["seconds"], ours["seconds"]) if "embrax" in finished else "-",
                f"{result['operations'] / statistics.median(result['seconds']) / peak:.0%}",
                f"{result['bytes'] / 1e9:.1f}" if result["bytes"] else "-",
                f"{result['prepared']:.0f}",
                "yes" if agree(model, result["check"], ours["check"]) else f"no: {result['check']}",
            )
        )
    rows += [(name, "failed", *[""] * 5) for name in results if name not in finished]
    print_table(*rows)
    return all(row[-1] == "yes" for row in rows[1:])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    add("--tiny", action="store_true", help="sizes that a CPU can run, to try the benchmark itself")
    add("--rounds", type=int, default=5)
    add("--at-once", type=int, default=6, metavar="N", help="models that compile together")
    add(
        "--contestants",
        nargs="+",
        default=list(CONTESTANTS),
        metavar="NAME",
        help=f"{', '.join(CONTESTANTS)}. NAME@VARIABLE=VALUE sets an environment variable for one",
    )
    add(
        "--profile",
        type=Path,
        metavar="FILE",
        help="write all figures, with JAX's kernels, as JSON",
    )
    options = parser.parse_args()
    for given, known in ((options.models, WORKLOADS), (options.contestants, CONTESTANTS)):
        if unknown := [name for name in given if name.split("@")[0] not in known]:
            parser.error(f"{unknown[0]} is not one of {', '.join(known)}")

    probe = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    if not options.tiny and subprocess.check_output(probe, text=True).strip() == "cpu":
        return "JAX finds no accelerator. Run pip install 'jax[cuda13]', or pass --tiny for a CPU."

    shared = {"tiny": options.tiny, "rounds": options.rounds, "profile": bool(options.profile)}
    results = {}
    for first in range(0, len(options.models), options.at_once):
        jobs = {} if first else {"peak": ({"tiny": options.tiny}, ())}
        for name in options.contestants:  # Flax needs the most memory, so it comes last.
            contestant, *settings = name.split("@")
            for model in options.models[first : first + options.at_once]:
                jobs[f"{model} {name}"] = (
                    shared | {"model": model, "contestant": contestant},
                    settings,
                )
        results |= run_together(jobs)
    if options.profile:
        options.profile.write_text(json.dumps(results))
    device = results["peak"] or {"machine": "unknown", "peak": np.inf}
    print(f"{device['machine']}; bfloat16 peak {device['peak'] / 1e12:.3g} TFLOP/s\n")
    tables = (
        {name: results[f"{x} {name}"] for name in options.contestants} for x in options.models
    )
    passed = [report(*x, device["peak"]) for x in zip(options.models, tables, strict=True)]
    return 0 if all(passed) and results["peak"] else 1


if __name__ == "__main__":
    sys.exit(main())
