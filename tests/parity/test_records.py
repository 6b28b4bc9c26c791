"""Files and state dicts that cross between PyTorch and embrax."""

import argparse
import collections
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import embrax as ex
from embrax import nn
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
