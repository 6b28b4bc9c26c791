"""What a field holds is trained and saved, or is declared a constant, or is an error."""

import dataclasses
import functools
import pickle
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental import sparse

import embrax as ex
from embrax import nn
from tests.support import KEY, Weight, assert_close, new_state

X = jnp.array([1.0, 2.0])


class Unmarked(ex.Module):
    item: Any
    size: int = 0


class Trained(ex.Module):
    item: Any = ex.param()


class Saved(ex.Module):
    item: Any = ex.buffer()


class Constant(ex.Module):
    item: Any = ex.skip()


@functools.partial(jax.tree_util.register_dataclass, data_fields=["w", "act"], meta_fields=["meta"])
@dataclasses.dataclass(eq=False)
class Layer:
    """A layer of some other library."""

    w: Any
    act: Any = jax.nn.relu
    meta: Any = None

    def __call__(self, x):
        return self.act(self.w * x)


class Scale(ex.Module):
    factor: float

    def __call__(self, x):
        return self.factor * x


class Opaque:
    def __init__(self, w):
        self.w = w

    def __call__(self, x):
        return self.w * x


def closure_over(layer):
    return lambda x: layer(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Unmarked(X),
        lambda: Unmarked(jnp.ones(())),
        lambda: Unmarked({"a": [np.ones(2)]}),
        lambda: jax.jit(Unmarked)(X),
        lambda: ex.replace(Unmarked(None), {"item": X}),
        lambda: Unmarked(Layer(X)),
        lambda: Unmarked(Opaque(X)),
        lambda: Unmarked(sparse.BCOO.fromdense(jnp.eye(2))),
        lambda: Unmarked(scipy.sparse.eye(2)),
        lambda: nn.Sequential(Layer(X)),
        lambda: nn.Sequential(Layer(KEY)),
        lambda: nn.ModuleList([Opaque(X)]),
        lambda: nn.ModuleList([{"params": {"w": X}}]),
        lambda: nn.Sequential(closure_over(Layer(X))),
        lambda: nn.Sequential(functools.partial(max, {"params": {"w": X}})),
    ],
)
def test_arrays_that_would_never_be_trained_or_saved_are_refused(make):
    with pytest.raises(ex.ConfigError, match=r"ex\.param\(\).*ex\.buffer\(\).*ex\.skip\(\)"):
        make()


@pytest.mark.parametrize("item", [Opaque(X), Layer(X, Opaque(X)), Layer(X, meta=Opaque(X))])
def test_arrays_that_jax_cannot_see_are_refused_by_field(item):
    with pytest.raises(ex.ConfigError, match=r"Trained\.item.*Opaque|Trained\.item.*cannot see"):
        Trained(item)


def test_constants_of_functions_and_numbers_given_as_arrays_need_no_mark():
    mean = jnp.array([3.0, 1.0])
    model = nn.Sequential(
        lambda x: x - mean,
        jax.jit(lambda x: x * mean),
        functools.partial(jnp.multiply, mean),
        Scale(jnp.float32(0.5)),
    )
    assert model(X).tolist() == [-9, 0.5]
    assert Constant(Opaque(X)).item(X).tolist() == [1, 4]


def test_a_pickle_with_an_unmarked_array_opens_and_can_be_edited():
    old = pickle.dumps(Constant(X), 0).replace(b"Constant", b"Unmarked")
    model = ex.replace(pickle.loads(old), {"size": 1})
    assert (model.item.tolist(), model.size, dict(ex.to_record(model))) == ([1, 2], 1, {})


def test_a_foreign_tree_is_edited_and_saved_by_path(tmp_path):
    model = Trained([Layer(X), abs, Layer(2 * X)])
    assert list(ex.params(model)) == ["item.0.w", "item.2.w"]

    def loss(model):
        return functools.reduce(lambda x, layer: layer(x), model.item[::2], X).sum()

    grads = jax.jit(jax.grad(loss))(ex.freeze(model, "item.0"))
    assert (grads.item[0].w.tolist(), grads.item[2].w.tolist()) == ([0, 0], [1, 4])
    assert ex.cast(model, jnp.bfloat16).item[2].w.dtype == jnp.bfloat16
    assert loss(ex.tie(model, "item.2.w", to="item.0.w")) == 1 + 8
    other = ex.replace(model, {"item.2.w": -X, "item.2.act": jnp.abs})
    assert loss(other) == 1 + 8
    ex.save(model, tmp_path / "file")
    assert loss(ex.load(other, tmp_path / "file")) == 2 + 16
    again = pickle.loads(pickle.dumps(model))
    assert loss(again) == 18
    assert jax.tree.structure(again) == jax.tree.structure(model)


def test_a_sparse_parameter_saves_its_indices_and_trains_its_values(tmp_path):
    dense = jnp.array([[0.0, 3.0], [5.0, 0.0]])
    ex.save(Trained(sparse.BCOO.fromdense(dense)), tmp_path / "file")
    model = ex.load(Trained(sparse.BCOO.fromdense(jnp.eye(2))), tmp_path / "file")
    assert_close(model.item.todense(), dense)
    assert_close(dict(ex.grad(lambda m: (m.item @ X).sum())(model)), {"item.0": X[::-1]})
    assert not ex.to_record(Constant(model.item))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["safetensors", "orbax"])
