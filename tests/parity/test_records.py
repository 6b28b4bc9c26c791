"""Files and state dicts that cross between PyTorch and embrax."""

import argparse
import collections
import datetime
import enum
import functools
import json
import pickle
import types
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.serialization import config

import embrax as ex
from embrax import nn
from embrax.records.formats.opening import open_weights
from tests.records.support import assert_holds


def build(library):
    layers = library.Embedding(5, 3), library.BatchNorm1d(3), library.Linear(3, 5)
    model = library.Sequential(*layers)
    if library is nn:
        return ex.tie(model, "2.weight", to="0.weight")
    model[2].weight = model[0].weight
    return model


@pytest.fixture
def theirs():
    model = build(torch.nn)
    model(torch.arange(5))
    return model.eval()


def numbers(model):
    arrays = {name: x.double().numpy() for name, x in model.state_dict().items()}
    del arrays["2.weight"]
    return arrays


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_state_dict_loads_and_shares_no_memory(theirs, dtype):
    expected = {name: x.copy() for name, x in numbers(theirs.to(dtype)).items()}
    ours = ex.load_record(build(nn), theirs.state_dict(keep_vars=True))
    for tensor in theirs.state_dict().values():
        tensor.zero_()
    assert_holds(ours, expected)


def test_our_file_loads_strictly_into_pytorch(theirs, tmp_path):
    ours = ex.load_record(build(nn), theirs.state_dict())
    assert list(ex.to_record(ours)) == list(theirs.state_dict())
    ex.save(ours, tmp_path / "file")
    fresh = build(torch.nn).eval()
    fresh.load_state_dict(load_file(tmp_path / "file"), strict=True)
    torch.testing.assert_close(fresh.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    np.testing.assert_allclose(
        ours.eval()(np.arange(5)), fresh(torch.arange(5)).detach(), atol=1e-5
    )


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("a.pt", lambda weights: weights),
        ("a.PTH", lambda weights: {"epoch": 3, "state_dict": weights, "best": torch.ones(())}),
        (
            "a.bin",
            lambda weights: {"model": weights, "optimizer": {"state": {0: {"m": torch.ones(1)}}}},
        ),
        ("a.safetensors", lambda weights: {"model": {"state_dict": weights}, "name": "run"}),
    ],
)
def test_pytorch_files_load_whatever_surrounds_the_weights(theirs, name, wrap, zipped, tmp_path):
    torch.save(wrap(theirs.state_dict()), tmp_path / name, _use_new_zipfile_serialization=zipped)
    assert_holds(ex.load(build(nn), tmp_path / name), numbers(theirs))


def test_two_sets_of_weights_are_not_guessed_between(theirs, tmp_path):
    other = build(torch.nn).state_dict()
    torch.save({"student": other, "teacher": theirs.state_dict()}, tmp_path / "file")
    with pytest.raises(ex.RecordError, match=r'prefix="student\."'):
        ex.load(build(nn), tmp_path / "file")
    loaded = ex.load(build(nn), tmp_path / "file", prefix="teacher.", ignore="student")
    assert_holds(loaded, numbers(theirs))


def test_sharded_pytorch_files_load(theirs, tmp_path):
    weights = theirs.state_dict()
    shard_of = {name: f"part-{name[0]}.bin" for name in weights}
    for shard in set(shard_of.values()):
        torch.save({k: v for k, v in weights.items() if shard_of[k] == shard}, tmp_path / shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    assert_holds(ex.load(build(nn), tmp_path), numbers(theirs))


def test_strided_tensors_keep_their_values():
    weight = torch.arange(12, dtype=torch.bfloat16).reshape(2, 6)[:, ::2].T
    loaded = ex.load_record(nn.Linear(2, 3, bias=False), {"weight": weight})
    assert_holds(loaded, {"weight": [[0, 6], [2, 8], [4, 10]]})


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("write", [torch.save, pickle.dump])
def test_no_file_runs_code(write, tmp_path):
    with open(tmp_path / "file.pt", "wb") as file:
        write({"weight": Touches(tmp_path / "ran")}, file)
    with pytest.raises(ex.RecordError, match=r"file\.pt .*Python objects"):
        ex.load(build(nn), tmp_path / "file.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": 0}]
)
def test_a_training_checkpoint_loads_whatever_it_holds_and_runs_no_code(theirs, tmp_path, options):
    beside = {
        "args": argparse.Namespace(rate=0.1, out=Path("runs")),
        "best": np.float64(0.5),
        "rng": (np.random.get_state(), torch.get_rng_state(), {1, 2}, b"bytes"),
        "counts": collections.defaultdict(list, a=collections.deque([1])),
        "module": build(torch.nn),
        "trap": Touches(tmp_path / "ran"),
    }
    torch.save({"model": theirs.state_dict(keep_vars=True), **beside}, tmp_path / "file", **options)
    assert_holds(ex.load(build(nn), tmp_path / "file"), numbers(theirs))
    assert not (tmp_path / "ran").exists()


