"""Real worker processes, on 127.0.0.1 and with cluster detection off."""

import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import embrax as ex
from embrax import launch
from tests.support import assert_close
from tests.workers import sharded_run, share_shards, train_all

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "embrax.launch", "--processes", "2", "--cpu-devices", "2"]


def start(*arguments):
    return subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*arguments):
    with start(*arguments) as process:
        try:
            output, _ = process.communicate(timeout=500)
        finally:
            process.kill()
    return process.returncode, output


def test_two_processes_give_the_one_process_result_and_read_their_own_shares(tmp_path):
    status, output = finish("-m", "tests.workers", "train_all", tmp_path / "two")
    assert status == 0, output
    train_all(tmp_path / "one")
    for path in (tmp_path / "one").glob("*.safetensors"):
        assert_close(load_file(tmp_path / "two" / path.name), load_file(path))
    alone, first, second = (
        json.loads((tmp_path / x).read_text()) for x in ("one/0.json", "two/0.json", "two/1.json")
    )
    assert first["scores"] == second["scores"] == alone["scores"]
    # The resume reads the first two batches again, and then the last.
    halves, last = np.reshape(alone["read"][:32], (4, 2, 4)), alone["read"][32:]
    assert first["read"] == [*halves[:, 0].ravel(), *last[:2]]
    assert second["read"] == [*halves[:, 1].ravel(), last[2]]


def test_two_processes_write_their_own_shards_and_one_resumes_them(tmp_path):
    status, output = finish("-m", "tests.workers", "share_shards", tmp_path / "two")
    assert status == 0, output
    for rank in (0, 1):
        assert any((tmp_path / f"two/run/orbax_2/arrays/ocdbt.process_{rank}/d").iterdir())
    resumed = sharded_run(tmp_path / "two/run", ex.Sharded(2), 2).state.model
    assert_close(dict(ex.to_record(resumed)), load_file(tmp_path / "two/model.safetensors"), 0)
    share_shards(tmp_path / "one")
    alone, *each = (dict(np.load(tmp_path / f"{x}.npz")) for x in ("one/0", "two/0", "two/1"))
    assert_close(each, [alone, alone], 1e-4)


def test_processes_that_disagree_get_errors(tmp_path):
    status, output = finish("-m", "tests.workers", "disagree", tmp_path)
    assert status == 1
    for pattern in (
        r"shape: .*batch shape.*\[rows,3\].*\[rows,2\]",
        "extra: .*different extra arguments",
        "model: .*disagree on the model",
        "weights: .*disagree on the weights",
        "steps: .*step count.*steps=1.*steps=2",
        "scores: .*disagree on the weights",
        "rate: .*disagree on the optimiser settings",
        "seed: .*disagree on the random key or seed",
        "init: .*disagree on the random key or seed",
        "order: .*disagree on the loader.*'seed': 0.*'seed': 1",
        "alone: .*strategy=",
        "sharded: The stream gives process 1 other samples",
        "augmented: 4 batches",
        "peek: .*disagree on the count of passes left early",
    ):
        assert len(re.findall(rf"\[[01]\] {pattern}", output)) == 2, output
    assert "process 0 is ending while process 1 is taking a step" in output


def test_a_killed_worker_is_restarted_and_the_run_ends_as_an_unbroken_one(tmp_path):
    lines = []
    with start("--max-restarts", 1, "-m", "tests.workers", "survive", tmp_path) as process:
        lines.extend((time.time(), line) for line in process.stdout)
    output = "".join(line for _, line in lines)
    assert process.returncode == 0, output
    killed_at = float(re.search(r"killed at (\S+)", output)[1])
    assert next(at for at, line in lines if "restart 1 of 1" in line) - killed_at < 15
    broken, unbroken = (load_file(tmp_path / f"{x}.safetensors") for x in ("broken", "unbroken"))
    assert_close(broken, unbroken, 0)
    # The signal comes in step 3. The processes next ask each other there or, if steps are quick,
    # at the report of step 4.
    first, second = re.findall("signalled: exit 143 at ([34])$", output, re.MULTILINE)
    assert first == second
    assert len(re.findall("slow: exit 143 at [345]", output)) == 2
    assert (tmp_path / "signalled" / f"step-00000000{first}.safetensors").exists()


def test_output_is_labelled_and_one_failure_ends_the_rest_with_its_status(tmp_path):
    script = tmp_path / "my script.py"
    script.write_text(
        "import os, sys, time\n"
        "print('got', sys.argv[1:])\n"
        "sys.exit(7) if os.environ['EMBRAX_PROCESS_ID'] == '1' else time.sleep(1000)\n"
    )
    status, output = finish("--max-restarts", 1, script, "--processes", "x")
    assert status == 7
    assert output.count("[1] got ['--processes', 'x']") == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_the_launcher(tmp_path, number):
    script = tmp_path / "wait.py"
    script.write_text(
        "import fcntl, sys, time\n"
        "lock = open(sys.argv[0])\n"
        "fcntl.flock(lock, fcntl.LOCK_SH)\n"
        "print('up')\n"
        "time.sleep(100)\n"
        "open(sys.argv[0] + '.late', 'w')\n"
    )
    fcntl = pytest.importorskip("fcntl")
    with start(script) as process, open(script) as lock:
        assert [process.stdout.readline()[-3:] for _ in range(2)] == ["up\n"] * 2
        process.send_signal(number)
        fcntl.flock(lock, fcntl.LOCK_EX)
        process.communicate()
    assert process.returncode != 0
    assert not list(tmp_path.glob("*.late"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--processes", "0", __file__], "at least 1"),
        (["--nodes", "2", __file__], "--coordinator"),
        (["--node-rank", "1", __file__], "below --nodes"),
        (["--coordinator", "127.0.0.1", __file__], "host:port"),
        (["--bind-address", "127.0.0.1", __file__], "host:port"),
        (["missing.py"], "no script at missing.py"),
    ],
)
def test_bad_options_are_refused(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        launch.main(arguments)
    assert message in capsys.readouterr().err
