"""A save that is stopped anywhere leaves the old one or the new one, and the user's files."""

import functools
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import embrax as ex
from embrax import nn
from embrax.models import Llama, from_pretrained, load_adapter, save_adapter
from embrax.records.transaction import finish_interrupted_change
from tests.interruptions import HOW, check_writer, interruptions, photograph
from tests.models.tiny import LLAMA

SIZES = {"single": "1GB", "two shards": 6500, "three shards": 5000}
SIMILAR = (
    *("model-00001-of-00009.safetensors", "model-best.safetensors", "model.safetensors.bak"),
    *("config.json.old", "adapter_model.safetensors.1", "replaced-00000000/model.safetensors"),
    *(".model.safetensors.partial", ".model.safetensors.0123456789abcdef.partial"),
    *("..embrax-unfinished-save.0123456789abcdef.partial/plan.json", "new/config.json"),
)
pytestmark = pytest.mark.parametrize("how", HOW)


@functools.cache
def llama(seed):
    """Its weights, settings and stop token all depend on `seed`."""
    model = Llama(**LLAMA | {"num_hidden_layers": 1}, rms_norm_eps=10.0 ** -(3 + seed))
    model = ex.replace(model, {"generation_config": {"eos_token_id": seed}})
    return model.init(jax.random.key(seed))


def weights_of(model):
    return {name: np.asarray(x).tobytes() for name, x in ex.to_record(model).items()}


def whole(model):
    return weights_of(model), model.config.rms_norm_eps, dict(model.generation_config)


def as_other_programs_read(folder):
    """They know nothing of an unfinished save, and find its weights by these two names."""
    files, index = {"model.safetensors"}, folder / "model.safetensors.index.json"
    if not (folder / "model.safetensors").exists():
        if not index.exists():
            return None
        files = set(json.loads(index.read_text())["weight_map"].values())
    weights = {k: x.tobytes() for file in files for k, x in load_file(folder / file).items()}
    texts = [json.loads((folder / f"{x}config.json").read_text()) for x in ("", "generation_")]
    return weights, texts[0]["rms_norm_eps"], texts[1]


def litter(folder):
    """The bytes in hidden files that are not the user's."""
    found = ((str(name), x.content) for name, x in photograph(folder).items())
    return [name for name, content in found if name[0] == "." and content and name not in SIMILAR]


def test_save(tmp_path, how):
    file, old, new = tmp_path / "model.safetensors", llama(0), llama(1)
    ex.save(old, file)

    def write():
        ex.save(new, file)
        assert not litter(tmp_path)

    def read():
        return weights_of(ex.load(old, file))

    check_writer(tmp_path, write, read, weights_of(old), weights_of(new), how, users_files=SIMILAR)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("single", "single"),
        ("two shards", "two shards"),
        ("single", "two shards"),
        ("two shards", "single"),
        ("three shards", "two shards"),
    ],
)
def test_save_pretrained(tmp_path, before, after, how):
    old, new = llama(0), llama(1)
    old.save_pretrained(tmp_path, SIZES[before])
    assert len(list(tmp_path.glob("*.safetensors"))) == list(SIZES).index(before) + 1

    def read():
        assert as_other_programs_read(tmp_path) in (None, whole(old), whole(new))
        return whole(from_pretrained(tmp_path, progress=False))

    write = functools.partial(new.save_pretrained, tmp_path, SIZES[after])
    users_files = *SIMILAR, "tokenizer.json"
    found = check_writer(
        tmp_path, write, read, whole(old), whole(new), how, users_files=users_files
    )
    assert whole(new) in found


def test_the_next_save_clears_up_and_needs_no_load_before_it(tmp_path, how):
    llama(0).save_pretrained(tmp_path, SIZES["two shards"])
    for stop in interruptions(tmp_path, lambda: llama(1).save_pretrained(tmp_path), how):
        llama(2).save_pretrained(tmp_path)
        assert as_other_programs_read(tmp_path) == whole(llama(2)), stop
        files = sorted(str(name) for name, x in photograph(tmp_path).items() if x.content)
        assert files == ["config.json", "generation_config.json", "model.safetensors"], stop


def test_another_programs_save_is_kept_in_its_place_or_aside(tmp_path, how):
    llama(0).save_pretrained(tmp_path)
    save_file(load_file(tmp_path / "model.safetensors"), tmp_path / "model.safetensors")
    theirs = {x.content for x in photograph(tmp_path).values()}
    for stop in interruptions(tmp_path, lambda: llama(1).save_pretrained(tmp_path), how):
        found = whole(from_pretrained(tmp_path, progress=False))
        assert found in (whole(llama(0)), whole(llama(1))), stop
        kept = {x.content for name, x in photograph(tmp_path).items() if str(name)[0] != "."}
        assert theirs <= kept, stop


def test_finishing_a_save_may_itself_be_interrupted(tmp_path, how):
    llama(0).save_pretrained(tmp_path, SIZES["two shards"])
    write = functools.partial(llama(1).save_pretrained, tmp_path, SIZES["two shards"])
    next(_ for _ in interruptions(tmp_path, write, "kill") if list(tmp_path.glob(".embrax-*")))
    stops = interruptions(tmp_path, lambda: finish_interrupted_change(tmp_path), how)
    found = [whole(from_pretrained(tmp_path, progress=False)) for _ in stops]
    assert len(found) > 8
    assert all(x == whole(llama(1)) for x in found)


def test_save_adapter(tmp_path, how):
    base = nn.Sequential(nn.Linear(2, 3)).init(jax.random.key(0))
    old, new = (nn.add_lora(base, "0", rank=1, alpha=x).init(jax.random.key(x)) for x in (2, 32))
    save_adapter(old, tmp_path)

    def described(model):
        return weights_of(model), model[0].alpha

    def read():
        if (tmp_path / "adapter_model.safetensors").exists():  # As peft would read it.
            alpha = json.loads((tmp_path / "adapter_config.json").read_text())["lora_alpha"]
            a = load_file(tmp_path / "adapter_model.safetensors")[
                "base_model.model.0.lora_A.weight"
            ]
            np.testing.assert_array_equal(a, {2: old, 32: new}[alpha][0].lora_A)
        return described(load_adapter(base, tmp_path))

    write = functools.partial(save_adapter, new, tmp_path)
    users_files = *SIMILAR, "model.safetensors", "config.json"
    check_writer(
        tmp_path, write, read, described(old), described(new), how, users_files=users_files
    )