def test_an_average_beside_the_model_is_listed_and_can_be_chosen(theirs, tmp_path):
    average, path = build(torch.nn), tmp_path / "file"
    torch.save({"model": theirs.state_dict(), "model_ema": average.state_dict()}, path)
    assert {"model.0.weight", "model_ema.0.weight"} < set(ex.list_tensors(path))
    assert_holds(ex.load(build(nn), path), numbers(theirs))
    assert_holds(ex.load(build(nn), path, prefix="model_ema."), numbers(average))


FORMATS = pytest.mark.parametrize("zipped", [True, False])


class Trainer:
    class Options:
        """Protocol 2 reaches a nested class by a call of `getattr`."""

    class Stage(enum.Enum):
        FIT = 1


class Attributes(dict):
    """As Lightning's `AttributeDict`."""


def cyclic():
    root = {}
    root.update({index: {"parent": root} for index in range(50)})
    return root


def trained_adam():
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad, optimizer = torch.ones(2), torch.optim.Adam([weight])
    optimizer.step()
    return optimizer


BESIDE = {
    "nested classes": lambda: [Trainer.Options(), Trainer.Stage.FIT],
    "a cycle": cyclic,
    "library objects": lambda: (
        *(datetime.datetime(2020, 1, 1), functools.partial(max, 1), range(3), slice(1), 1j),
        *(np.random.default_rng(0), np.array([{}, None]), np.ma.ones(2), types.SimpleNamespace()),
        *(torch.device("cpu"), torch.Size([2]), torch.half, torch.ones(1).to_sparse()),
    ),
    "optimiser": lambda: [trained_adam(), trained_adam().state_dict()],
    "lightning": lambda: Attributes({"ModelCheckpoint{}": {"best_model_score": torch.ones(())}}),
    "a meta copy": lambda: build(torch.nn).to("meta").state_dict(),
}


@FORMATS
@pytest.mark.parametrize("name", BESIDE)
def test_nothing_beside_the_weights_is_in_their_way(theirs, tmp_path, name, zipped):
    content = Attributes(beside=BESIDE[name](), state_dict=Attributes(theirs.state_dict()))
    torch.save(content, tmp_path / "file", _use_new_zipfile_serialization=zipped)
    assert_holds(ex.load(build(nn), tmp_path / "file"), numbers(theirs))


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64", "float8_e4m3fn"])
def test_the_newer_dtypes_are_read(tmp_path, dtype):
    values = torch.tensor([1.0, 2.0, 4.0]).to(getattr(torch, dtype))
    torch.save({"values": values[1:]}, tmp_path / "file")
    with open_weights(tmp_path / "file") as source:
        found = source.read("values")
    assert (found.dtype.name, found.tolist()) == (dtype, [2, 4])


class Reduced:
    def __init__(self, function, *args):
        self.recipe = function, args

    def __reduce__(self):
        return self.recipe


FORMS = {
    "a view": lambda x: torch.stack([-x.T, x.T], -1)[..., 1].T,
    "sparse": lambda x: x.to_sparse(),
    "negated lazily": lambda x: torch.complex(x, -x).conj().imag,
    "a parameter of PyTorch 0.4": lambda x: Reduced(torch.nn.Parameter, x, True),
    "from a TPU": lambda x: Reduced(
        torch._utils._rebuild_device_tensor_from_cpu_tensor, x, x.dtype, "xla:0", False
    ),
}


@FORMATS
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_tensor_keeps_its_values(tmp_path, form, zipped):
    weight = FORMS[form](torch.arange(6.0).reshape(2, 3))
    torch.save({"weight": weight}, tmp_path / "file", _use_new_zipfile_serialization=zipped)
    loaded = ex.load(nn.Linear(3, 2, bias=False), tmp_path / "file")
    assert_holds(loaded, {"weight": [[0, 1, 2], [3, 4, 5]]})


