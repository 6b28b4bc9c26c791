import enum
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from tests.records.support import arrays_of, assert_holds, net, net_arrays, tied

T = TypeVar("T")
KEY, OTHER = jax.random.key(0), jax.random.key(1)


def matrix():
    return ex.lazy((20, 20), nn.init.uniform())


class Basic(ex.Module):
    weight: jax.Array = ex.param(default_factory=matrix)


class Twin(ex.Module):
    weight: jax.Array = ex.param(default_factory=matrix)


class Composed(ex.Module):
    basic: Basic
    pair: tuple[Basic, Basic]
    weight: jax.Array = ex.param(default_factory=matrix)


class Box(ex.Module, Generic[T]):
    item: T


class OtherBox(ex.Module):
    item: Basic | Twin | Box


def composed():
    return Composed(Basic(), (Basic(), Basic()))


@pytest.fixture(params=["record", "file"])
def transfer(request, tmp_path):
    def through_file(source, target, **options):
        ex.save(source, tmp_path / "model.safetensors")
        return ex.load(target, tmp_path / "model.safetensors", **options)

    def through_record(source, target, **options):
        return ex.load_record(target, ex.to_record(source), **options)

    return through_file if request.param == "file" else through_record


@pytest.mark.parametrize(
    "make",
    [
        Basic,
        composed,
        lambda: Box([Basic(), composed()]),
        lambda: Box({"b": Basic(), "a": (Basic(), [Twin()])}),
        lambda: Box[Basic](Basic()),
        lambda: OtherBox(Twin()),
        lambda: OtherBox(Box(OtherBox(Basic()))),
    ],
    ids=["basic", "nested", "list", "dict", "generic", "variant", "nested variant"],
)
def test_models_are_equal_after_one_loads_the_other(make, transfer):
    source, target = make().init(KEY), make().init(OTHER)
    before = {name: np.array(value) for name, value in arrays_of(target).items()}
    assert not np.array_equal(jax.tree.leaves(source)[0], jax.tree.leaves(target)[0])
    loaded = transfer(source, target)
    assert_holds(loaded, arrays_of(source))
    assert jax.tree.structure(loaded) == jax.tree.structure(target)
    assert_holds(target, before)


@pytest.mark.parametrize(
    ("saved", "wanted", "message"),
    [
        (Basic, Twin, "item is Twin in the model, Basic in the record"),
        (lambda: Box(Basic()), lambda: Box(Twin()), r"item\.item is Twin .* Basic"),
        (lambda: Box(Basic()), lambda: OtherBox(Basic()), "item is OtherBox .* Box"),
    ],
)
def test_one_variant_refuses_the_record_of_another(saved, wanted, message, transfer):
    source = OtherBox(saved()).init(KEY)
    with pytest.raises(ex.RecordError, match=message):
        transfer(source, OtherBox(wanted()))
    assert_holds(transfer(source, OtherBox(wanted()), check_types=False), arrays_of(source))


def test_classes_are_checked_through_prefix_and_rename(transfer):
    source = Box({"old": Basic()}).init(KEY)
    options = {"prefix": "item.", "rename": {"^old": "item"}}
    assert ex.is_initialized(transfer(source, Box(Basic()), **options))
    with pytest.raises(ex.RecordError, match="item is Twin"):
        transfer(source, Box(Twin()), **options)


def test_containers_take_each_others_records(transfer):
    source = Box(nn.ModuleList([Basic(), Basic()])).init(KEY)
    assert_holds(transfer(source, Box(nn.Stack([Basic(), Basic()]))), arrays_of(source))


def test_a_data_parallel_wrapper_leaves_no_trace(transfer):
    source = Box(ex.DataParallel(Basic())).init(KEY)
    assert_holds(transfer(source, Box(Basic())), arrays_of(source))


def test_the_root_class_may_differ(transfer):
    source = Basic().init(KEY)
    assert_holds(transfer(source, Twin()), {"weight": source.weight})
    outer = Box(Basic()).init(KEY)
    assert_holds(transfer(outer, Twin(), prefix="item."), {"weight": outer.item.weight})


class Mode(enum.Enum):
    FAST = 1
    SLOW = 2


class Settings(ex.Module):
    rate: float
    name: str
    mode: Mode
    indices: jax.Array
    table: jax.Array = ex.skip()
    cache: jax.Array = ex.skip()
    weight: jax.Array = ex.param(default_factory=matrix)


def test_settings_and_constants_stay_with_the_target(transfer):
    source = Settings(0.1, "a", Mode.FAST, np.array([1]), np.ones(2), np.ones(3)).init(KEY)
    target = Settings(0.2, "b", Mode.SLOW, np.array([2]), np.zeros(2), np.zeros(3)).eval()
    assert list(ex.to_record(source)) == ["weight"]
    loaded = transfer(source, target)
    assert (loaded.rate, loaded.name, loaded.mode, loaded.training) == (0.2, "b", Mode.SLOW, False)
    assert [x.tolist() for x in (loaded.table, loaded.indices, loaded.cache)] == [
        [0, 0],
        [2],
        [0] * 3,
    ]
    np.testing.assert_array_equal(loaded.weight, source.weight)


