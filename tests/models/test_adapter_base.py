"""An adapter knows the weights that it was trained on, through casts and quantisation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import embrax as ex
from embrax import nn
from embrax.models import load_adapter, save_adapter
from embrax.models.hub.adapters.digests import checksums, rows_of
from tests.support import KEY
from tests.test_launch import finish

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
FORMS = {
    "float32": lambda x: x,
    "bfloat16": lambda x: ex.cast(x, BF16),
    "float16": lambda x: ex.cast(x, F16),
    "widened": lambda x: ex.cast(ex.cast(x, BF16), F32),
    "8 bits": nn.quantize,
    "4 bits": lambda x: nn.quantize(x, bits=4),
    "8 bits of bfloat16": lambda x: nn.quantize(ex.cast(x, BF16)),
    "4 bits of bfloat16": lambda x: nn.quantize(ex.cast(x, BF16), bits=4),
    "4 bits, then cast": lambda x: ex.cast(nn.quantize(x, bits=4), F16),
    "8 bits, expanded": lambda x: nn.dequantize(nn.quantize(x)),
    "4 bits, expanded": lambda x: nn.dequantize(nn.quantize(ex.cast(x, BF16), bits=4)),
}


def network(seed=0):
    rng = np.random.default_rng(seed)
    layers = nn.Embedding(50, 40), nn.Linear(40, 40), nn.LayerNorm(40), nn.Linear(40, 40)
    model = nn.Sequential(*layers)
    return ex.replace(model, {k: rng.normal(0, 0.02, x.shape) for k, x in ex.params(model).items()})


def nudged(model, size):
    """As by merging an adapter, whose update has `size` times the weights' own."""
    update = np.random.default_rng(1).normal(0, 0.02 * size, (40, 40))
    return ex.replace(model, {"3.weight": model[3].weight + update.astype(np.float32)})


def save(base, folder):
    save_adapter(nn.add_lora(base, "1", rank=1).init(KEY), folder)
    return folder


@pytest.mark.parametrize("trained_on", FORMS)
def test_every_form_of_the_base_is_accepted_and_none_of_another(trained_on, tmp_path):
    base = network()
    save(FORMS[trained_on](base), tmp_path)
    for form in FORMS.values():
        assert isinstance(load_adapter(form(base), tmp_path)[1], nn.LoRA)
        with pytest.raises(ex.ConfigError, match=r"other weights: 3\.weight differs"):
            load_adapter(form(nudged(base, 0.3)), tmp_path)


@pytest.mark.parametrize(
    ("first", "second", "size"),
    [
        ("float32", "float32", 1e-6),
        ("float32", "bfloat16", 1e-3),
        ("bfloat16", "bfloat16", 1e-3),
        ("float16", "bfloat16", 1e-2),
        ("float32", "8 bits", 1e-2),
        ("float32", "4 bits", 5e-2),
        ("8 bits", "8 bits", 1e-3),
        ("4 bits", "4 bits", 1e-3),
    ],
)
def test_a_change_is_noticed_down_to_the_precision_of_the_two_sides(first, second, size, tmp_path):
    models = FORMS[first](network()), FORMS[second](nudged(network(), size))
    for trained_on, other in (models, models[::-1]):
        save(trained_on, tmp_path)
        with pytest.raises(ex.ConfigError, match="check_base=False"):
            load_adapter(other, tmp_path)
        assert isinstance(load_adapter(other, tmp_path, check_base=False)[1], nn.LoRA)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_one_changed_number_of_a_frozen_weight_is_noticed(dtype, tmp_path):
    base = ex.cast(network(), dtype)
    save(ex.replace(base, {"0.weight": base[0].weight.at[49, 7].mul(1.02)}), tmp_path)
    with pytest.raises(ex.ConfigError, match=r"0\.weight differs"):
        load_adapter(base, tmp_path)


