"""`python -m embrax.launch`: starts the worker processes of one machine, and watches them."""

import argparse
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import IO

from embrax.core.errors import ConfigError
from embrax.parallel.startup import TIMEOUTS, parse_address

_GRACE_AFTER_FAILURE = 3.0

# Runs the script as Python would, but leaves at once on failure: JAX's own exit waits for all the
# other workers. The pipe on standard input closes if the launcher dies, however it dies.
_BOOTSTRAP = """
import os, runpy, sys, threading, traceback

def follow(pipe=os.dup(0)):
    os.read(pipe, 1)
    os._exit(1)

os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
threading.Thread(target=follow, daemon=True).start()
kind, *sys.argv = sys.argv[1:]
status = 0
try:
    if kind == "module":
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")
except SystemExit as stop:
    status = stop.code or 0
    if not isinstance(status, int):
        print(status, file=sys.stderr)
        status = 1
except BaseException:
    traceback.print_exc()
    status = 1
if status:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
"""


def _at_least(minimum: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, but got {text}")
        return int(text)

    return whole_number


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m embrax.launch",
        description="Runs a script that calls ex.init_processes() in several processes.",
        allow_abbrev=False,
    )
    add, count = parser.add_argument, _at_least(1)
    add("--processes", type=count, default=1, metavar="N", help="workers on this machine")
    add("--cpu-devices", type=count, metavar="K", help="run each worker on K CPU devices")
    add("--nodes", type=count, default=1, metavar="N", help="machines in the run")
    add("--node-rank", type=_at_least(0), metavar="R", help="this machine's number, from 0")
    add("--coordinator", metavar="HOST:PORT", help="on machine 0 (default: a free loopback port)")
    add("--bind-address", metavar="HOST:PORT", help="where it listens, if not at that address")
    add("--max-restarts", type=_at_least(0), default=0, metavar="N", help="tries after a failure")
    add("--grace", type=count, default=60, metavar="S", help="seconds to save after a signal (60)")
    for name, seconds in TIMEOUTS.items():
        add(f"--{name}-timeout", type=count, metavar="S", help=f"see init_processes ({seconds})")
    add("-m", "--module", action="store_true", help="the script is a module's name")
    add("script")
    add("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    options = parser.parse_args(argv)
    if options.nodes > 1 and (options.coordinator is None or options.node_rank is None):
        parser.error(
            "--nodes above 1 needs --node-rank, and --coordinator with machine 0's address"
        )
    options.node_rank = options.node_rank or 0
    if options.node_rank >= options.nodes:
        parser.error(f"--node-rank must be below --nodes {options.nodes}")
    if not options.module and not os.path.exists(options.script):
        parser.error(f"there is no script at {options.script}")
    for address in filter(None, (options.coordinator, options.bind_address)):
        try:
            parse_address(address)
        except ConfigError as error:
            parser.error(str(error))
    return options


def _free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def _environment(
    options: argparse.Namespace, local: int, address: str, restart: int
) -> dict[str, str]:
    settings = {
        "COORDINATOR": address,
        "BIND_ADDRESS": options.bind_address,
        "NUM_PROCESSES": options.nodes * options.processes,
        "PROCESS_ID": options.node_rank * options.processes + local,
        "NODES": options.nodes,
        "RESTART": restart,
        # Workers that share a machine take one accelerator each.
        "LOCAL_DEVICE": local if options.processes > 1 and not options.cpu_devices else None,
        **{f"{name.upper()}_TIMEOUT": getattr(options, f"{name}_timeout") for name in TIMEOUTS},
    }
    variables = {f"EMBRAX_{name}": str(x) for name, x in settings.items() if x is not None}
    if options.cpu_devices:
        variables |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(options.cpu_devices)}
    return {**os.environ, "PYTHONUNBUFFERED": "1", **variables}


def _relay(source: IO[bytes], label: str, sink: IO[str]) -> None:
    with source:
        for line in source:
            with contextlib.suppress(OSError):  # Keep draining, or the worker would block.
                sink.write(f"{label} {line.decode(errors='replace').rstrip()}\n")
                sink.flush()


def _say(message: str) -> None:
    print(f"[launch] {message}", file=sys.stderr, flush=True)


def _end(workers: Sequence["subprocess.Popen[bytes]"], grace: float) -> None:
    """Asks the workers to stop, and kills those that have not after `grace` seconds."""
    for worker in workers:
        worker.terminate()
    deadline = time.monotonic() + grace
    for worker in workers:
        try:
            worker.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            worker.kill()
            worker.wait()


def _attempt(options: argparse.Namespace, restart: int, signals: list[int]) -> int:
    """Runs the workers once. Gives the status of the first that failed, or 0."""
    address = options.coordinator or _free_address()
    kind = "module" if options.module else "file"
    command = [sys.executable, "-c", _BOOTSTRAP, kind, options.script, *options.arguments]
    first = options.node_rank * options.processes
    workers: list[subprocess.Popen[bytes]] = []
    threads, ended = [], []
    grace = _GRACE_AFTER_FAILURE

    def spawn(target: Callable[..., object], *args: object) -> None:
        threads.append(threading.Thread(target=target, args=args, daemon=True))
        threads[-1].start()

    try:
        for local in range(options.processes):
            pipe = subprocess.PIPE
            env = _environment(options, local, address, restart)
            # In a session of its own, a worker gets Ctrl-C once, from the launcher.
            worker = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True
            )
            workers.append(worker)
            spawn(_relay, worker.stdout, f"[{first + local}]", sys.stdout)
            spawn(_relay, worker.stderr, f"[{first + local}]", sys.stderr)
            spawn(lambda rank, w: ended.append((w.wait(), rank)), first + local, worker)
        while not signals:
            is_over = len(ended) == len(workers)
            for status, rank in list(ended):
                if status:
                    how = (
                        f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
                    )
                    _say(f"worker {rank} {how}; ending the others")
                    return int(128 - status if status < 0 else status)
            if is_over:
                return 0
            time.sleep(0.05)
        _say(f"got signal {signals[0]}; the workers have {options.grace} s to save and stop")
        grace = options.grace
        return 128 + signals[0]
    finally:
        _end(workers, grace)
        for thread in threads:
            thread.join(1.0)
        for worker in workers:
            if worker.stdin:
                worker.stdin.close()


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: signals.append(number))
    status = _attempt(options, 0, signals)
    for restart in range(1, options.max_restarts + 1):
        if not status or signals:
            break
        _say(f"restart {restart} of {options.max_restarts}")
        status = _attempt(options, restart, signals)
    return status


if __name__ == "__main__":
    sys.exit(main())
