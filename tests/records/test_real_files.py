"""Files as other programs write them."""

import json
import sys
import tarfile
import types

import numpy as np
import pytest

import embrax as ex
from embrax import nn
from tests.support import KEY, assert_close

GPT = ex.models.GPT2(11, 8, 4, 1, 2).init(KEY).eval()
CONFIG = {"model_type": "gpt2", "vocab_size": 11, "n_positions": 8}
CONFIG |= {"n_embd": 4, "n_layer": 1, "n_head": 2}


def test_a_torch_that_files_can_take_over_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(__version__="2.5.1+cpu"))
    (tmp_path / "file.pt").write_bytes(b"\x80\x02}.")
    with pytest.raises(ex.RecordError, match=r"torch 2\.6 or later"):
        ex.list_tensors(tmp_path / "file.pt")


def test_a_tar_file_is_named_as_one(tmp_path):
    with tarfile.open(tmp_path / "old.pth", "w") as archive:
        archive.addfile(tarfile.TarInfo("storages"))
    with pytest.raises(ex.RecordError, match="is a tar archive"):
        ex.list_tensors(tmp_path / "old.pth")


def test_a_chained_url_is_refused_and_makes_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ex.ConfigError, match="is a URL"):
        ex.save({"w": np.ones(1)}, "simplecache::gs://bucket/m")
    assert not list(tmp_path.iterdir())


def test_a_tensor_of_an_unknown_dtype_can_be_ignored(tmp_path):
    entries = {"weight": ("F32", [1, 1], [0, 4]), "packed": ("F4", [4], [4, 6])}
    fields = "dtype", "shape", "data_offsets"
    header = json.dumps({k: dict(zip(fields, x, strict=True)) for k, x in entries.items()}).encode()
    data = np.float32(3).tobytes() + bytes(2)
    (path := tmp_path / "file").write_bytes(len(header).to_bytes(8, "little") + header + data)
    assert ex.load(nn.Linear(1, 1, bias=False), path, ignore="packed").weight == 3
    with pytest.raises(ex.RecordError, match=r"packed with the dtype F4.*ignore="):
        ex.load(nn.Linear(1, 1, bias=False), path)


def test_a_huge_mismatch_is_one_page():
    with pytest.raises(ex.RecordError, match="and 19,984 more") as caught:
        ex.load_record(nn.Linear(1, 1), {f"layer{i}.scale": np.ones(2) for i in range(20000)})
    assert len(str(caught.value)) < 3000


def folder_of(path, name="model.safetensors", record=None, **config):
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps(CONFIG | config))
    ex.save(record or GPT, path / name)
    return path


@pytest.mark.parametrize("wrapper", ["", "_orig_mod.", "module._orig_mod."])
def test_gpt2_loads_from_the_head_alone_and_under_wrappers(tmp_path, wrapper):
    record = {
        wrapper + ("" if "lm_head" in key else "transformer.") + key: x.T if ".c_" in key else x
        for key, x in ex.to_record(GPT).items()
        if key != "wte.weight"
    }
    loaded = ex.models.GPT2.from_pretrained(folder_of(tmp_path, record=record))
    assert_close(loaded, GPT, 0)


def test_stop_tokens_and_the_name_of_the_weights_are_read_as_transformers_reads_them(tmp_path):
    def load(**config):
        return ex.models.GPT2.from_pretrained(folder_of(tmp_path, **config))

    first = int(GPT.generate([[1]], 1)[0, 1])
    assert load().generation_config["eos_token_id"] == 50256
    assert load(eos_token_id=[7, first]).generate([[1]], 3).tolist() == [[1, first, 7, 7]]
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 3}')
    assert load(eos_token_id=5).generation_config["eos_token_id"] == 3
    other = ex.map_params(GPT, lambda _, x: x + 1)
    assert_close(
        load(name="b.safetensors", record=other, transformers_weights="b.safetensors"), other
    )


def test_a_resnet_without_labels_has_no_head(tmp_path):
    sizes = {"stem_channels": 2, "blocks": [1] * 4, "channels": [2] * 4}
    config = {"embedding_size": 2, "depths": [1] * 4, "hidden_sizes": [2] * 4, "id2label": {}}
    model = ex.models.ResNet(18, 0, **sizes).init(KEY)
    folder_of(tmp_path, record=model, model_type="resnet", layer_type="basic", **config)
    assert_close(ex.models.ResNet.from_pretrained(tmp_path), model, 0)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for `huggingface_hub` over one folder. It notes the revisions asked for."""
    missing, absent = (type(name, (Exception,), {}) for name in "AB")
    errors = {"EntryNotFoundError": missing, "RepositoryNotFoundError": absent}
    errors = types.SimpleNamespace(**errors, GatedRepoError=type("C", (absent,), {}))
    stub = types.SimpleNamespace(errors=errors, asked=[], gated=(), folder=tmp_path / ("a" * 40))

    def download(repository, name, revision):
        stub.asked.append(revision)
        if name.endswith(stub.gated) or not (stub.folder / name).exists():
            raise errors.GatedRepoError if name.endswith(stub.gated) else missing
        return stub.folder / name

    stub.hf_hub_download = download
    monkeypatch.setitem(sys.modules, "huggingface_hub", stub)
    return stub


def test_a_download_stays_on_one_commit_and_takes_an_fp16_variant(hub):
    folder_of(hub.folder, "model.fp16.safetensors")
    assert_close(ex.models.GPT2.from_pretrained("some/model"), GPT, 0)
    assert (hub.asked[0], set(hub.asked[1:])) == (None, {"a" * 40})


def test_gated_weights_are_called_gated(hub):
    folder_of(hub.folder)
    hub.gated = ".safetensors"
    with pytest.raises(ex.ConfigError, match=r"is gated.*HF_TOKEN"):
        ex.models.GPT2.from_pretrained("some/model")
