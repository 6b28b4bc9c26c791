"""A save leaves other people's files alone, and a folder that mixes two saves is refused."""

import concurrent.futures
import json
import os
import re
import resource
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import embrax as ex
from embrax import nn
from embrax.models import Bert, Llama, from_pretrained, load_adapter, save_adapter
from tests.interruptions import interruptions, photograph
from tests.models.tiny import LLAMA, SIZES, built
from tests.support import KEY, assert_close

SHARD, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"
TWO_SHARDS = 10_000


def negated(model):
    return ex.map_params(model, lambda _, x: -np.asarray(x))


def with_stop_token(model):
    return ex.replace(model, {"generation_config": {"eos_token_id": 7}})


def files_in(folder):
    return {str(name): x.content for name, x in photograph(folder).items() if x.content}


def set_aside(folder):
    return {x.name: x.read_bytes() for x in folder.glob("replaced-*/*")}


def as_another_program_saves(file):
    save_file(load_file(file), file)


@pytest.mark.parametrize("name", [SHARD, SHARD.replace("2-of", "1-of"), INDEX, "config.json"])
def test_a_file_of_another_save_is_refused(name, tmp_path):
    built("llama").save_pretrained(tmp_path / "a", TWO_SHARDS)
    negated(built("llama")).save_pretrained(tmp_path / "b", TWO_SHARDS)
    shutil.copy(tmp_path / "b" / name, tmp_path / "a")
    before = photograph(tmp_path)
    with pytest.raises(ex.RecordError, match=f"is a mix: .*{name}"):
        from_pretrained(tmp_path / "a")
    if name != "config.json":
        with pytest.raises(ex.RecordError, match="is a mix"):
            ex.load(built("llama"), tmp_path / "a")
    assert photograph(tmp_path) == before


def test_a_single_file_under_the_config_of_another_save_is_refused(tmp_path):
    for name in "ab":
        built("llama").save_pretrained(tmp_path / name)
    shutil.copy(tmp_path / "b" / "model.safetensors", tmp_path / "a")
    with pytest.raises(ex.RecordError, match=r"config\.json and model\.safetensors come from"):
        from_pretrained(tmp_path / "a")


def test_another_programs_shards_are_refused_among_ours_and_load_alone(tmp_path):
    built("llama").save_pretrained(tmp_path, TWO_SHARDS)
    as_another_program_saves(tmp_path / SHARD)
    with pytest.raises(ex.RecordError, match="is a mix"):
        from_pretrained(tmp_path)
    index = json.loads((tmp_path / INDEX).read_text())
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": index["weight_map"]}))
    with pytest.raises(ex.RecordError, match="is a mix"):
        from_pretrained(tmp_path)
    as_another_program_saves(tmp_path / SHARD.replace("2-of", "1-of"))
    assert_close(from_pretrained(tmp_path), built("llama"), 0)


@pytest.mark.parametrize("damage", [os.unlink, lambda file: os.truncate(file, 100)])
@pytest.mark.parametrize(
    "name", ["config.json", INDEX, SHARD, "adapter_config.json", "adapter_model.safetensors"]
)
def test_a_half_copied_folder_is_refused_and_can_be_saved_over(name, damage, tmp_path):
    def save():
        built("llama").save_pretrained(tmp_path, TWO_SHARDS)
        save_adapter(tuned, tmp_path)

    def load():
        return load_adapter(from_pretrained(tmp_path, adapter=False), tmp_path)

    tuned = nn.add_lora(built("llama"), "*.q_proj").init(KEY)
    save()
    damage(tmp_path / name)
    with pytest.raises(ex.EmbraxError, match=f"{name}|no index of shards"):
        load()
    save()
    assert_close(load(), tuned, 0)


@pytest.mark.parametrize("name", ["built", "loaded", "bert"])
def test_the_users_generation_config_stays(name, tmp_path):
    model = Bert(**SIZES, vocab_size=9).init(KEY) if name == "bert" else built("gpt2")
    if name == "loaded":  # Its stop token is in its config.json.
        model.save_pretrained(tmp_path / "source")
        model = from_pretrained(tmp_path / "source", eos_token_id=3)
    (file := tmp_path / "generation_config.json").write_text('{"top_k": 3}')
    for _ in range(2):
        model.save_pretrained(tmp_path)
    assert file.read_text() == '{"top_k": 3}'
    assert not set_aside(tmp_path)


def test_a_file_of_an_earlier_save_goes_unless_it_was_edited(tmp_path):
    with_stop_token(built("llama")).save_pretrained(tmp_path, TWO_SHARDS)
    built("llama").save_pretrained(tmp_path)
    assert set(files_in(tmp_path)) == {"config.json", "model.safetensors"}
    with_stop_token(built("llama")).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"top_k": 3}')
    with_stop_token(built("llama")).save_pretrained(tmp_path)
    assert from_pretrained(tmp_path).generation_config == {"eos_token_id": 7}
    assert set_aside(tmp_path) == {"generation_config.json": b'{"top_k": 3}'}


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("size", [TWO_SHARDS, "1GB"])
def test_the_originals_of_links_stay(link, size, tmp_path):
    old, new = with_stop_token(built("llama")), negated(built("llama"))
    old.save_pretrained(blobs := tmp_path / "blobs", TWO_SHARDS)
    save_adapter(nn.add_lora(old, "*.q_proj").init(KEY), blobs)
    (snapshot := tmp_path / "snapshot").mkdir()
    for file in blobs.iterdir():
        link(file, snapshot / file.name)
    before = photograph(blobs)
    new.save_pretrained(snapshot, size)
    save_adapter(tuned := nn.add_lora(new, "*.v_proj").init(KEY), snapshot)
    assert photograph(blobs) == before
    assert_close(from_pretrained(snapshot, adapter=True), tuned, 0)


