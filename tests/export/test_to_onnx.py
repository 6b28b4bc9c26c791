"""The inputs and outputs of a file, and what happens where none can be written."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import embrax as ex
from embrax import nn
from embrax.export import file
from tests.export.models import as_if_trained, assert_matches, normal, session_of
from tests.support import KEY, Weight


class Calls(ex.Module):
    fn: object

    def __call__(self, x):
        return self.fn(x)


class Scorer(ex.Module):
    table: nn.Embedding

    def __call__(self, ids, extras, flip=False, *, gain=None):
        scores = self.table(ids).sum(1) * gain + extras["bias"]
        return {"scores": -scores if flip else scores, "ids": ids[:, 0], "parts": (gain, None)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def net(*layers):
    return nn.Sequential(nn.Linear(4, 600), *layers).init(KEY)


def shapes(values):
    return {x.name: x.shape for x in values}


@pytest.mark.filterwarnings("error::UserWarning")
def test_inputs_are_named_after_parameters_and_outputs_after_keys(path):
    model, gain = Scorer(nn.Embedding(9, 3)).init(KEY), np.float32(2)
    example = np.zeros((2, 4), np.int64), {"bias": normal(3)}, True
    ex.to_onnx(model, path, *example, dynamic={"ids": {-1: "length"}}, kwargs={"gain": gain})
    session = session_of(path)
    assert shapes(session.get_inputs()) == {
        "ids": ["batch", "length"],
        "extras.bias": [3],
        "gain": [],
    }
    assert shapes(session.get_outputs()) == {
        "output.ids": ["batch"],
        "parts.0": [],
        "scores": ["batch", 3],
    }
    ids = np.array([[1, 8], [2, 9], [3, 2**32 + 1]])
    feed = {"ids": ids, "extras.bias": np.ones(3, np.float32), "gain": np.array(5, np.float32)}
    (scores,) = session.run(["scores"], feed)
    assert_matches([scores[0]], [-5 * np.asarray(model.table.weight)[[1, 8]].sum(0) - 1])
    assert np.isnan(scores[1:]).all()


@pytest.mark.parametrize(
    ("dynamic", "shape"),
    [
        (None, [6, "batch", 3]),
        ({0: "steps"}, ["steps", "batch", 3]),
        ({"input": {0: "2*pairs", 1: None}}, ["2*pairs", 2, 3]),
        ([{0: "batch"}], ["batch", 2, 3]),
    ],
)
def test_dynamic_frees_and_fixes_axes_of_a_layer_with_time_first(dynamic, shape, path):
    ex.to_onnx(nn.RNN(3, 2).init(KEY), path, normal(6, 2, 3), dynamic=dynamic)
    assert shapes(session_of(path).get_inputs()) == {"input": shape}


@pytest.mark.parametrize(
    ("example", "dynamic", "message"),
    [
        ((), None, "needs an example"),
        ((KEY,), None, "input is a random key"),
        ((normal(2, 4),), "length", "dynamic takes"),
        ((normal(2, 4),), {"input": [1]}, "dynamic takes"),
        ((normal(2, 4),), {"x": {1: "n"}}, r"names the input 'x', but there are \['input'\]"),
        ((normal(2, 4),), {2: "n"}, r"names the axis 2, but input has shape \(2, 4\)"),
        ((normal(2, 4),), {1: "n + 1"}, "a size is a name"),
        ((normal(2, 3, 4),), {0: "n", 1: "n"}, "Axis 1 of input is called n, but has size 3"),
        ((normal(2, 4),), {1: "n"}, r"not every size of input \(batch, n\). 0 \(Linear\) takes 4"),
    ],
)
def test_a_wrong_example_or_axis_is_refused(example, dynamic, message, path):
    with pytest.raises(ex.ConfigError, match=message):
        ex.to_onnx(net(), path, *example, dynamic=dynamic)


def test_an_error_of_the_example_itself_is_raised_as_it_is(path):
    with pytest.raises(ex.ShapeError, match=r"takes 4 input features, but got shape \(2, 5\)"):
        ex.to_onnx(net(), path, normal(2, 5))


REFUSED = {
    "operation": (Calls(jax.lax.lgamma), r"1 \(Calls\) uses JAX's operation lgamma"),
    "in a loop": (
        nn.Sequential(Calls(lambda x: jax.lax.map(lambda y: jnp.fft.fft(y).real, x))),
        r"1.0 \(Calls\) uses arrays of complex64",
    ),
    "random": (Calls(lambda x: x + jax.random.normal(KEY, x.shape)), r"1 \(Calls\) uses random"),
    "complex weight": (
        Weight(jnp.ones(600, jnp.complex64)),
        r"1 \(Weight\) uses arrays of complex",
    ),
    "random windows": (
        nn.Sequential(nn.Unflatten(1, (6, 10, 10)), nn.FractionalMaxPool2d(2, 4)),
        r"1.1 \(FractionalMaxPool2d\) uses random",
    ),
    "branch on the example's size": (
        Calls(lambda x: x[:, 0] if x.shape[0] == 2 else x),
        r"disagree for input \(2, 4\): its output has shape \(2, 600\), not \(2,\)",
    ),
    "branch on a size": (
        Calls(lambda x: -x if x.shape[0] == 3 else x),
        r"disagree for input \(3, 4\): its output has .* dynamic=\{0: None\}",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_failed_export_names_the_cause_and_leaves_the_old_file(name, path):
    path.write_bytes(b"old")
    with pytest.raises(ex.ConfigError, match=REFUSED[name][1]):
        ex.to_onnx(net(REFUSED[name][0]), path, normal(2, 4))
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_an_operator_that_the_runtime_lacks_names_its_layer(path, x64):
    model = nn.Sequential(nn.Tanh(), nn.Conv1d(2, 2, 1, dtype=np.float64)).init(KEY)
    with pytest.raises(ex.ConfigError, match=r"^1 \(Conv1d\) does not run in ONNX Runtime"):
        ex.to_onnx(model, path, np.ones((1, 2, 3)))


@pytest.mark.parametrize("package", ["onnx", "onnxruntime"])
def test_a_missing_extra_is_named(package, path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"needs {package}\. .* extra \[onnx\]"):
        ex.to_onnx(net(), path, normal(2, 4))


def test_a_large_model_s_weights_lie_beside_it_and_are_replaced_with_it(path, monkeypatch):
    monkeypatch.setattr(file, "LARGEST_FILE", 2000)
    foreign, x = path.with_name("model.onnx.0123abcd.data"), normal(2, 4)
    foreign.write_bytes(b"not ours")
    first, second = net(), as_if_trained(net(nn.LayerNorm(600)))
    ex.to_onnx(first, path, x)
    assert path.stat().st_size < 2000
    files = set(path.parent.iterdir())
    with pytest.raises(ex.ConfigError, match="disagree"):
        ex.to_onnx(net(REFUSED["branch on a size"][0]), path, x)
    assert set(path.parent.iterdir()) == files
    assert_matches(session_of(path).run(None, {"input": x}), [first(x)])
    ex.to_onnx(second, path, x)
    assert_matches(session_of(path).run(None, {"input": x}), [second(x)])
    assert set(path.parent.iterdir()) & files == {path, foreign}
    assert len(list(path.parent.iterdir())) == 3


NARROW = {
    "bfloat16": (lambda model: ex.cast(model, jnp.bfloat16), 0.55),
    "8 bits": (lambda model: nn.quantize(model, bits=8), 0.3),
    "4 bits": (lambda model: nn.quantize(model, bits=4), 0.2),
}


@pytest.mark.parametrize("name", NARROW)
def test_narrow_weights_stay_narrow_in_the_file(name, path):
    (narrow, share), x = NARROW[name], normal(3, 512)
    model = narrow(nn.Sequential(nn.Linear(512, 256)).init(KEY))
    ex.to_onnx(model, path, x[:1])
    assert path.stat().st_size < share * 4 * 512 * 256
    assert_matches(session_of(path).run(None, {"input": x}), [model(x)])


def test_a_tied_weight_is_stored_once(path):
    model = nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 50, bias=False))
    model = ex.tie(model, "1.weight", to="0.weight").init(KEY)
    ex.to_onnx(model, path, np.zeros((1, 3), np.int32))
    assert [x.name for x in onnx.load(path).graph.initializer if 50 in x.dims] == ["0.weight"]
