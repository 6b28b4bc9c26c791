"""Joining the processes of one run, on JAX's distributed runtime."""

import atexit
import os
import sys
import threading
from typing import Any

import jax

from embrax.core.checks import require_at_least, require_positive
from embrax.core.errors import ConfigError, warn
from embrax.core.processes import exchange

DEFAULT_PORT = 29500
TIMEOUTS = {"heartbeat": 60, "shutdown": 300, "collective": 600, "startup": 300}
"""Default seconds. `EMBRAX_<NAME>_TIMEOUT` overrides each."""


def _setting(name: str, given: Any, default: Any = None) -> Any:
    variable = f"EMBRAX_{name.upper()}"
    text = os.environ.get(variable)
    if given is not None or not text:
        return default if given is None else given
    if name in ("coordinator", "bind_address"):
        return text
    if not text.strip().isdecimal():
        raise ConfigError(f"{variable} must be a whole number, but is {text!r}.")
    return int(text)


def parse_address(coordinator: str) -> str:
    """Checks that `coordinator` reads `host:port`."""
    host, _, port = str(coordinator).rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ConfigError(
            f"coordinator must be host:port, such as 127.0.0.1:{DEFAULT_PORT}, "
            f"but got {coordinator!r}."
        )
    return coordinator


def init_processes(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    local_device_ids: list[int] | None = None,
    detect_cluster: bool = False,
    bind_address: str | None = None,
    heartbeat_timeout: int | None = None,
    shutdown_timeout: int | None = None,
    collective_timeout: int | None = None,
    startup_timeout: int | None = None,
) -> None:
    """Connects this process to the others. Call it before anything else uses JAX.

    What is not given comes from the variables that `python -m embrax.launch` sets. In a lone
    process, and when called again, it does nothing. The coordinator listens at its own address
    alone, by default on loopback, unless `bind_address` names another. `detect_cluster=True` lets
    JAX read the settings from Slurm, MPI, Kubernetes or a cloud's metadata service.

    The timeouts are the seconds to wait for a process that has died (`heartbeat`), that is still
    running when this one ends (`shutdown`), that has not joined a CPU collective (`collective`),
    or that has not started (`startup`).
    """
    coordinator = _setting("coordinator", coordinator)
    num_processes = _setting("num_processes", num_processes)
    process_id = _setting("process_id", process_id)
    given = (heartbeat_timeout, shutdown_timeout, collective_timeout, startup_timeout)
    seconds = {
        name: require_positive(f"{name}_timeout", _setting(f"{name}_timeout", value, default))
        for (name, default), value in zip(TIMEOUTS.items(), given, strict=True)
    }
    if not detect_cluster:
        if num_processes is None and (coordinator is not None or process_id):
            raise ConfigError("init_processes needs num_processes with coordinator or process_id.")
        count = require_positive("num_processes", 1 if num_processes is None else num_processes)
        if count > 1 and process_id is None:
            raise ConfigError(f"init_processes needs process_id, from 0 to {count - 1}.")
        if require_at_least("process_id", process_id or 0, 0) >= count:
            raise ConfigError(f"process_id must be below {count}, but got {process_id}.")
        if count == 1:
            if num_processes is None and not jax.distributed.is_initialized():
                _warn_of_other_launchers()
            return
        coordinator = coordinator or f"127.0.0.1:{DEFAULT_PORT}"
    if jax.distributed.is_initialized():
        return
    if local_device_ids is None and os.environ.get("EMBRAX_LOCAL_DEVICE"):
        local_device_ids = [_setting("local_device", None)]
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_cpu_collective_timeout_seconds" not in flags or collective_timeout is not None:
        flag = f"--xla_cpu_collective_timeout_seconds={seconds['collective']}"
        os.environ["XLA_FLAGS"] = f"{flags} {flag}".strip()
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    try:
        jax.distributed.initialize(
            coordinator and parse_address(coordinator),
            num_processes,
            process_id,
            local_device_ids,
            cluster_detection_method=None if detect_cluster else "deactivate",
            coordinator_bind_address=_setting("bind_address", bind_address, coordinator),
            initialization_timeout=seconds["startup"],
            heartbeat_timeout_seconds=seconds["heartbeat"],
            shutdown_timeout_seconds=seconds["shutdown"],
        )
    except jax.errors.JaxRuntimeError:  # These come from the network. JAX's own check is below.
        raise
    except RuntimeError as error:
        raise ConfigError(
            "JAX has started already. Call ex.init_processes() first, before making any array, "
            "key or strategy."
        ) from error
    # Python starts no thread once it is exiting, so the one that times the exit starts here.
    events = threading.Event(), threading.Event()
    threading.Thread(target=_watch, args=(*events, seconds["shutdown"]), daemon=True).start()
    atexit.register(_leave, *events)


def _warn_of_other_launchers() -> None:
    for variable in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"):
        if (count := os.environ.get(variable, "")).isdecimal() and int(count) > 1:
            warn(
                f"{variable}={count} says that there are other processes, but this one will train "
                "alone. Pass coordinator, num_processes and process_id, or under Slurm or MPI "
                "detect_cluster=True. To run alone on purpose, pass num_processes=1."
            )
            return


def exit_now(status: int) -> None:
    """Ends the process without JAX's shutdown, which would wait for all the others."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _leave(ending: threading.Event, ended: threading.Event) -> None:
    """Tells the others that this process is ending, so that none waits for its next step."""
    if getattr(sys, "last_value", None) is not None and not hasattr(sys, "ps1"):
        exit_now(1)
    if not jax.distributed.is_initialized():
        return
    ending.set()
    try:
        exchange("ending")
    except Exception as error:
        _fail(f"{type(error).__name__}: {error}")
    ended.set()


def _watch(ending: threading.Event, ended: threading.Event, timeout: int) -> None:
    ending.wait()
    if not ended.wait(timeout):
        _fail(
            f"Other processes were still running {timeout} s after this one ended. "
            "If they have more to do, raise shutdown_timeout."
        )


def _fail(message: str) -> None:
    print(message, file=sys.stderr)
    exit_now(1)
