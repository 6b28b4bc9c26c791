"""The benchmark's models: their memory, and what their programs must and must not hold."""

import functools
import importlib.util
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import embrax as ex
from benchmarks import large
from benchmarks.gpu.with_embrax import LOSSES, lazy_model
from benchmarks.gpu.workloads import WORKLOADS
from embrax import nn
from embrax.nn import functional as F

H100, V5E = "h100:1", "v5e:2x2"
HAS_TRITON = importlib.util.find_spec("jax.experimental.pallas.triton") is not None
BOTH = pytest.mark.parametrize("topology", [H100, V5E])


def devices_of(topology):
    if topology.startswith("v") and not importlib.util.find_spec("libtpu"):
        pytest.skip("libtpu, the TPU's compiler, is not installed")
    return ex.virtual_devices(topology)


def spread_over(topology):
    return ex.Synchronous(devices=devices_of(topology), engine="jit")


@functools.cache
def estimated(name, topology):
    workload = WORKLOADS[name](False)
    given = lazy_model(workload), optax.adamw(1e-4), LOSSES[workload.family], workload.batch
    return ex.estimate(*given, spread_over(topology), autocast=jnp.bfloat16)


def lines(found, pattern):
    return [line for line in found.compiled.as_text().splitlines() if re.search(pattern, line)]


@pytest.mark.parametrize(
    ("name", "topology", "gigabytes"),
    [
        ("gpt2-dropout", H100, 8),
        pytest.param("bert", H100, 14, marks=pytest.mark.slow),
        pytest.param("resnet50", H100, 14, marks=pytest.mark.slow),
        ("lstm", H100, 3),
        ("gpt2", V5E, 4),
        ("lstm", V5E, 3),
    ],
)
def test_a_step_s_temporaries_are_bounded(name, topology, gigabytes):
    found = estimated(name, topology)
    if topology == H100 and jax.__version_info__ >= (0, 11):  # Its compiler keeps more.
        gigabytes = {"gpt2-dropout": 9, "bert": 17}.get(name, gigabytes)
    assert found.fits
    assert found.temporary_bytes <= gigabytes * 1e9


@pytest.mark.parametrize(
    ("name", "topology", "kernel"),
    [
        ("gpt2-dropout", H100, "triton.*flash_"),
        pytest.param("bert", H100, "triton.*flash_", marks=pytest.mark.slow),
        ("gpt2", V5E, "tpu_custom_call"),
    ],
)
def test_attention_is_a_kernel_and_holds_no_scores(name, topology, kernel):
    if topology == H100 and not HAS_TRITON:
        pytest.skip("this JAX has no Pallas Triton, and cuDNN takes no key for its dropout")
    found, length = estimated(name, topology), 512 if name == "bert" else 1024
    assert len(lines(found, f"custom_call_target=.*{kernel}")) >= 3
    assert lines(found, rf"\[\d+,12,{length},{length}\]") == []


@pytest.mark.parametrize(("name", "topology"), [("gpt2-dropout", H100), ("gpt2", V5E)])
def test_the_vocabulary_is_aligned_and_the_table_s_gradient_is_float32(name, topology):
    found = estimated(name, topology)
    assert lines(found, r"\[\d+,50304\]")
    assert lines(found, r"\[\d+,50257\]") == []
    assert {re.search(r"= (\w+)\[", x)[1] for x in lines(found, r" scatter\(")} == {"f32"}


@BOTH
def test_the_lstm_s_weight_gradients_are_made_outside_its_loops(topology):
    products = lines(
        estimated("lstm", topology), r"dot_general.*while/body|while/body.*dot_general"
    )
    assert products
    assert [x for x in products if re.search(r"= \(?f32\[(4096,1024|1024,4096)\]", x)] == []


