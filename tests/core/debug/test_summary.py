import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from tests.support import layer_rows


def described(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize("remat", [False, True])
def test_each_block_of_a_stack_has_its_own_shape_and_flops_and_nothing_is_allocated(remat):
    wide = 10**6
    blocks = (nn.Sequential(nn.Linear(4, wide), nn.Dropout(), nn.Linear(wide, 4)) for _ in range(3))
    model = nn.Sequential({"blocks": nn.Stack(blocks, remat=remat), "head": nn.LazyLinear(2)})
    before = len(jax.live_arrays())
    rows = layer_rows(ex.summary(model, described(wide, 4)))
    assert len(jax.live_arrays()) <= before
    product = 2 * wide * 4 * wide
    for index in range(3):
        assert rows[f"blocks.{index}.0"] == ("Linear", f"({wide}, {wide})", product)
        assert rows[f"blocks.{index}"] == ("Sequential", f"({wide}, 4)", 2 * product)
    assert rows["head"] == ("Linear", f"({wide}, 2)", 2 * wide * 4 * 2)
    assert rows["(model)"][2] == 6 * product + 2 * wide * 4 * 2


@pytest.mark.parametrize(
    ("layer", "shape", "multiplications"),
    [
        (nn.Conv2d(4, 6, 3, stride=2, groups=2), (2, 4, 9, 9), 2 * 6 * 4 * 4 * 2 * 9),
        (nn.Conv2d(4, 4, 3, groups=4, channels_last=True), (2, 5, 5, 4), 2 * 4 * 3 * 3 * 9),
        (nn.ConvTranspose1d(4, 6, 3, stride=2), (2, 4, 5), 2 * 5 * 4 * 6 * 3),
        (nn.LSTM(3, 5), (7, 2, 3), 7 * 2 * 4 * 5 * (3 + 5)),
        (nn.Linear(512, 2048), (3, 512), 3 * 512 * 2048),
        (
            nn.TransformerEncoderLayer(8, 2, 16),
            (1024, 1, 8),
            1024 * (4 * 8 * 8 + 2 * 8 * 16) + 2 * 1024 * 1024 * 8,
        ),
    ],
    ids=["grouped", "depthwise", "transposed", "lstm", "few rows", "attention"],
)
def test_flops_are_those_of_the_formula_whatever_kernel_would_run(layer, shape, multiplications):
    assert layer_rows(ex.summary(layer, described(*shape)))["(model)"][2] == 2 * multiplications


class Repeats(ex.Module):
    twice: nn.Linear
    looped: nn.Linear
    unused: nn.Linear

    def __call__(self, x, *, turns):
        x = self.twice(self.twice(x)[:1])
        x = ex.scan(lambda x, _: (self.looped(x), None), x, length=turns)[0]
        return x, x[0]


def test_every_call_and_every_turn_of_a_loop_counts():
    model = Repeats(*(nn.Linear(3, 3) for _ in range(3)))
    assert layer_rows(ex.summary(model, np.ones((2, 3)), turns=5)) == {
        "twice": ("Linear", "(2, 3) or (1, 3) in 2 calls", 3 * 18),
        "looped": ("Linear", "(1, 3)", 5 * 18),
        "(model)": ("Repeats", "(1, 3), (3,)", 8 * 18),
    }


def test_an_example_that_does_not_fit_is_refused():
    with pytest.raises(ex.ShapeError, match=r"1 \(Linear\) takes 3 input features"):
        ex.summary(nn.Stack(nn.Linear(3, 4) for _ in range(2)), np.ones(3))
    with pytest.raises(ex.ConfigError, match="ModuleList has no __call__"):
        ex.summary(nn.ModuleList([nn.ReLU()]), np.ones(3))


def test_a_notebook_shows_a_tree_with_shapes_or_else_the_repr(monkeypatch):
    treescope = pytest.importorskip("treescope")
    model = nn.Sequential({"a": nn.Linear(3, 5), "b": nn.Sequential(nn.LazyLinear(2))})
    model = ex.freeze(model, "a.bias")
    with treescope.using_expansion_strategy(max_height=None):
        text = treescope.render_to_text({"model": model})
    assert re.search(r"a=Linear\(.*weight=.*\[5,3\].*bias=frozen .*b=Sequential", text, re.DOTALL)
    assert "<treescope-container" in model._repr_mimebundle_(include=None)["text/html"]
    monkeypatch.setitem(sys.modules, "treescope", None)
    assert model._repr_mimebundle_() == {}
