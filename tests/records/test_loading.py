import ast
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

import embrax as ex
from embrax import nn
from embrax.records import source
from tests.records.support import arrays_of, assert_holds, net, net_arrays, tied


def renamed(fn):
    return {fn(name): value for name, value in net_arrays().items()}


def error_of(model, arrays, **options):
    with pytest.raises(ex.RecordError) as caught:
        ex.load_record(model, arrays, **options)
    return str(caught.value)


@pytest.mark.parametrize("strict", [True, False])
def test_one_error_lists_missing_extra_and_misshapen_keys(strict):
    arrays = net_arrays() | {"extra": np.zeros(9), "body.bias": np.zeros(1)}
    del arrays["head.weight"]
    message = error_of(net(), arrays, strict=strict)
    assert re.search(r"missing +head\.weight", message)
    assert re.search(r"unexpected +extra", message)
    assert re.search(r"shape +body\.bias is \(3,\) in the model, \(1,\) in the record", message)


@pytest.mark.parametrize(
    ("change", "option"),
    [
        (lambda name: "module." + name, "prefix"),
        (lambda name: "a.b." + name, "prefix"),
        (lambda name: name.replace("head", "fc"), "rename"),
        (lambda name: name.removeprefix("head."), "rename"),
        (lambda name: name.replace("head.", "head.0."), "rename"),
        (lambda name: name.replace("norm.weight", "norm.gamma"), "rename"),
        (lambda name: name.replace("head.", "body.out."), "rename"),
    ],
)
def test_the_suggested_option_makes_the_record_fit(change, option):
    hints = re.findall(rf"pass {option}=(.*)\)$", error_of(net(), renamed(change)), re.MULTILINE)
    values = [ast.literal_eval(hint) for hint in hints]
    value = values[0] if option == "prefix" else {k: v for x in values for k, v in x.items()}
    assert_holds(ex.load_record(net(), renamed(change), **{option: value}), net_arrays())


def test_options_apply_in_the_order_prefix_rename_ignore_transpose():
    arrays = renamed(lambda name: "net." + name.replace("body", "first"))
    arrays |= {"net.first.weight": arrays["net.first.weight"].T, "net.first.mask": np.ones(1)}
    rename = {"^first": "second", "^second": "body"}
    options = {"prefix": "net.", "rename": rename, "ignore": ["body.mask"], "transpose": ["body"]}
    assert_holds(ex.load_record(net(), arrays, **options), net_arrays())


def test_keys_without_the_prefix_are_kept():
    arrays = renamed(lambda name: name if name.startswith("head") else "trunk." + name)
    assert_holds(ex.load_record(net(), arrays, prefix="trunk"), net_arrays())


def test_an_ignored_path_stays_as_it_was():
    model = ex.replace(net(), {"head": nn.Linear(3, 10)})
    loaded = ex.load_record(model, net_arrays(), ignore="head")
    assert repr(loaded.head.weight) == "lazy float32[10,3]"
    np.testing.assert_array_equal(loaded.body.weight, net_arrays()["body.weight"])


def test_a_partial_load_reports_what_it_left():
    arrays = {k: v for k, v in net_arrays().items() if k.startswith("body")} | {"extra": 1.0}
    with pytest.warns(UserWarning, match=r"(?s)missing +norm\.weight.*head\.bias.*extra") as caught:
        loaded = ex.load_record(net(), arrays, strict=False)
    assert caught[0].filename == __file__
    assert not isinstance(loaded.norm.num_batches_tracked, jax.Array)
    np.testing.assert_array_equal(loaded.init(jax.random.key(0)).body.bias, arrays["body.bias"])


def test_the_batch_counter_may_be_absent():
    arrays = net_arrays()
    del arrays["norm.num_batches_tracked"]
    assert_holds(ex.load_record(net(), arrays), arrays | {"norm.num_batches_tracked": 0})
    assert_holds(ex.load_record(ex.load_record(net(), net_arrays()), arrays), net_arrays())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"prefix": "net."}, ex.RecordError, "no key starts with 'net.'"),
        ({"rename": {"^fc": "head"}}, ex.RecordError, "matches no key"),
        ({"rename": {"^body": "head"}}, ex.RecordError, "body.weight and head.weight would both"),
        ({"rename": {"(": "x"}}, ex.ConfigError, "not a valid regex"),
        ({"rename": {"head": r"\2"}}, ex.ConfigError, "not a valid regex"),
        ({"rename": ["a"]}, ex.ConfigError, "dict of regex"),
        ({"ignore": ["haed"]}, ex.ConfigError, "nearest paths are: head"),
        ({"transpose": ["haed"]}, ex.ConfigError, "nearest paths are: head"),
        ({"transpose": True}, ex.ConfigError, "list of patterns"),
        ({"transpose": ["head"]}, ex.RecordError, "take it out of transpose"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        ex.load_record(net(), net_arrays(), **options)


def numbered(form, numbers):
    return {f"{form.format(n)}.weight": np.full((2, 2), float(n)) for n in numbers}


@pytest.mark.parametrize("form", ["fc{}", "layers.{}"])
def test_suggested_renames_keep_numbered_layers_in_order(form):
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(11)))
    arrays = dict(sorted(numbered(form, range(1, 12)).items()))
    rules = dict(re.findall(r'rename={r"(.*)": "(.*)"}', error_of(model, arrays)))
    loaded = ex.load_record(model, arrays, rename=rules)
    assert [float(layer.weight[0, 0]) for layer in loaded] == list(range(1, 12))