@BOTH
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_attention_s_memory_is_linear_with_padding_and_dropout(topology, dtype):
    def loss(qkv, lengths, key):
        options = {"dropout_p": 0.1, "is_causal": True, "rng": key, "lengths": lengths}
        return jnp.sin(F.scaled_dot_product_attention(*qkv, **options)).sum()

    def temporaries(length):
        device = jax.NamedSharding(jax.sharding.Mesh(devices_of(topology)[:1], "device"), jax.P())
        array = functools.partial(jax.ShapeDtypeStruct, sharding=device)
        given = [array((4, 16, length, 128), dtype)] * 3, array((4,), jnp.int32)
        lowered = jax.jit(jax.grad(loss)).lower(*given, array((), jax.random.key(0).dtype))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(16384) <= 10 * temporaries(2048)


def mean_square(model, x):
    return (model(x) ** 2).mean()


@BOTH
def test_a_step_that_is_too_large_does_not_fit(topology):
    batch = jax.ShapeDtypeStruct((8, 1 << 17), jnp.float32)
    given = nn.Linear(1 << 17, 1 << 16), optax.adam(1), mean_square, batch
    found = ex.estimate(*given, spread_over(topology))
    assert found.device_bytes == pytest.approx(
        0.75 * 85e9 if topology == H100 else 16.9e9, rel=0.01
    )
    assert not found.fits


@pytest.mark.parametrize(("topology", "count"), [("h100:8", 8), ("h100:16", 16), ("v5e:4x4", 16)])
def test_virtual_devices_are_compiled_for_but_run_nothing(topology, count):
    strategy, batch = ex.Sharded(devices_of(topology)), jnp.ones((32, 1024))
    found = ex.estimate(nn.Linear(1024, 1024), optax.sgd(1), mean_square, batch, strategy)
    assert found.state_bytes == pytest.approx(4 * 1025 * 1024 / count, rel=0.02)
    assert found.collectives
    state = ex.TrainState.create(
        nn.Linear(1024, 1).init(key := jax.random.key(0)), optax.sgd(1), key
    )
    with pytest.raises(ex.ConfigError, match="Virtual devices can be compiled for"):
        ex.make_train_step(mean_square, strategy)(state, batch)


def test_a_slice_that_no_tpu_has_is_refused():
    with pytest.raises(ex.ConfigError, match="Unknown topology 'v9z:2x2'"):
        devices_of("v9z:2x2")


@pytest.mark.parametrize("topology", ["h100:16", "v5e:4x4"])
def test_a_7b_step_fits_sixteen_devices(topology):
    found = large.estimate("7b", ex.Sharded(devices_of(topology)), 2048)
    assert found.fits
    assert found.state_bytes == pytest.approx(12 * 6.74e9 / 16, rel=0.01)
    assert found.temporary_bytes <= 6e9
    if topology.startswith("h100"):  # Weights move, and activations stay.
        assert set(found.collectives) == {"all-gather", "reduce-scatter", "all-reduce"}


def bytes_of_a_qlora_step(base):
    model = nn.add_lora(nn.quantize(base, "*_proj", bits=4), "*.q_proj", "*.v_proj")
    given = model, optax.adamw(1e-4), type(base).loss, jnp.zeros((1, 2048), jnp.int32)
    found = ex.estimate(*given, spread_over(H100), autocast=jnp.bfloat16)
    return found.state_bytes + found.temporary_bytes


def test_a_7b_qlora_step_fits_12_gb_even_without_remat():
    assert bytes_of_a_qlora_step(ex.cast(ex.models.Llama(), jnp.bfloat16)) <= 12e9


@pytest.mark.slow
def test_a_converted_7b_qlora_step_fits_12_gb(tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.Olmo2Config(vocab_size=100352).save_pretrained(tmp_path)
    base = ex.models.from_config(tmp_path, dtype=jnp.bfloat16, remat=True)
    assert sum(x.size for x in ex.params(base).values()) > 7e9
    assert bytes_of_a_qlora_step(base) <= 12e9
