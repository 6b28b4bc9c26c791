"""Each layer, exported once with symbolic sizes, against the layer itself at several sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from embrax.nn import functional as F
from embrax.testing.export import free_axes
from embrax.testing.subject import Subject
from tests.export.models import assert_matches, normal, session_of, symbolic
from tests.nn.tables import CASES
from tests.support import KEY, assert_close


@pytest.mark.sampled
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_layer_runs_in_onnx_runtime(case, tmp_path):
    subject = Subject.create(case).cast(np.float32)
    subject = subject.having(model=subject.model.eval())
    example, free = {x: subject.values[x] for x in subject.arguments}, free_axes(subject)

    def call(model, *arrays):
        args, kwargs = subject.call_arguments(dict(zip(example, arrays, strict=True)))
        return model(*args, **kwargs)

    dynamic = [{i: free.get((name, i)) for i in range(x.ndim)} for name, x in example.items()]
    path = tmp_path / "layer.onnx"
    ex.to_onnx(subject.real_model, path, *example.values(), dynamic=dynamic, method=call)
    session = session_of(path)
    names = [input.name for input in session.get_inputs()]
    outputs = session.run(None, dict(zip(names, example.values(), strict=True)))
    assert_close(outputs, jax.tree.leaves(subject.result["output"]), 1e-4)


def resize(**settings):
    return lambda x: F.interpolate(x, **settings)


def unpooled(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape)


def attention(**settings):
    return lambda x: F.scaled_dot_product_attention(x, x, x, **settings)


# What these do depends on the image's size in more ways than one case of each layer shows.
OF_IMAGES = {
    "nearest-by-2": resize(scale_factor=2),
    "nearest-by-1.125": resize(scale_factor=1.125),
    "nearest-by-2.125": resize(scale_factor=2.125),
    "nearest-to-size": resize(size=(21, 6)),
    "nearest-exact-to-size": resize(size=(14, 3), mode="nearest-exact"),
    "bilinear-by-1.125": resize(scale_factor=1.125, mode="bilinear"),
    "bilinear-corners": resize(size=(1, 7), mode="bilinear", align_corners=True),
    "bicubic-by-half": resize(scale_factor=0.5, mode="bicubic"),
    "antialiased": resize(size=(2, 9), mode="bicubic", antialias=True),
    "antialiased-by-factor": resize(scale_factor=0.25, mode="bilinear", antialias=True),
    "area": resize(scale_factor=0.75, mode="area"),
    "back-to-size": lambda x: x + F.interpolate(F.avg_pool2d(x, 2), x.shape[2:], mode="bilinear"),
    "adaptive-average": lambda x: F.adaptive_avg_pool2d(x, (3, None)),
    "adaptive-maximum": lambda x: F.adaptive_max_pool2d(x, (5, 2), return_indices=True),
    "average-of-what-is-there": lambda x: F.avg_pool2d(x, 3, 2, 1, True, False),
    "dilated-maximum": lambda x: F.max_pool2d(x, 2, 3, 1, 2, True, return_indices=True),
    "unpool": unpooled,
    "unfold": lambda x: F.unfold(x, (3, 2), (1, 2), 1, (2, 1)),
    "reflect": lambda x: F.pad(x, (3, 1, -1, 2), "reflect"),
    "replicate": lambda x: F.pad(x, (9, -2, 0, 2), "replicate"),
    "circular": lambda x: F.pad(x, (4, 1, 2, -1), "circular"),
    "transposed": lambda x: F.conv_transpose2d(x, normal(2, 3, 3, 2), None, (2, 3), 1, 1, 2, 2),
    "window": attention(window=5),
    "fewer-queries": lambda x: F.scaled_dot_product_attention(x[:, :, ::2], x, x, is_causal=True),
    "pairwise": lambda x: F.grid_sample(x, jnp.moveaxis(x, 1, 3), align_corners=False),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", OF_IMAGES)
def test_a_function_follows_the_size_of_the_image(name, tmp_path):
    function, dynamic = jax.jit(OF_IMAGES[name]), {2: "height", 3: "width"}
    example, path = {"x": normal(2, 2, 8, 8)}, tmp_path / "function.onnx"
    exported = jax.export.export(function)(*symbolic(example, dynamic))
    ex.to_onnx(nn.Identity(), path, example["x"], dynamic=dynamic, method=lambda _, x: function(x))
    session = session_of(path)
    for x in (normal(1, 2, 4, 7), normal(3, 2, 18, 33)):
        wanted = jax.tree.leaves(function(x))
        assert_matches(jax.tree.leaves(exported.call(x)), wanted)
        assert_matches(session.run(None, {"x": x}), wanted)


def test_a_scale_factor_without_a_formula_is_refused():
    layer = nn.Upsample(scale_factor=0.29).init(KEY)
    with pytest.raises(ex.ShapeError, match=r"no formula gives int\(length \* 0.29\)"):
        jax.eval_shape(layer, *symbolic({"x": normal(1, 2, 100)}, {2: "length"}))
