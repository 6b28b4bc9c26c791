"""Each example asserts its own result."""

import runpy

import jax
import optax
import pytest

import embrax as ex
from tests.support import assert_close
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.slow
EXAMPLES = sorted(x for x in (ROOT / "examples").glob("*.py") if "Needs the " not in x.read_text())


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_the_example_reaches_its_result(example, tmp_path, monkeypatch):
    assert "\nassert " in example.read_text()
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example), run_name="__main__")


def test_the_private_recipe_takes_the_step_of_optax_s_dpsgd():
    (setup, _), *others = blocks(ROOT / "docs" / "recipes.md")
    (code,) = (code for code, _ in others if "def private_step" in code)
    exec(setup + code.partition("\ntrain = ")[0], recipe := {})
    state, batch = recipe["state"], (recipe["images"][:3], recipe["labels"][:3])

    each = [ex.grad(recipe["example_loss"])(state.model, row) for row in zip(*batch, strict=True)]
    grads = jax.tree.map(lambda *rows: jax.numpy.stack(rows), *each)
    dpsgd = optax.contrib.dpsgd(1.0, 1.0, 1.1, jax.random.fold_in(state.rng, 0))
    weights = dict(ex.trainable(state.model))
    updates, _ = dpsgd.update(grads, dpsgd.init(weights))
    found = ex.trainable(recipe["private_step"](state, batch)[0].model)
    assert_close(dict(found), optax.apply_updates(weights, updates))