def test_the_base_before_an_earlier_merge_is_refused(tmp_path):
    base = ex.cast(network(), BF16)
    first = nn.add_lora(base, "3", rank=1).init(KEY)
    merged = nn.merge_lora(ex.replace(first, {"3.lora_B": np.full((40, 1), 1e-4)}))
    save(merged, tmp_path)
    load_adapter(merged, tmp_path)
    with pytest.raises(ex.ConfigError, match="with any earlier merge"):
        load_adapter(base, tmp_path)


def test_a_base_without_values_or_with_another_layer_is_refused(tmp_path):
    save(network(), tmp_path)
    with pytest.raises(ex.ConfigError, match=r"3\.weight has no values yet"):
        load_adapter(ex.replace(network(), {"3": nn.Linear(40, 40)}), tmp_path)
    with pytest.raises(ex.ConfigError, match=r"only one of the two models has 3\.bias"):
        load_adapter(ex.replace(network(), {"3.bias": None}), tmp_path)


def test_tokens_may_be_added_to_the_base_afterwards(tmp_path):
    base = network()
    save(base, tmp_path)
    grown = ex.replace(base, {"0.weight": np.pad(base[0].weight, ((0, 2), (0, 0)), "edge")})
    assert load_adapter(grown, tmp_path)[0].weight.shape == (52, 40)


@pytest.mark.parametrize("spec", [("a", "b"), (None, "a"), (("a", "b"),), ()], ids=str)
@pytest.mark.parametrize("shape", [(8, 12), (1028, 1024)], ids=str)
def test_checksums_are_those_of_real_casts_however_an_array_is_split(shape, spec):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=shape) * 10.0 ** rng.integers(-9, 3, shape)).astype(np.float32)
    sharding = NamedSharding(jax.make_mesh((2, 2), ("a", "b")), PartitionSpec(*spec))
    array, brain, half = jax.device_put(values, sharding), values.astype(BF16), values.astype(F16)
    casts = values, brain, half, brain.astype(F32).astype(F16), half.astype(F32).astype(BF16)
    assert checksums(array, shape) == [checksums(x, shape)[0] for x in casts]
    assert checksums(array.astype(BF16), shape) == checksums(brain.astype(F32), shape)
    assert len(set(checksums(array, shape)[:3])) == 3
    rows = np.array([0, 3, shape[0] - 1])
    np.testing.assert_array_equal(rows_of(array, rows), values[rows])


def test_a_sharded_base_keeps_its_devices_and_its_fingerprint(tmp_path):
    base = ex.unfreeze(nn.quantize(network(), bits=4), "2")
    split = ex.Sharded(tensor=2, rules={"1.weight": 0, "0.weight": 1, "3.weight": 0}).place(base)
    model = ex.unfreeze(nn.add_lora(split, "1", rank=1).init(KEY), "0")
    save_adapter(model, tmp_path)
    load_adapter(network(), tmp_path)
    assert not split[0].weight.is_fully_replicated
    assert load_adapter(split, tmp_path)[0].weight.sharding == split[0].weight.sharding
    with pytest.raises(ex.ConfigError, match="other weights"):
        load_adapter(network(1), tmp_path)


IN_EACH_PROCESS = """
import sys, pytest, embrax as ex
sys.path.insert(0, "")
ex.init_processes()
from tests.models.test_adapter_base import load_adapter, network, nn, nudged, save
rules = {"1.weight": 0, "0.weight": 1, "3.weight": 0}
place = ex.Sharded(tensor=4, rules=rules).place
split = place(nn.quantize(network(), "1", bits=4))
assert not split[0].weight.is_fully_addressable
load_adapter(place(network()), save(split, sys.argv[1]))
with pytest.raises(ex.ConfigError, match="3.weight differs"):
    load_adapter(place(nudged(network(), 1e-5)), sys.argv[1])
"""


@pytest.mark.slow
def test_two_processes_take_the_fingerprint_that_one_takes(tmp_path):
    (tmp_path / "script.py").write_text(IN_EACH_PROCESS)
    status, output = finish(tmp_path / "script.py", tmp_path / "adapter")
    assert status == 0, output
    load_adapter(network(), tmp_path / "adapter")