@FORMATS
def test_a_sparse_tensor_with_an_index_outside_it_is_refused(tmp_path, zipped):
    weight = torch.sparse_coo_tensor([[0], [7]], [1.0], (2, 3), check_invariants=False)
    torch.save({"weight": weight}, tmp_path / "file", _use_new_zipfile_serialization=zipped)
    with pytest.raises(ex.RecordError, match="index 7"):
        ex.list_tensors(tmp_path / "file")
    assert not torch.sparse.check_sparse_tensor_invariants.is_enabled()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda x: x.to("meta"), "a meta tensor"),
        (lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8), "quantised"),
    ],
)
def test_a_weight_without_plain_values_is_named(tmp_path, make, kind):
    torch.save({"weight": make(torch.ones(1, 1)), "bias": torch.ones(1)}, tmp_path / "file")
    with pytest.raises(ex.RecordError, match=f"weight in .* is {kind}"):
        ex.list_tensors(tmp_path / "file")


def test_bytes_that_python_2_saved_as_text_are_passed_over(theirs, tmp_path):
    path, content = tmp_path / "file", {"model": theirs.state_dict(), "mean": "four"}
    torch.save(content, path, _use_new_zipfile_serialization=False)
    text, raw = pickle.BINUNICODE + b"\4\0\0\0four", pickle.BINSTRING + b"\4\0\0\0\0\0\x80?"
    assert text in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(text, raw))
    assert_holds(ex.load(build(nn), path), numbers(theirs))


def test_torch_s_own_settings_for_loading_do_not_stop_a_plain_file(theirs, tmp_path, monkeypatch):
    torch.save(theirs.state_dict(), tmp_path / "plain")
    torch.save({"model": theirs.state_dict(), "args": argparse.Namespace()}, tmp_path / "mixed")
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with config.patch("load.mmap", True):
        assert_holds(ex.load(build(nn), tmp_path / "plain"), numbers(theirs))
    with pytest.raises(ex.RecordError, match="TORCH_FORCE_WEIGHTS_ONLY_LOAD"):
        ex.load(build(nn), tmp_path / "mixed")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_program_is_refused_even_where_the_zip_readers_disagree(tmp_path, monkeypatch):
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(tmp_path / "file")
    monkeypatch.setattr(torch.jit, "load", lambda *_, **__: pytest.fail("The program was loaded."))
    monkeypatch.setattr("zipfile.ZipFile.namelist", lambda _: ["file/data.pkl"])
    with pytest.raises(ex.RecordError, match="TorchScript"):
        ex.list_tensors(tmp_path / "file")


def test_a_class_that_is_saved_with_its_code_is_passed_over(theirs, tmp_path):
    class Local:
        def __setstate__(self, state):
            Path(state["marker"]).touch()

    (held := Local()).marker = str(tmp_path / "ran")
    content = {"model": theirs.state_dict(), "held": held, "schedule": lambda step: 0.9**step}
    torch.save(content, tmp_path / "file", pickle_module=cloudpickle)
    assert_holds(ex.load(build(nn), tmp_path / "file"), numbers(theirs))
    assert not (tmp_path / "ran").exists()


def test_another_network_beside_the_model_can_be_chosen(theirs, tmp_path):
    critic, path = torch.nn.Linear(2, 1), tmp_path / "file"
    torch.save({"model": theirs.state_dict(), "critic": critic.state_dict()}, path)
    assert list(ex.list_tensors(path)) == list(theirs.state_dict())
    assert_holds(ex.load(nn.Linear(2, 1), path, prefix="critic"), critic.state_dict())


def test_a_prefix_inside_the_weights_comes_before_a_set_of_that_name(theirs, tmp_path):
    ours, average = (x.state_dict(prefix="model.") for x in (theirs, build(torch.nn)))
    torch.save({"model": ours, "model_ema": average}, tmp_path / "file")
    assert_holds(ex.load(build(nn), tmp_path / "file", prefix="model."), numbers(theirs))


def test_damaged_pytorch_files_are_refused(theirs, tmp_path):
    path = tmp_path / "file.pt"
    torch.save(theirs.state_dict(), path)
    raw = bytearray(path.read_bytes())
    raw[raw.index(theirs[0].weight.detach().numpy().tobytes())] ^= 1
    for content, cause in ((raw, "checksum"), (raw[:-50], "truncated")):
        path.write_bytes(content)
        with pytest.raises(ex.RecordError, match=rf"file\.pt .*{cause}"):
            ex.load(build(nn), path)


def test_things_that_are_not_weights_are_refused(tmp_path):
    torch.save(torch.ones(2), tmp_path / "file")
    with pytest.raises(ex.RecordError, match="no named tensors"):
        ex.load(build(nn), tmp_path / "file")
    with pytest.raises(ex.RecordError, match="meta tensor"):
        ex.load_record(build(nn), build(torch.nn).to("meta").state_dict())
