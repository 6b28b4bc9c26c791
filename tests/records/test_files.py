import io
import json
import pickle
import shutil
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save, save_file

import embrax as ex
from embrax.records.formats.safetensors import write_tensors
from tests.records.support import assemble, assert_holds, net, net_arrays, split

INDEX = "model.safetensors.index.json"


def npz(writer=np.savez, **arrays):
    stream = io.BytesIO()
    writer(stream, **arrays)
    return stream.getvalue()


@pytest.fixture
def sharded(tmp_path):
    shard_of = {name: f"{name.partition('.')[0]}.safetensors" for name in net_arrays()}
    for shard in set(shard_of.values()):
        save_file({k: v for k, v in net_arrays().items() if shard_of[k] == shard}, tmp_path / shard)
    (tmp_path / INDEX).write_text(
        json.dumps({"metadata": {"loss": np.nan}, "weight_map": shard_of})
    )
    return tmp_path


def point(folder, name, shard):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"][name] = shard
    (folder / INDEX).write_text(json.dumps(index))


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, jnp.bfloat16])
def test_other_programs_safetensors_load(dtype, tmp_path):
    save_file(net_arrays(dtype), tmp_path / "file")
    assert_holds(ex.load(net(), tmp_path / "file"), net_arrays())
    assert ex.list_tensors(tmp_path / "file")["body.weight"].dtype == dtype


@pytest.mark.parametrize("name", ["w.safetensors", "w.NPZ", "w.pt", "w.json", "my modèle"])
@pytest.mark.parametrize(
    "content",
    [
        save(net_arrays()),
        npz(**net_arrays()),
        npz(
            np.savez_compressed, **{k: np.array(v, order="F") for k, v in net_arrays(">f8").items()}
        ),
    ],
    ids=["safetensors", "npz", "compressed big-endian column-major npz"],
)
def test_content_decides_the_format(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert_holds(ex.load(net(), str(tmp_path / name)), net_arrays())


@pytest.mark.parametrize("length", [0x27B, 0x280, 0x33C, 0x4B50])
def test_a_header_length_that_looks_like_a_signature_loads(length, tmp_path):
    (tmp_path / "file").write_bytes(save({"weight": np.ones((1, 1), np.float32)}))
    header, data = split(tmp_path / "file")
    text = json.dumps(header).encode().ljust(length)
    (tmp_path / "file").write_bytes(length.to_bytes(8, "little") + text + data)
    assert_holds(ex.load(ex.nn.Linear(1, 1, False), tmp_path / "file"), {"weight": [[1]]})


def test_relative_and_home_paths_work(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    ex.save(net_arrays(), "~/my runs/été.safetensors")
    assert_holds(ex.load(net(), Path("my runs/été.safetensors")), net_arrays())
    assert_holds(ex.load(net(), "~/my runs"), net_arrays())


def test_a_folder_loads_its_usual_file_or_its_only_one(tmp_path):
    with pytest.raises(ex.RecordError, match="holds no weights"):
        ex.load(net(), tmp_path)
    (tmp_path / "._a.SAFETENSORS").write_bytes(b"left by macOS")
    save_file(net_arrays(), tmp_path / "a.SAFETENSORS")
    assert_holds(ex.load(net(), tmp_path), net_arrays())
    (tmp_path / "b.safetensors").touch()
    with pytest.raises(ex.RecordError, match=r"several .*a\.SAFETENSORS, b\.safetensors"):
        ex.load(net(), tmp_path)
    save_file(net_arrays(), tmp_path / "model.safetensors")
    assert_holds(ex.load(net(), tmp_path), net_arrays())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards_load_from_the_folder_or_the_index(sharded, encoding):
    (sharded / INDEX).write_text("\r\n " + (sharded / INDEX).read_text(), encoding=encoding)
    assert_holds(ex.load(net(), sharded), net_arrays())
    assert_holds(ex.load(net(), sharded / INDEX), net_arrays())


def test_shards_may_be_links_as_in_the_hub_cache(sharded, tmp_path_factory):
    blob = shutil.move(sharded / "head.safetensors", tmp_path_factory.mktemp("blobs"))
    (sharded / "head.safetensors").symlink_to(blob)
    assert_holds(ex.load(net(), sharded), net_arrays())


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("gone.safetensors", "missing: 'gone.safetensors'"),
        ("body.safetensors", "says that head.bias is in body.safetensors, but it is not"),
        ("../head.safetensors", "outside its folder"),
        ("a/../../head.safetensors", "outside its folder"),
        ("..\\head.safetensors", "outside its folder"),
        ("{folder}/head.safetensors", "outside its folder"),
        (INDEX, "not a safetensors file"),
        (3, "not an index of shards"),
    ],
)
def test_a_bad_index_is_refused(sharded, shard, message):
    point(sharded, "head.bias", shard.format(folder=sharded) if isinstance(shard, str) else shard)
    with pytest.raises(ex.RecordError, match=f"{INDEX}.*{message}"):
        ex.load(net(), sharded)


