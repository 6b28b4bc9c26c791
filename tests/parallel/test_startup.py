import atexit
import os
from unittest import mock

import jax
import pytest
from jaxlib import _jax

import embrax as ex
from embrax.core import launchers
from embrax.parallel.startup import require_joined


@pytest.fixture
def gloo(monkeypatch):
    """The host name that JAX's call would give gloo."""
    monkeypatch.setattr(_jax, "make_gloo_tcp_collectives", lambda hostname=None: hostname)
    return lambda: _jax.make_gloo_tcp_collectives()


@pytest.fixture
def initialize(monkeypatch, gloo):
    """Stands in for JAX's runtime, so that nothing listens or connects."""
    monkeypatch.setattr(launchers, "_declined", set())
    monkeypatch.setattr(atexit, "register", mock.Mock())
    monkeypatch.setattr(jax.config, "update", mock.Mock())
    monkeypatch.setattr("threading.Thread", mock.Mock())
    with mock.patch.dict(os.environ), mock.patch("jax.distributed.initialize") as stand_in:
        yield stand_in


def test_a_lone_process_starts_nothing(initialize):
    ex.init_processes()
    ex.init_processes(num_processes=1, process_id=0)
    initialize.assert_not_called()


def test_the_default_is_loopback_without_cluster_detection(initialize):
    os.environ.update(EMBRAX_NUM_PROCESSES="2", EMBRAX_PROCESS_ID="1", EMBRAX_SHUTDOWN_TIMEOUT="8")
    ex.init_processes(heartbeat_timeout=7, collective_timeout=9)
    options = initialize.call_args.kwargs
    assert initialize.call_args.args[:3] == ("127.0.0.1:29500", 2, 1)
    assert options["coordinator_bind_address"] == "127.0.0.1:29500"
    assert options["cluster_detection_method"] == "deactivate"
    assert (options["heartbeat_timeout_seconds"], options["shutdown_timeout_seconds"]) == (7, 8)
    assert os.environ["XLA_FLAGS"].endswith("--xla_cpu_collective_timeout_seconds=9")


def test_jax_detects_an_unknown_cluster_only_with_an_address_to_listen_at(initialize):
    with pytest.raises(ex.ConfigError, match="coordinator="):
        ex.init_processes(detect_cluster=True)
    initialize.assert_not_called()
    ex.init_processes("pod-0:1234", detect_cluster=True)
    options = initialize.call_args.kwargs
    assert options["cluster_detection_method"] is None
    assert options["coordinator_bind_address"] == "pod-0:1234"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("127.0.0.1:1",), "needs num_processes"),
        (("127.0.0.1:1", 2), "needs process_id"),
        (("127.0.0.1:1", 2, 2), "below 2"),
        (("127.0.0.1", 2, 0), "host:port"),
        ((None, 0, 0), "num_processes must be"),
    ],
)
def test_bad_settings_are_refused(initialize, arguments, message):
    with pytest.raises(ex.ConfigError, match=message):
        ex.init_processes(*arguments)
    initialize.assert_not_called()


def variables(text):
    return dict(pair.split("=") for pair in text.split())


TORCHRUN = "WORLD_SIZE=4 RANK=3 MASTER_ADDR=node0 MASTER_PORT=29500"
SRUN = (
    "SLURM_JOB_ID=4100 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1 "
    "SLURM_STEP_NODELIST=gpu[07-08,12],login SLURM_NODEID=1 SLURM_STEP_TASKS_PER_NODE=2(x2)"
)
MPIRUN = "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_RANK=1"
EIGHT_GPUS = "CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7"