@pytest.mark.parametrize("kind", [sparse.BCOO, sparse.BCSR])
def test_sparse_matrices_train_as_masked_dense_ones_across_a_checkpoint(kind, format, tmp_path):
    dense = jnp.eye(4) + 2 * jnp.eye(4)[::-1]
    x = np.arange(32, dtype=np.float32).reshape(8, 4) / 32

    def error(first, second, third, x):
        return ((third @ (second @ (first @ x.T))) ** 2).mean() / 100

    def loss_fn(model, x):
        return error(*(layer.item for layer in model), x)

    model = nn.ModuleList([cls(kind.fromdense(dense)) for cls in (Trained, Saved, Constant)])
    options = {"checkpoint_dir": tmp_path, "checkpoint_format": format, "progress": False}
    for epochs, strategy in [(1, None), (2, ex.Sharded(4))]:
        result = ex.fit(new_state(model), loss_fn, [x], epochs, strategy=strategy, **options)
    expected = dense
    for _ in range(2):
        expected -= 0.1 * (dense != 0) * jax.grad(error)(expected, dense, dense, x)
    assert_close([layer.item.todense() for layer in result.state.model], [expected, dense, dense])


@pytest.mark.parametrize("holder", [Trained, Saved])
def test_a_scipy_matrix_is_refused_by_field(holder):
    with pytest.raises(ex.ConfigError, match=rf"{holder.__name__}\.item.*csr_matrix"):
        holder(scipy.sparse.csr_matrix(np.eye(2)))


def test_a_foreign_layer_that_changes_itself_must_say_so():
    def double(model, keeps):
        layer = model.item
        layer.w = 2 * layer.w
        if keeps:
            ex.update_buffer(model, "item", layer)

    assert ex.apply(Saved(Layer(X)), True, method=double)[1].item.w.tolist() == [2, 4]
    with pytest.raises(ex.ConfigError, match=r"Saved\.item\.w was changed in place"):
        ex.apply(Saved(Layer(X)), False, method=double)


def test_a_foreign_layer_may_keep_a_key(tmp_path):
    def draw(model):
        ex.update_buffer(model, "item", Layer(jax.random.fold_in(model.item.w, 1)))

    ex.save(ex.apply(Saved(Layer(KEY)), method=draw)[1], tmp_path / "file")
    assert ex.load(Saved(Layer(KEY)), tmp_path / "file").item.w == jax.random.fold_in(KEY, 1)


def test_a_foreign_layer_at_two_places_is_refused():
    with pytest.raises(ex.ConfigError, match=r"both w\.0 and w\.1.*ex\.tie"):
        Trained(Layer([Layer(X)] * 2))


FROZEN = ex.freeze(nn.Sequential(Weight(X)))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    "loss",
    [
        lambda w: ex.replace(FROZEN, {"0.w": w})(X),
        lambda w: ex.map_params(FROZEN, lambda _, x: x + w)(X),
        lambda w: ex.replace(ex.freeze(Trained([X])), {"item": [w]}).item[0],
        lambda w: ex.replace(Saved(X), {"item": w}).item,
        lambda w: ex.replace(Constant(X), {"item": w}).item,
        lambda w: Scale(w[0])(X),
    ],
)
def test_a_gradient_that_would_silently_be_zero_is_refused(loss, wrap):
    assert jnp.isfinite(wrap(loss)(X)).all()
    with pytest.raises(ex.ConfigError, match="stop_gradient"):
        jax.grad(wrap(lambda w: loss(w).sum()))(X)


def test_edits_that_lose_no_gradient_pass():
    def loss(model):
        model = ex.map_params(ex.replace(model, ex.params(model)), lambda _, x: 2 * x)
        return (output := model(X)).sum(), ex.replace(Saved(X), {"item": output})

    model = ex.freeze(nn.Sequential(Weight(X), Weight(X)), "0")
    grads, saved = jax.jit(jax.grad(loss, has_aux=True))(model)
    assert (grads[0].w.tolist(), grads[1].w.tolist()) == ([0, 0], [4, 16])
    assert saved.item.tolist() == [4, 32]


class Plain:
    gain = 1


class Slotted:
    __slots__ = ("gain",)

    def __init__(self):
        self.gain = 1


class Hiding:
    def __init__(self):
        self._gain = 1

    gain = property(lambda self: self._gain, lambda self, x: setattr(self, "_gain", x))


@dataclasses.dataclass(unsafe_hash=True)
class Settings:
    gain: int = 1


@dataclasses.dataclass(frozen=True)
class Box:
    inside: Any


@pytest.mark.parametrize(
    "make", [Plain, Slotted, Hiding, Settings, lambda: type("C", (Plain,), {})]
)
@pytest.mark.parametrize(
    ("hold", "take"),
    [
        (lambda x: x, lambda x: x),
        (lambda x: {"a": [x]}, lambda x: x["a"][0]),
        (Box, lambda x: x.inside),
        (lambda x: Opaque({"a": [x]}), lambda x: x.w["a"][0]),
    ],
)
def test_a_module_keeps_the_settings_that_it_was_built_with(make, hold, take):
    def gain(model):
        return take(model.item).gain

    config, compiled = make(), jax.jit(gain)
    model = Unmarked(held := hold(config))
    assert compiled(model) == 1
    config.gain = 2
    assert (gain(model), compiled(model), compiled(Unmarked(held))) == (1, 1, 2)
    assert config.gain == 2


def test_a_hook_may_collect_and_a_module_s_copy_of_a_config_may_not_change():
    hook = Opaque([])
    model = Unmarked(hook)
    for item in range(3):
        model.item.w.append(item)
    assert hook.w == [0, 1, 2]
    model = Unmarked(Plain())
    model.item.gain += 1
    model.item.gain += 1
    with pytest.raises(ex.ConfigError, match="changed in place"):
        model.item.gain += 1
