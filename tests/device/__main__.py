"""`python -m tests.device`: every layer and tuned form on the accelerator, against the CPU."""

import os
import subprocess
import sys
from pathlib import Path


def main():
    # The workers share one GPU. Empty flags keep the compiler as users have it.
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_FLAGS": "", **os.environ}
    probe = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    platform = subprocess.check_output(probe, env=env, text=True).strip()
    if platform == "cpu":
        return "JAX finds no accelerator. Install its plugin, as in: pip install 'jax[cuda13]'"
    workers = min(16, os.cpu_count()) if platform == "gpu" else 0  # One process owns a TPU.
    options = ["-q", "-n", str(workers), "--dist", "worksteal", *sys.argv[1:]]
    command = [sys.executable, "-m", "pytest", "tests/device", *options]
    return subprocess.call(command, env=env, cwd=Path(__file__).parents[2])


if __name__ == "__main__":
    sys.exit(main())