@pytest.mark.parametrize(
    ("environment", "address", "gpus"),
    [
        (f"{TORCHRUN} LOCAL_WORLD_SIZE=4 LOCAL_RANK=3", "127.0.0.1:22500", [3]),
        (f"{TORCHRUN} LOCAL_WORLD_SIZE=2 LOCAL_RANK=1 SLURM_STEP_NUM_TASKS=2", "node0:22500", [1]),
        (f"{TORCHRUN} LOCAL_WORLD_SIZE=1 LOCAL_RANK=0", "node0:22500", None),
        (SRUN, "gpu07:61444", [1]),
        (f"{SRUN} {EIGHT_GPUS}", "gpu07:61444", [4, 5, 6, 7]),
        (f"{SRUN} {EIGHT_GPUS} SLURM_STEP_TASKS_PER_NODE=2,1(x2)", "gpu07:61444", None),
        (f"{SRUN} CUDA_VISIBLE_DEVICES=0", "gpu07:61444", None),
        (f"{SRUN} CUDA_VISIBLE_DEVICES=0,1 SLURM_GPUS_PER_TASK=2", "gpu07:61444", None),
        (f"{SRUN} SLURM_NODEID=0 SLURM_STEP_TASKS_PER_NODE=4", "127.0.0.1:61444", [1]),
        (f"{MPIRUN} OMPI_MCA_orte_hnp_uri=1.0;tcp://node0,other:5", "node0:", [1]),
        (f"{MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=4", "127.0.0.1:", [1]),
    ],
)
def test_a_cluster_s_processes_join_at_its_address_and_use_its_gpus(
    initialize, gloo, environment, address, gpus
):
    os.environ.update(variables(environment))
    ex.init_processes(detect_cluster="MASTER_ADDR" not in environment)
    (coordinator, *place), options = initialize.call_args
    assert coordinator.startswith(address)
    assert place == [4, 3, gpus]
    assert options["coordinator_bind_address"] == coordinator
    assert options["cluster_detection_method"] == "deactivate"
    assert gloo() == ("127.0.0.1" if address.startswith("127") else None)


@pytest.mark.parametrize(
    ("options", "hostname"),
    [
        ({}, "127.0.0.1"),
        ({"coordinator": "node0:1"}, None),
        ({"coordinator": "localhost:1", "bind_address": "node0:1"}, None),
    ],
)
def test_gloo_stays_on_loopback_unless_other_machines_take_part(
    initialize, gloo, options, hostname
):
    ex.init_processes(num_processes=2, process_id=0, **options)
    assert gloo() == hostname


def test_the_port_that_torchrun_holds_is_not_used(initialize):
    os.environ.update(variables(f"{TORCHRUN} TORCHELASTIC_USE_AGENT_STORE=True"))
    with pytest.raises(ex.ConfigError, match="torchrun itself listens on port 29500"):
        ex.init_processes("node0:29500", 4, 3)
    ex.init_processes(num_processes=4, process_id=3)
    assert initialize.call_args.args[0] == "node0:22500"


@pytest.mark.parametrize(
    "environment",
    [
        f"SLURM_JOB_ID=1 SLURM_NTASKS=1 SLURM_STEP_NODELIST=a SLURM_LOCALID=0 {EIGHT_GPUS}",
        "SLURM_JOB_ID=1 SLURM_NTASKS=8 SLURM_PROCID=0",  # A batch script, with no srun.
        "SLURM_JOB_ID=1 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0",
        "SLURM_JOB_ID=1 SLURM_ARRAY_TASK_ID=3 SLURM_ARRAY_TASK_COUNT=8",
        f"{SRUN} EMBRAX_NUM_PROCESSES=1",
        f"{SRUN} WORLD_SIZE=1 RANK=0",
    ],
)
def test_a_lone_task_of_a_cluster_starts_nothing_and_so_keeps_every_gpu(initialize, environment):
    os.environ.update(variables(environment))
    ex.init_processes()
    ex.init_processes(detect_cluster=True)
    require_joined()
    initialize.assert_not_called()


@pytest.mark.parametrize(
    "environment",
    ["EMBRAX_NUM_PROCESSES=4 EMBRAX_PROCESS_ID=3", TORCHRUN, SRUN, MPIRUN, "PMI_SIZE=4"],
)
def test_processes_that_have_not_joined_are_refused_unless_they_mean_it(initialize, environment):
    os.environ.update(variables(environment))
    uses = [ex.Synchronous, lambda: ex.DistributedSampler(4), lambda: list(ex.DataLoader([1], 1))]
    for use in uses:
        with pytest.raises(ex.ConfigError, match=r"=4 .* train alone.*num_processes=1"):
            use()
    assert list(ex.DataLoader([5, 6], 1, sampler=ex.DistributedSampler(2, 2, 1, False))) == [6]
    ex.init_processes(num_processes=1)
    for use in uses:
        use()
    initialize.assert_not_called()


@pytest.mark.parametrize("environment", [SRUN, MPIRUN])
def test_a_scheduler_s_tasks_must_say_whether_they_belong_together(initialize, environment):
    os.environ.update(variables(environment))
    with pytest.raises(ex.ConfigError, match=r"detect_cluster=True.*num_processes=1"):
        ex.init_processes()
