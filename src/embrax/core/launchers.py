"""What the launcher that started this process says of it, in environment variables."""

import os
import re
import zlib
from typing import NamedTuple

import jax

from embrax.core.errors import ConfigError

LOOPBACK = "127.0.0.1"


class Launch(NamedTuple):
    """A group of processes, and this one's place in it. What the launcher does not say is None."""

    variable: str
    """The variable that gives the number of processes."""
    num_processes: int
    process_id: int | None = None
    coordinator: str | None = None
    gpus: tuple[int, ...] | None = None
    """This process's part of the GPUs that it sees, where it shares them with others."""
    is_one_machine: bool = False
    is_scheduler: bool = False
    """Whether this launcher also starts tasks that have nothing to do with each other."""


_declined: set[Launch] = set()


def _number(*names: str) -> int | None:
    texts = (os.environ.get(name, "").strip() for name in names)
    return next((int(text) for text in texts if text.isdecimal()), None)


def _visible_gpus() -> int | None:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    return listed.count(",") + 1 if listed else None


def _own_gpus(place: int | None, neighbours: int | None, each: int = 1) -> tuple[int, ...] | None:
    """`each` GPUs for the process at `place` among the `neighbours` on its machine."""
    visible = _visible_gpus()
    is_dealt_already = visible is not None and visible < (neighbours or 2)
    if place is None or neighbours == 1 or is_dealt_already:
        return None
    return tuple(range(place * each, (place + 1) * each))


def _address(host: str | None, port: int, is_one_machine: bool) -> str | None:
    host = LOOPBACK if is_one_machine else host
    if not host:
        return None
    host = f"[{host}]" if ":" in host and not host.startswith("[") else host
    return f"{host}:{_number('JAX_COORDINATOR_PORT') or port}"


def _job_port(job: int) -> int:
    """A port above those that Linux hands out, which differs between jobs."""
    return 61440 + job % 4096


def _embrax() -> Launch | None:
    if (count := _number("EMBRAX_NUM_PROCESSES")) is None:
        return None
    return Launch("EMBRAX_NUM_PROCESSES", count, is_one_machine=_number("EMBRAX_NODES") == 1)


def _torchrun() -> Launch | None:
    count, rank = _number("WORLD_SIZE"), _number("RANK")
    if count is None or rank is None:
        return None
    neighbours = _number("LOCAL_WORLD_SIZE")
    # torchrun itself listens on MASTER_PORT, and on 29400 or 29500. This is never one of those.
    port = 20000 + (_number("MASTER_PORT") or 0) % 9000
    address = _address(os.environ.get("MASTER_ADDR"), port, neighbours == count)
    gpus = _own_gpus(_number("LOCAL_RANK"), neighbours)
    return Launch("WORLD_SIZE", count, rank, address, gpus, neighbours == count)


def _open_mpi() -> Launch | None:
    if (count := _number("OMPI_COMM_WORLD_SIZE")) is None:
        return None
    neighbours = _number("OMPI_COMM_WORLD_LOCAL_SIZE")
    # Up to version 4 this reads "JOB.0;tcp://HOST,HOST:PORT", or "tcp6://[HOST,HOST]:PORT".
    uri = os.environ.get("OMPI_MCA_orte_hnp_uri", "")  # noqa: SIM112
    host = re.search(r"(?<=tcp://)[^,:]+|(?<=tcp6://\[)[^,\]]+", uri)
    port = _job_port(zlib.crc32((uri or os.environ.get("PMIX_NAMESPACE", "")).encode()))
    return Launch(
        "OMPI_COMM_WORLD_SIZE",
        count,
        _number("OMPI_COMM_WORLD_RANK"),
        _address(host[0] if host else None, port, neighbours == count),
        _own_gpus(_number("OMPI_COMM_WORLD_LOCAL_RANK"), neighbours),
        neighbours == count,
        is_scheduler=True,
    )


def _tasks_on_this_node(count: int) -> int | None:
    """Slurm writes the tasks of each node as in "2(x3),1"."""
    text = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    tasks = [int(each) for each, nodes in runs for _ in range(int(nodes or 1))]
    if (node := _number("SLURM_NODEID") or 0) < len(tasks):
        return tasks[node]
    nodes = _number("SLURM_STEP_NUM_NODES", "SLURM_NNODES")
    return -(-count // nodes) if nodes else None


def _slurm() -> Launch | None:
    variable = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in os.environ else "SLURM_NTASKS"
    count, rank, nodes = _number(variable), _number("SLURM_PROCID"), "SLURM_STEP_NODELIST"
    # A batch script sees the job's SLURM_NTASKS too, but only srun starts those tasks.
    if count is None or not (variable != "SLURM_NTASKS" or nodes in os.environ or rank):
        return Launch(variable, 1, is_scheduler=True) if "SLURM_JOB_ID" in os.environ else None
    # The first node of "gpu[07-09,12],login" is gpu07.
    host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ.get(nodes, "")).partition(",")[0]
    port = _job_port((_number("SLURM_JOB_ID") or 0) + (_number("SLURM_STEP_ID") or 0))
    neighbours, on_node = _tasks_on_this_node(count), _number("SLURM_GPUS_ON_NODE")
    visible = _visible_gpus() or on_node or 1
    each = max(visible // (neighbours or visible), 1)
    is_dealt_already = "SLURM_GPUS_PER_TASK" in os.environ or visible < (on_node or 0)
    gpus = None if is_dealt_already else _own_gpus(_number("SLURM_LOCALID"), neighbours, each)
    address = _address(host, port, neighbours == count)
    return Launch(variable, count, rank, address, gpus, neighbours == count, is_scheduler=True)


def _other() -> Launch | None:
    for size, rank in (("PMI_SIZE", "PMI_RANK"), ("WORLD_SIZE", "RANK")):
        if count := _number(size):
            return Launch(size, count, _number(rank), is_scheduler=True)
    return None


def find_launch() -> Launch | None:
    """The innermost launcher's group: torchrun or mpirun may well run inside a job of Slurm's."""
    launch = _embrax() or _torchrun() or _open_mpi()
    if launch is None and (launch := _slurm()) is not None and launch.num_processes == 1:
        return _other() if "PMI_SIZE" in os.environ else launch
    return launch or _other()


def stay_alone() -> None:
    """Notes that this process is meant to have nothing to do with those launched beside it."""
    _declined.update(filter(None, [find_launch()]))


def require_joined() -> None:
    """Raises if this is one of several launched processes, and they have not joined."""
    if jax.distributed.is_initialized():
        return
    launch = find_launch()
    if launch is None or launch.num_processes < 2 or launch in _declined:
        return
    if jax.process_count() > 1:  # The hosts of a TPU pod find each other by themselves.
        return
    call = f"ex.init_processes({'detect_cluster=True' if launch.is_scheduler else ''})"
    raise ConfigError(
        f"{launch.variable}={launch.num_processes} says that this is one of several processes, "
        f"but they have not joined, so each would train alone on all the data. Call {call} at the "
        "top of the script. If they are independent jobs, call "
        "ex.init_processes(num_processes=1) or set EMBRAX_NUM_PROCESSES=1."
    )
