import json
import sys
import types

import pytest

import embrax as ex
from embrax.models.hub.source import Pretrained


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for huggingface_hub that serves `tmp_path`, and lists what it served."""
    served = []

    def download(name, file, revision):
        if not (tmp_path / file).exists():
            raise LookupError(file)
        served.append((name, file, revision))
        return str(tmp_path / file)

    errors = types.SimpleNamespace(EntryNotFoundError=LookupError, RepositoryNotFoundError=KeyError)
    module = types.SimpleNamespace(hf_hub_download=download, errors=errors)
    monkeypatch.setitem(sys.modules, "huggingface_hub", module)
    return served


def test_only_the_config_and_one_set_of_weights_are_fetched(hub, tmp_path):
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "../3"}}
    wanted = ["config.json", "model.safetensors.index.json", "1.safetensors", "2.safetensors"]
    for name in [*wanted, "pytorch_model.bin"]:
        (tmp_path / name).write_text(json.dumps(index))
    assert Pretrained("someone/model", "v2").weights == tmp_path / wanted[1]
    assert hub == [("someone/model", name, "v2") for name in wanted]


def test_what_is_absent_is_file_not_found(hub, tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        Pretrained(tmp_path / "absent", None)
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        Pretrained("someone/model", None)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FileNotFoundError, match=r"none of model\.safetensors"):
        _ = Pretrained("someone/model", None).weights


def test_a_name_without_the_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ex.ConfigError, match=r"embrax\[hub\]"):
        Pretrained("someone/model", None)


@pytest.mark.parametrize("text", ["", "<html>", '{"a": 1,}', "[]", '{"a": 1, "a": 2}'])
def test_a_broken_config_is_named(text, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ex.RecordError, match=r"config\.json"):
        Pretrained(tmp_path, None)
