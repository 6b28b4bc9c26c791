import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import embrax as ex
from embrax.records.formats.safetensors import open_tensors, write_tensors
from embrax.records.formats.safetensors_header import DTYPES
from tests.records.support import assemble, assert_holds, net, net_arrays, split

VERSION_1 = Path(__file__).with_name("version-1.safetensors")


def contents(path):
    with open_tensors(path) as file:
        arrays = {name: file.read(name) for name in file.shapes}
        return file.metadata, {k: (v.dtype, v.shape, v.tobytes()) for k, v in arrays.items()}


def test_every_dtype_and_odd_shape_comes_back(tmp_path):
    arrays = {code: np.arange(1, 4).astype(dtype) for code, dtype in DTYPES.items()}
    arrays |= {"scalar": np.array(2**40), "empty": np.zeros((0, 3)), "é": np.zeros((3, 0))}
    write_tensors(tmp_path / "file", arrays, {"note": "déjà vu"})
    expected = {k: (v.dtype, v.shape, v.tobytes()) for k, v in arrays.items()}
    assert contents(tmp_path / "file") == ({"note": "déjà vu"}, expected)
    with safe_open(tmp_path / "file", "np") as file:
        assert file.get_tensor("scalar") == 2**40
        assert [file.get_slice(code).get_dtype() for code in DTYPES] == list(DTYPES)


def test_a_file_of_format_version_1_loads():
    assert_holds(ex.load(net(), VERSION_1), net_arrays())


def test_the_checksums_are_as_documented(tmp_path):
    ex.save(ex.load(net(), VERSION_1), tmp_path / "file")
    for path in (VERSION_1, tmp_path / "file"):
        header, arrays = split(path)[0], load_file(path)
        metadata = header.pop("__metadata__")
        seal = metadata.pop("embrax.seal")
        sums = [f"{zlib.crc32(arrays[name].tobytes()):08x}" for name in sorted(arrays)]
        assert metadata["embrax.checksums"] == " ".join(sums)
        facts = [metadata, {name: [x["dtype"], x["shape"]] for name, x in header.items()}]
        assert int(seal, 16) == zlib.crc32(
            json.dumps(facts, sort_keys=True, separators=(",", ":")).encode()
        )


def test_a_file_that_safetensors_rewrote_loads_unless_its_values_changed(tmp_path):
    metadata = split(VERSION_1)[0]["__metadata__"]
    save_file(net_arrays(), tmp_path / "file", metadata)
    assert_holds(ex.load(net(), tmp_path / "file"), net_arrays())
    save_file(net_arrays() | {"head.bias": np.zeros(2, np.float32)}, tmp_path / "file", metadata)
    with pytest.raises(ex.RecordError, match=r"head\.bias does not match its checksum"):
        ex.load(net(), tmp_path / "file")


def test_every_single_flipped_bit_is_refused(tmp_path):
    path = tmp_path / "file"
    write_tensors(path, {"a": np.ones(2, np.int16), "b": np.ones((1, 2), np.int16)}, {"k": "v"})
    raw = path.read_bytes()
    for bit in range(8 * len(raw)):
        damaged = bytearray(raw)
        damaged[bit // 8] ^= 1 << bit % 8
        with open(path, "r+b") as file:
            file.write(damaged)
        with pytest.raises(ex.RecordError, match=str(path)):
            contents(path)


def test_tensors_that_trade_places_are_refused(tmp_path):
    header, data = split(VERSION_1)
    header["norm.weight"], header["norm.bias"] = header["norm.bias"], header["norm.weight"]
    (tmp_path / "file").write_bytes(assemble(header, data))
    with pytest.raises(ex.RecordError, match="does not match its checksum"):
        ex.load(net(), tmp_path / "file")


@st.composite
def damaged_copies(draw):
    raw = bytearray(VERSION_1.read_bytes())
    for _ in range(draw(st.integers(1, 3))):
        random = draw(st.randoms(use_true_random=True))
        start, size = random.randrange(len(raw) + 1), random.choice([1, 2, 8, 64])
        piece = raw[start : start + size]
        match random.choice(["flip", "zero", "noise", "delete", "repeat", "reverse", "truncate"]):
            case "flip":
                piece[:1] = bytes(byte ^ 1 << random.randrange(8) for byte in piece[:1])
            case "zero":
                piece = bytes(len(piece))
            case "noise":
                piece = random.randbytes(size)
            case "delete":
                piece = b""
            case "repeat":
                piece = piece * 2
            case "reverse":
                piece.reverse()
            case "truncate":
                piece, size = b"", len(raw)
        raw[start : start + size] = piece
    return bytes(raw)


@pytest.fixture(scope="module")
def target():
    return net()


@settings(max_examples=600)
@given(damaged_copies())
def test_a_damaged_file_is_refused_or_loads_whole(tmp_path, target, raw):
    (tmp_path / "file").write_bytes(raw)
    try:
        loaded = ex.load(target, tmp_path / "file")
    except ex.RecordError:
        return
    assert_holds(loaded, net_arrays())


def test_large_tensors_load_side_by_side_and_are_checked(tmp_path):
    model = ex.nn.Sequential(*(ex.nn.Linear(700, 800, bias=False) for _ in range(3)))
    rng = np.random.default_rng(0)
    arrays = {name: rng.random((800, 700), np.float32) for name in ex.params(model)}
    ex.save(arrays, tmp_path / "file")
    assert_holds(ex.load(model, tmp_path / "file"), arrays)
    with open(tmp_path / "file", "r+b") as file:
        file.seek(-4, 2)
        file.write(bytes(4))
    for target in (model, ex.cast(model, "float16")):
        with pytest.raises(ex.RecordError, match=r"2\.weight does not match its checksum"):
            ex.load(target, tmp_path / "file")


def test_a_file_that_shrinks_while_open_is_refused(tmp_path):
    write_tensors(tmp_path / "file", {"a": np.ones(100_000)}, {})
    with open_tensors(tmp_path / "file") as file:
        (tmp_path / "file").write_bytes(b"")
        with pytest.raises(ex.RecordError, match="truncated while a was being read"):
            file.read("a")


def test_loaded_arrays_outlive_changes_to_the_file(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(VERSION_1.read_bytes())
    loaded = ex.load(net(), path)
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_holds(loaded, net_arrays())
