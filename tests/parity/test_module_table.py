"""Every class of the module table that PyTorch tests itself with."""

import inspect
import typing
from functools import partial

import jax
import numpy as np
import pytest
import torch
from scipy import stats

import embrax as ex
from embrax import nn
from tests.parity.table.running import compare
from tests.parity.table.samples import TABLE, build_ours, build_theirs, initialize, samples

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")
every_class = pytest.mark.parametrize("name", TABLE)

SEEDS = 100


def test_every_class_of_the_table_exists():
    assert [name for name in TABLE if not hasattr(nn, name)] == []
    assert len(TABLE) == 114


@every_class
def test_outputs_gradients_and_buffers_match(name, x64):
    compiled, failures, count = {}, [], 0
    for training in (True, False):
        for number, sample in samples(name, training):
            count += 1
            try:
                compare(name, sample, training, compiled)
            except Exception as error:
                label = f"sample {number} {sample.desc!r}, training={training}"
                error.add_note(f"{label}: {sample.constructor_input.args}")
                failures.append((label, error))
    assert count
    if failures:
        lines = [f"{label}: {error!r:.300}" for label, error in failures[:10]]
        summary = f"{len(failures)} of {count} samples differ:\n" + "\n".join(lines)
        raise AssertionError(summary) from failures[0][1]


def declared(function):
    """The parameters after `self`. Where they are `*args, **kwargs`, those of the overload."""
    if function is torch.nn.Module.__init__:
        return []
    parameters = list(inspect.signature(function).parameters.values())[1:]
    if any(x.kind is x.VAR_POSITIONAL for x in parameters) and typing.get_overloads(function):
        return declared(typing.get_overloads(function)[0])
    return parameters


def described(parameter):
    default = parameter.default
    return parameter.name, getattr(default, "__name__", default)


@every_class
@pytest.mark.parametrize("methods", [("__init__", "__init__"), ("__call__", "forward")], ids=min)
def test_arguments_have_the_same_names_order_and_defaults(name, methods):
    # A Lazy* layer is its plain class by the time it is called.
    layer = getattr(nn, name.removeprefix("Lazy") if methods[0] == "__call__" else name)
    ours = declared(getattr(layer, methods[0]))
    theirs = declared(getattr(TABLE[name].module_cls, methods[1]))
    known = {x.name for x in theirs}
    assert dict(map(described, theirs)) == dict(described(x) for x in ours if x.name in known)
    positional = [x.name for x in theirs if x.kind is not x.KEYWORD_ONLY]
    assert [x.name for x in ours if x.kind is not x.KEYWORD_ONLY][: len(positional)] == positional
    for extra in (x for x in ours if x.name not in known):
        assert extra.default is not extra.empty, extra
        assert extra.kind is extra.KEYWORD_ONLY or extra.name in ("device", "dtype"), extra


def assert_same_distribution(ours, theirs, key):
    """Both have a row for each seed."""
    if (theirs == theirs[0]).all():
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, err_msg=key)
        return
    ours, theirs = ours.ravel(), theirs.ravel()
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > 1e-6, key
    assert ours.std() == pytest.approx(theirs.std(), rel=5 / np.sqrt(ours.size)), key
    if np.abs(theirs).max() < 2.2 * theirs.std():  # A uniform draw shows its bound sharply.
        bound = pytest.approx(np.abs(theirs).max(), rel=15 / ours.size + 1e-6)
        assert np.abs(ours).max() == bound, key


@every_class
def test_initial_values_have_the_same_distribution(name, x64):
    by_keys = {}
    for _, sample in samples(name, training=True):
        by_keys[tuple(build_theirs(name, sample).state_dict())] = sample
    for keys, sample in by_keys.items():
        layer = build_ours(name, sample)
        seeds = range(SEEDS if ex.params(layer) else 1)
        ours = [ex.to_record(initialize(layer, jax.random.key(i), sample)) for i in seeds]
        theirs = [build_theirs(name, sample).state_dict() for _ in seeds]
        assert tuple(ours[0]) == keys
        for key in keys:
            draws = (np.stack([np.asarray(x[key]) for x in side]) for side in (ours, theirs))
            assert_same_distribution(*draws, key)


@pytest.mark.parametrize(
    ("name", "impostor", "complaint"),
    [
        ("Tanh", nn.Softsign, "the output"),
        ("Tanh", partial(nn.Sequential, jax.lax.stop_gradient, nn.Tanh()), "the gradient"),
        ("BatchNorm1d", partial(nn.BatchNorm1d, momentum=0.2), "the buffer"),
        ("BatchNorm1d", partial(nn.BatchNorm1d, affine=False), "keys differ"),
    ],
)
def test_comparison_notices_an_impostor(name, impostor, complaint, monkeypatch, x64):
    monkeypatch.setattr(nn, name, impostor)
    _, sample = samples(name, training=True)[0]
    with pytest.raises(AssertionError, match=complaint):
        compare(name, sample, True, {})


@pytest.mark.parametrize("draw", [lambda x: 1.1 * x, lambda x: x + 0.3, lambda x: x**3])
def test_comparison_notices_another_distribution(draw):
    ours, theirs = np.random.default_rng(0).uniform(-1, 1, (2, SEEDS, 8))
    assert_same_distribution(ours, theirs, "weight")
    with pytest.raises(AssertionError):
        assert_same_distribution(draw(ours), theirs, "weight")