def test_loading_a_lazy_model_runs_no_initialiser(transfer):
    def explode(key, shape, dtype):
        raise AssertionError("an initialiser ran")

    source = Basic().init(KEY)
    assert_holds(transfer(source, Basic(ex.lazy((20, 20), explode))), {"weight": source.weight})


def test_frozen_flags_belong_to_the_target(transfer):
    def gradients(model):
        return ex.grad(lambda m: m.weight[0, 0] + m.basic.weight[0, 0])(model)

    source = composed().init(KEY)
    assert gradients(transfer(ex.freeze(source), composed()))["basic.weight"][0, 0] == 1
    loaded = transfer(source, ex.freeze(composed(), "basic"))
    assert "basic.weight" not in gradients(loaded)
    assert gradients(ex.unfreeze(loaded))["basic.weight"][0, 0] == 1


def test_fields_load_by_name_not_by_order(transfer):
    class Forward(ex.Module):
        a: jax.Array = ex.param()
        b: jax.Array = ex.param()

    class Backward(ex.Module):
        b: jax.Array = ex.param()
        a: jax.Array = ex.param()

    loaded = transfer(Forward(np.ones(2), np.full(2, 2.0)), Backward(np.zeros(2), np.zeros(2)))
    assert_holds(loaded, {"a": [1, 1], "b": [2, 2]})


def test_record_has_pytorch_keys_order_and_counter():
    record = ex.to_record(ex.load_record(net(), net_arrays()))
    assert list(record) == list(net_arrays())
    counter = record["norm.num_batches_tracked"]
    assert (counter.dtype, counter.shape, int(counter)) == (np.int64, (), 7)
    assert record.classes == {
        "": "Sequential",
        "body": "Linear",
        "norm": "BatchNorm1d",
        "head": "Linear",
    }


def test_record_is_a_pytree_that_keeps_its_classes():
    record = ex.to_record(Box(Basic()).init(KEY))
    doubled = jax.tree.map(lambda x: 2 * np.asarray(x), record)
    assert doubled.classes == record.classes
    np.testing.assert_array_equal(doubled["item.weight"], 2 * np.asarray(record["item.weight"]))


def test_a_lazy_model_has_no_record():
    with pytest.raises(ex.ConfigError, match=r"body\.weight of Sequential has no values"):
        ex.to_record(net())


@pytest.mark.parametrize("names", [["embed"], ["head"], ["embed", "head"]])
def test_tied_weight_loads_under_either_name_or_both(names):
    weight = np.array([[1, 2], [3, 4], [5, np.nan]], np.float32)
    loaded = ex.load_record(tied(), {f"{name}.weight": weight.copy() for name in names})
    assert len(jax.tree.leaves(loaded)) == 1
    np.testing.assert_array_equal(loaded["head"].weight, weight)
    assert list(ex.to_record(loaded)) == ["embed.weight", "head.weight"]


def test_unequal_values_for_a_tie_are_refused(tmp_path):
    arrays = {"embed.weight": np.zeros((3, 2)), "head.weight": np.eye(3, 2)}
    ex.save(arrays, tmp_path / "file")
    with pytest.raises(
        ex.RecordError, match=r"different values for embed\.weight and head\.weight"
    ):
        ex.load(tied(), tmp_path / "file")
    chosen = ex.load(tied(), tmp_path / "file", ignore=["embed"])
    assert_holds(chosen, {"embed.weight": np.eye(3, 2)})


def test_an_unsized_layer_takes_its_size_from_the_record(transfer):
    source = Box(nn.Linear(5, 2)).init(KEY)
    loaded = transfer(source, Box(nn.LazyLinear(2)))
    assert type(loaded.item) is nn.Linear
    assert_holds(loaded, arrays_of(source))


def test_records_move_under_jit():
    source = ex.load_record(net(), net_arrays())
    target = jax.tree.map(np.zeros_like, source)
    assert_holds(
        jax.jit(lambda a, b: ex.load_record(b, ex.to_record(a)))(source, target), net_arrays()
    )


def test_loaded_arrays_do_not_share_the_callers_memory():
    arrays = net_arrays()
    loaded = ex.load_record(net(), arrays)
    for value in arrays.values():
        value[...] = 0
    assert_holds(loaded, net_arrays())


def test_loaded_arrays_can_be_donated():
    loaded = ex.load_record(Basic(), {"weight": np.ones((20, 20))})
    double = jax.jit(lambda model: jax.tree.map(lambda x: 2 * x, model), donate_argnums=0)
    assert jnp.all(double(loaded).weight == 2)
