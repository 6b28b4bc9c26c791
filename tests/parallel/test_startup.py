import atexit
import os
from unittest import mock

import jax
import pytest

import embrax as ex


@pytest.fixture
def initialize(monkeypatch):
    """Stands in for JAX's runtime, so that nothing listens or connects."""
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


def test_cluster_detection_is_left_to_jax_when_asked_for(initialize):
    ex.init_processes(detect_cluster=True)
    assert initialize.call_args.kwargs["cluster_detection_method"] is None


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


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"])
def test_a_lone_process_under_another_launcher_says_so(monkeypatch, variable):
    monkeypatch.setenv(variable, "4")
    with pytest.warns(ex.EmbraxWarning, match=f"{variable}=4.*will train alone"):
        ex.init_processes()
    ex.init_processes(num_processes=1)
