import errno
import os
import socket
import stat
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import embrax as ex
from embrax import nn
from embrax.records import atomic
from tests.records.support import assert_holds, net, net_arrays, split, tied


@pytest.fixture
def model():
    return ex.load_record(net(), net_arrays())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_safetensors_reads_what_we_save(model, path):
    ex.save(model, path, metadata={"epoch": "3"})
    np.testing.assert_equal(load_file(path), net_arrays())
    assert load_file(path)["norm.num_batches_tracked"].dtype == np.int64
    assert split(path)[0]["__metadata__"]["epoch"] == "3"


def test_a_transposed_numpy_view_keeps_its_values(path):
    view = np.arange(6, dtype=np.float32).reshape(2, 3).T
    model = jax.tree.map(lambda _: view, nn.Linear(2, 3, bias=False).init(jax.random.key(0)))
    for saved in (model, {"weight": view}):
        ex.save(saved, path)
        assert load_file(path)["weight"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_tied_weight_is_written_under_both_names(path):
    ex.save(ex.load_record(tied(), {"head.weight": np.eye(3, 2)}), path)
    np.testing.assert_equal(
        load_file(path), dict.fromkeys(["embed.weight", "head.weight"], np.eye(3, 2))
    )


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, np.float64])
def test_dtype_changes_floats_only(model, path, dtype):
    ex.save(model, path, dtype=dtype)
    dtypes = {name: array.dtype for name, array in load_file(path).items()}
    assert dtypes == {name: array.dtype for name, array in net_arrays(dtype).items()}
    assert_holds(ex.load(net(), path), net_arrays())


def test_overflow_is_refused_but_infinity_is_kept(model, path):
    ex.save(ex.replace(model, {"head.bias": np.array([-np.inf, np.nan])}), path, jnp.float16)
    with pytest.raises(
        ex.RecordError, match=r"head\.bias holds the value 70000.*overflows float16"
    ):
        ex.save(ex.replace(model, {"head.bias": np.array([1.0, 7e4])}), path, jnp.float16)
    np.testing.assert_equal(load_file(path)["head.bias"], [-np.inf, np.nan])
    assert list(path.parent.iterdir()) == [path]


def test_export_options_reverse_those_of_load(model, path):
    ex.save(model, path, prefix="net.", rename={"^head": "fc"}, transpose=["head"])
    np.testing.assert_equal(load_file(path)["net.fc.weight"], net_arrays()["head.weight"].T)
    loaded = ex.load(net(), path, prefix="net.", rename={"^fc": "head"}, transpose=["head"])
    assert_holds(loaded, net_arrays())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": np.int8}, "dtype must be one of"),
        ({"rename": {"^fc": "head"}}, "matches no path"),
        ({"rename": {"^body": "head"}}, "the same key"),
        ({"metadata": {"epoch": 3}}, "strings to strings"),
        ({"metadata": {"embrax.version": "9"}}, "are taken"),
    ],
)
def test_bad_options_write_nothing(model, path, options, message):
    with pytest.raises(ex.ConfigError, match=message):
        ex.save(model, path, **options)
    assert not path.exists()


def test_lazy_models_tracers_and_folders_are_refused(model, path):
    with pytest.raises(ex.ConfigError, match="has no values yet"):
        ex.save(net(), path)
    with pytest.raises(ex.ConfigError, match="outside jit"):
        jax.eval_shape(lambda m: ex.save(m, path), model)
    with pytest.raises(ex.ConfigError, match="is a folder"):
        ex.save(model, path.parent)


def test_new_files_follow_the_umask_and_old_ones_keep_their_mode(model, path):
    before = os.umask(0o027)
    try:
        ex.save(model, path)
    finally:
        os.umask(before)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o600)
    ex.save(model, path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_saving_to_a_link_writes_its_target(model, path):
    link = path.with_name("latest")
    link.symlink_to(path)
    ex.save(model, link)
    assert link.is_symlink()
    assert_holds(ex.load(net(), path), net_arrays())


@pytest.mark.parametrize("fails", ["write", "fsync"])
def test_a_full_disk_leaves_the_old_file_whole(model, path, monkeypatch, fails):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def open_on_full_disk(name, mode):
        file = open(name, mode)  # noqa: SIM115
        write = file.write
        file.write = lambda data: (write(data[:4]), full())
        return file

    ex.save(model, path)
    if fails == "write":
        monkeypatch.setattr(atomic, "open", open_on_full_disk, raising=False)
    else:
        monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*model\.safetensors"):
        ex.save({"other": np.ones(9)}, path)
    assert list(path.parent.iterdir()) == [path]
    assert_holds(ex.load(net(), path), net_arrays())


STALLING_WRITER = """
import sys, numpy as np
from embrax.records.formats.safetensors import write_tensors

class Stall:
    shape, dtype = (1,), np.dtype("float64")
    def __array__(self, *args, **kwargs):
        print("halfway", flush=True)
        sys.stdin.read()

write_tensors(sys.argv[1], {"first": np.ones(100_000), "second": Stall()}, {})
"""


def test_a_killed_writer_leaves_the_old_file_whole(model, path):
    ex.save(model, path)
    command = [sys.executable, "-c", STALLING_WRITER, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline() == b"halfway\n"
            ex.save(model, path)  # Must not clear away the file of a writer that still lives.
        finally:
            writer.kill()
    (partial,) = set(path.parent.iterdir()) - {path}
    assert partial.stat().st_size > 700_000
    assert_holds(ex.load(net(), path), net_arrays())
    ex.save(model, path)
    assert list(path.parent.iterdir()) == [path]


WORKER = """
import sys, jax, numpy as np
address, rank, path = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
)
import embrax as ex
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ["x"]), jax.P("x"))
target = ex.to_device(ex.nn.Linear(2, 4), sharding)
weight = np.arange(8.0).reshape(4, 2) * 1e5
model = ex.load_record(target, {"weight": weight, "bias": np.ones(4)})
ex.save(model, path if rank == "0" else path + ".unwanted")
loaded = ex.load(target, path).weight
assert loaded.sharding == sharding and not loaded.is_fully_addressable
assert all((x.data == weight[x.index]).all() for x in loaded.addressable_shards)
try:
    ex.save(model, path, dtype="float16")
except ex.EmbraxError as error:
    print(error)
"""


@pytest.mark.slow
def test_two_processes_save_and_load_a_model_that_spans_them(path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    commands = [[sys.executable, "-c", WORKER, address, rank, path] for rank in "01"]
    workers = [subprocess.Popen(x, env=environment, stdout=subprocess.PIPE) for x in commands]
    try:
        outputs = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    assert all(b"overflows float16" in output for output in outputs)
    assert list(path.parent.iterdir()) == [path]
    np.testing.assert_equal(load_file(path)["weight"], np.arange(8.0).reshape(4, 2) * 1e5)


def test_a_model_inside_a_mapping_is_saved_under_its_key(model, path):
    for held in (model, ex.to_record(model)):
        ex.save({"net": held, "epoch": 3}, path)
        assert_holds(ex.load(net(), path, prefix="net.", ignore="epoch"), net_arrays())
    with pytest.raises(ex.RecordError, match=r"net in the record is a Sequential.*ex\.to_record"):
        ex.load_record(net(), {"net": model})