@pytest.mark.parametrize(
    ("old_settings", "stays"),
    [({"vocab_size": 30}, True), ({"hidden_size": 8}, False), ({"model_type": "qwen2"}, False)],
    ids=str,
)
def test_a_tokenizer_stays_whole_unless_it_is_another_models(old_settings, stays, tmp_path):
    built("llama").save_pretrained(source := tmp_path / "source")
    for name in ("tokenizer.json", "merges.txt"):
        (source / name).write_text("the source's")
    Llama(built("llama").config, **old_settings).init(KEY).save_pretrained(folder := tmp_path / "a")
    found = dict.fromkeys(("tokenizer.json", "added_tokens.json", "chat_template.jinja"), b"found")
    for name, content in found.items():
        (folder / name).write_bytes(content)
    from_pretrained(source).save_pretrained(folder)
    assert (folder / "tokenizer.json").read_text() == ("found" if stays else "the source's")
    assert (folder / "merges.txt").exists() != stays
    assert set_aside(folder) == ({} if stays else found)


@pytest.mark.parametrize(("size", "stays"), [(24, True), (26, True), (20, False), (30, False)])
def test_another_programs_model_of_another_vocabulary_takes_its_tokenizer(size, stays, tmp_path):
    built("llama").save_pretrained(source := tmp_path / "source")
    (source / "tokenizer.json").write_text("the source's")
    Llama(built("llama").config, vocab_size=size).init(KEY).save_pretrained(
        folder := tmp_path / "a"
    )
    as_another_program_saves(folder / "model.safetensors")
    (folder / "tokenizer.json").write_text("found")
    model = from_pretrained(source)
    grown = {k: np.r_[x, x[:2]] for k, x in ex.params(model).items() if re.search("embed|head", k)}
    ex.replace(model, grown).save_pretrained(folder)
    assert (folder / "tokenizer.json").read_text() == ("found" if stays else "the source's")
    assert set_aside(folder).get("tokenizer.json") == (None if stays else b"found")


def test_a_save_that_is_refused_halfway_changes_nothing(tmp_path):
    built("llama").save_pretrained(tmp_path, TWO_SHARDS)
    before = photograph(tmp_path)
    huge = ex.replace(built("llama"), {"lm_head.weight": np.full((24, 16), 1e6, np.float32)})
    with pytest.raises(ex.RecordError, match="overflows"):
        huge.save_pretrained(tmp_path, 2000, dtype="float16")
    assert photograph(tmp_path) == before


def test_a_file_written_after_a_kill_is_not_deleted_by_the_recovery(tmp_path):
    built("llama").save_pretrained(tmp_path)
    new = negated(built("llama"))
    kills = interruptions(tmp_path, lambda: new.save_pretrained(tmp_path), "kill")
    next(_ for _ in kills if (tmp_path / ".embrax-unfinished-save").exists())
    (tmp_path / "config.json").write_text("edited")
    assert_close(from_pretrained(tmp_path), new, 0)
    assert set_aside(tmp_path) == {"config.json": b"edited"}


@pytest.mark.parametrize("name", ["plan.json", "new/model.safetensors"])
def test_a_half_copied_unfinished_save_costs_no_old_file(name, tmp_path):
    built("llama").save_pretrained(tmp_path)
    new, unfinished = negated(built("llama")), tmp_path / ".embrax-unfinished-save"
    kills = interruptions(tmp_path, lambda: new.save_pretrained(tmp_path), "kill")
    next(_ for _ in kills if unfinished.exists())
    os.truncate(unfinished / name, 5) if name == "plan.json" else os.unlink(unfinished / name)
    with pytest.raises(ex.RecordError, match=r"interrupted save.*move it out"):
        from_pretrained(tmp_path)
    shutil.rmtree(unfinished)
    assert_close(from_pretrained(tmp_path), built("llama"), 0)


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer.json"])
def test_a_link_to_nothing_is_not_taken_for_an_absent_file(name, tmp_path):
    built("llama").save_pretrained(tmp_path)
    (tmp_path / name).symlink_to("../blobs/lost")
    with pytest.raises(ex.RecordError, match=rf"{name} is a link to \.\./blobs/lost"):
        from_pretrained(tmp_path)


def test_saves_at_the_same_time_leave_one_of_them(tmp_path):
    models = [ex.replace(built("llama"), {"generation_config": {"top_k": x}}) for x in (1, 2)]
    models[1] = negated(models[1])
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for _ in range(10):
            list(pool.map(Llama.save_pretrained, models, [tmp_path] * 2, [TWO_SHARDS, "1GB"]))
            found = from_pretrained(tmp_path, progress=False)
            assert_close(found, models[found.generation_config["top_k"] - 1], 0)
            assert not set_aside(tmp_path)


def test_more_shards_than_may_be_open_are_saved_and_loaded(tmp_path):
    model = Llama(**LLAMA | {"num_hidden_layers": 12})
    values = np.random.default_rng(0).standard_normal
    model = ex.load_record(model, {k: values(x.shape, "f") for k, x in ex.params(model).items()})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 40, limits[1]))
    try:
        for _ in range(2):
            model.save_pretrained(tmp_path, max_shard_size=1)
        loaded = from_pretrained(tmp_path, progress=False)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(list(tmp_path.glob("*.safetensors"))) == 111
    assert_close(loaded, model, 0)
