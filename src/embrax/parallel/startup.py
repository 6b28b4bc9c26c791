"""Joining the processes of one run, on JAX's distributed runtime."""

import atexit
import functools
import importlib
import os
import sys
import threading
from typing import Any

import jax

from embrax.core.checks import require_at_least, require_positive
from embrax.core.errors import ConfigError
from embrax.core.launchers import LOOPBACK, Launch, find_launch, require_joined, stay_alone
from embrax.core.processes import exchange

__all__ = ["TIMEOUTS", "init_processes", "parse_address", "require_joined"]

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

    What is not given comes from the variables that `python -m embrax.launch` or torchrun sets, and
    with `detect_cluster=True` from those of Slurm or Open MPI. Given a `coordinator`, that also
    lets JAX ask Kubernetes or a cloud's metadata service for the rest. In a lone process, and when
    called again, it does nothing. `num_processes=1` says that this process is a job of its own,
    whatever started it.

    The coordinator listens at its own address alone, unless `bind_address` names another. On one
    machine that is loopback, where the CPU's collectives then listen too.

    The timeouts are the seconds to wait for a process that has died (`heartbeat`), that is still
    running when this one ends (`shutdown`), that has not joined a CPU collective (`collective`),
    or that has not started (`startup`).
    """
    given = (heartbeat_timeout, shutdown_timeout, collective_timeout, startup_timeout)
    seconds = {
        name: require_positive(f"{name}_timeout", _setting(f"{name}_timeout", value, default))
        for (name, default), value in zip(TIMEOUTS.items(), given, strict=True)
    }
    if jax.distributed.is_initialized():
        return
    if num_processes == 1 and not process_id:
        stay_alone()
        return
    coordinator = _setting("coordinator", coordinator)
    num_processes = _setting("num_processes", num_processes)
    process_id = _setting("process_id", process_id)
    bind_address = _setting("bind_address", bind_address)
    if local_device_ids is None and os.environ.get("EMBRAX_LOCAL_DEVICE"):
        local_device_ids = [_setting("local_device", None)]
    if detect_cluster:
        coordinator = coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
        bind_address = bind_address or os.environ.get("JAX_COORDINATOR_BIND_ADDRESS")

    launch = _launch_to_join(num_processes, detect_cluster)
    if launch is not None:
        num_processes = launch.num_processes
        process_id = launch.process_id if process_id is None else process_id
        coordinator = coordinator or launch.coordinator
        if local_device_ids is None and launch.gpus and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
            local_device_ids = list(launch.gpus)
    asks_jax = detect_cluster and num_processes != 1 and None in (num_processes, process_id)
    if not asks_jax and _checked_count(coordinator, num_processes, process_id) == 1:
        require_joined()
        return
    if coordinator is None and not detect_cluster:
        coordinator = f"{LOOPBACK}:{DEFAULT_PORT}"
    bind_address = _checked_bind_address(coordinator, bind_address)
    if _is_loopback(bind_address) or (launch is not None and launch.is_one_machine):
        _keep_gloo_on_loopback()

    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_cpu_collective_timeout_seconds" not in flags or collective_timeout is not None:
        flag = f"--xla_cpu_collective_timeout_seconds={seconds['collective']}"
        os.environ["XLA_FLAGS"] = f"{flags} {flag}".strip()
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            local_device_ids,
            cluster_detection_method=None if asks_jax or not coordinator else "deactivate",
            coordinator_bind_address=bind_address,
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


def _launch_to_join(num_processes: int | None, detect_cluster: bool) -> Launch | None:
    launch = find_launch()
    if launch is None or (launch.is_scheduler and not detect_cluster):
        return None
    return launch if num_processes in (None, launch.num_processes) else None


def _checked_count(coordinator: str | None, count: int | None, process_id: int | None) -> int:
    if count is None and (coordinator is not None or process_id):
        raise ConfigError("init_processes needs num_processes with coordinator or process_id.")
    count = require_positive("num_processes", 1 if count is None else count)
    if count > 1 and process_id is None:
        raise ConfigError(f"init_processes needs process_id, from 0 to {count - 1}.")
    if require_at_least("process_id", process_id or 0, 0) >= count:
        raise ConfigError(f"process_id must be below {count}, but got {process_id}.")
    return count


def _checked_bind_address(coordinator: str | None, bind_address: str | None) -> str:
    """Where the coordinator listens. Left to itself, JAX would choose every interface."""
    if coordinator is not None:
        port = parse_address(coordinator).rpartition(":")[2]
        is_held = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if is_held and port == os.environ.get("MASTER_PORT"):
            raise ConfigError(
                f"torchrun itself listens on port {port}, so the coordinator cannot. Call "
                "ex.init_processes() with no arguments, or name another port."
            )
    if not (address := bind_address or coordinator):
        raise ConfigError(
            "detect_cluster=True found no address for the coordinator in the variables of Slurm, "
            "Open MPI or torchrun, and embrax listens only at an address that was named. Pass "
            'coordinator="HOST:PORT" too, with the machine of process 0 and any free port.'
        )
    return parse_address(address)


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0]
    return host in ("localhost", "[::1]") or host.startswith("127.")


def _keep_gloo_on_loopback() -> None:
    """gloo listens at the host name's address unless told, and JAX has no option that tells it."""
    runtime: Any = importlib.import_module("jaxlib._jax")
    make = runtime.make_gloo_tcp_collectives
    runtime.make_gloo_tcp_collectives = functools.partial(make, hostname=LOOPBACK)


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