def test_no_rename_is_suggested_that_would_shuffle_layers():
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in "024"})
    message = error_of(model, numbered("{}", range(3)))
    assert re.search(r"unexpected +1\.weight", message)
    assert "rename" not in message


def test_only_matrices_are_transposed():
    with pytest.raises(ex.ConfigError, match=r"weight has shape \(2, 2, 2\)"):
        ex.load_record(
            nn.Conv1d(2, 2, 2, bias=False), {"weight": np.ones((2, 2, 2))}, transpose="*"
        )
    arrays = net_arrays() | {"head.weight": np.zeros((3, 2))}
    assert 'pass transpose=["head.weight"]' in error_of(net(), arrays)


def test_advice_to_transpose_names_the_square_matrices_too():
    model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.Linear(3, 3, bias=False))
    arrays = {"0.weight": np.ones((2, 3)), "1.weight": np.ones((3, 3))}
    assert re.search(r"square +1\.weight fits either way", error_of(model, arrays))
    assert "square" not in error_of(model, arrays, transpose="1")
    assert "square" not in error_of(model, arrays | {"0.weight": np.ones((2, 5))})
    assert ex.load_record(model, arrays, transpose="0")[0].weight.shape == (3, 2)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_loading_casts_to_the_models_dtypes(dtype):
    loaded = ex.load_record(ex.cast(net(), dtype), net_arrays(np.float64))
    assert_holds(loaded, net_arrays())
    assert loaded.body.weight.dtype == dtype
    assert loaded.norm.num_batches_tracked.dtype == jnp.float32


class Counts(ex.Module):
    value: jax.Array = ex.buffer()


@pytest.mark.parametrize(
    ("held", "given", "message"),
    [
        (np.float16, np.float32(1e5), "100000.0, which overflows float16"),
        (np.float16, np.int32(70000), "70000, which overflows float16"),
        (np.float16, jnp.bfloat16(1e5), "overflows float16"),
        (np.float32, np.float64(1e300), "overflows float32"),
        (np.int32, np.int64(2**40), "does not fit int32"),
        (np.uint8, np.int8(-1), "does not fit uint8"),
        (np.int32, np.float32(0.5), "does not fit int32"),
        (np.float32, np.complex64(1j), "complex64 in the record"),
        (np.float32, np.zeros((), jnp.float8_e4m3fn), "quantised"),
        (np.float32, "text", "cannot read"),
        (np.float32, None, "cannot read"),
    ],
)
def test_a_cast_that_loses_the_value_is_refused(held, given, message):
    assert message in error_of(Counts(np.zeros((), held)), {"value": given})


def test_integer_weights_are_not_taken_for_parameters():
    assert "quantised" in error_of(nn.Linear(1, 1, False), {"weight": np.ones((1, 1), np.int8)})


def test_casts_transposes_and_ties_work_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 32)
    weight = np.arange(6.0).reshape(3, 2)
    ex.save({"embed.weight": weight, "head.weight": weight.T}, tmp_path / "file")
    assert_holds(ex.load(tied(), tmp_path / "file", transpose="head"), {"embed.weight": weight})
    assert_holds(
        ex.load(tied(), tmp_path / "file", transpose="head", ignore="embed"),
        {"embed.weight": weight},
    )
    ex.save({"embed.weight": weight, "head.weight": np.minimum(weight, 4)}, tmp_path / "file")
    with pytest.raises(ex.RecordError, match="different values"):
        ex.load(tied(), tmp_path / "file")


@pytest.mark.parametrize("initialised", [False, True])
def test_tensors_go_to_the_targets_device_or_sharding(initialised):
    sharding = NamedSharding(Mesh(jax.devices(), ["x"]), P("x"))
    weight = np.arange(16.0).reshape(8, 2)
    elsewhere = jax.device_put(weight, jax.devices()[1])

    def load_onto(placement):
        model = nn.Linear(2, 8, bias=False)
        model = model.init(jax.random.key(0)) if initialised else model
        model = model if placement is None else ex.to_device(model, placement)
        loaded = ex.load_record(model, {"weight": elsewhere})
        assert_holds(loaded, {"weight": weight})
        return loaded.weight

    assert load_onto(sharding).sharding == sharding
    assert load_onto(jax.devices()[-1]).devices() == {jax.devices()[-1]}
    assert not load_onto(None).committed


def test_an_abstract_model_is_a_fair_target():
    abstract = jax.eval_shape(lambda: net().init(jax.random.key(0)))
    assert_holds(ex.load_record(abstract, net_arrays()), net_arrays())


def test_nested_mappings_get_dotted_names():
    loaded = ex.load_record(nn.Sequential(nn.Linear(1, 1)), {0: {"weight": [[2.0]], "bias": [3.0]}})
    assert_holds(loaded, {"0.weight": [[2]], "0.bias": [3]})


def test_swapped_arguments_are_explained():
    model = ex.load_record(net(), net_arrays())
    with pytest.raises(ex.ConfigError, match=r"ex\.to_record"):
        ex.load_record(net(), model)
    with pytest.raises(ex.ConfigError, match=r"ex\.load_record"):
        ex.load(net(), arrays_of(model))
    with pytest.raises(ex.ConfigError, match=r"takes an ex\.Module, but got str"):
        ex.load("file", model)
    with pytest.raises(ex.ConfigError, match="and then a path"):
        ex.save("file", model)