def test_a_training_checkpoint_gives_its_model(tmp_path):
    tensors = {f"model.{k}": v for k, v in net_arrays().items()} | {"step": np.array(3)}
    write_tensors(tmp_path / "run", tensors, {"embrax.run": "{}"})
    assert_holds(ex.load(net(), tmp_path / "run"), net_arrays())


def one_tensor(dtype="F32", shape=(1,), span=(0, 4), size=4):
    return assemble({"w": {"dtype": dtype, "shape": shape, "data_offsets": span}}, bytes(size))


BAD_FILES = {
    "empty": (b"", "is empty"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n", "Git LFS"),
    "html": (b"\n<!DOCTYPE html><html><title>404</title></html>", "HTML"),
    "server-message": (b'{"error": "Invalid username or password."}', "not an index.*Invalid"),
    "text": (b"Entry not found", "not a file of weights.*Entry not found"),
    "fenced-json": (b"```json\n{}\n```", "not a file of weights.*```json"),
    "stub": (b"\x10\x00\x00", "truncated"),
    "gzip": (b"\x1f\x8b\x08" + bytes(20), "compressed archive"),
    "npy": (b"\x93NUMPY\x01\x00", "one .npy array"),
    "long-header": ((2**60).to_bytes(8, "little") + b"{}", "header claims"),
    "long-data": (one_tensor(shape=[2**38], span=[0, 2**40]), "truncated.*claims"),
    "extra-data": (one_tensor(size=8), "extra bytes"),
    "wrong-span": (one_tensor(shape=[2]), "has 4 bytes for F32"),
    "gap": (one_tensor(span=[4, 8], size=8), "gap"),
    "negative-shape": (one_tensor(shape=[-1, -1]), "no valid dtype, shape"),
    "vast-and-empty": (one_tensor(shape=[0, 2**62], span=[0, 0], size=0), "0 bytes for"),
    "dtype": (one_tensor("F4"), "dtype F4, which embrax cannot read"),
    "newer": (assemble({"__metadata__": {"embrax.version": "2"}, "w": 0}, b""), "2.*Upgrade"),
    "truncated-npz": (npz(w=np.ones(9))[:-30], "truncated"),
    "object-npz": (npz(w=np.array([{}])), "needs pickle"),
    "text-npz": (npz(w=np.array(["a"])), "dtype <U1"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(name, tmp_path):
    content, cause = BAD_FILES[name]
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(ex.RecordError, match=rf"model\.safetensors .*{cause}"):
        ex.load(net(), tmp_path / "model.safetensors")


def test_a_missing_file_is_file_not_found(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        ex.load(net(), tmp_path / "absent")


def test_a_pickle_is_not_opened_without_torch(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "file").write_bytes(pickle.dumps(net_arrays()))
    with pytest.raises(ex.RecordError, match="needs torch"):
        ex.load(net(), tmp_path / "file")
    assert_holds(ex.load_record(net(), net_arrays()), net_arrays())
