"""Each check catches a module that is broken in the way it looks for."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import Array

import embrax as ex
from embrax import nn
from embrax.core.node import leaves
from embrax.testing import CHECKS, check_module, transforms

X = np.random.default_rng(0).standard_normal((2, 3))


class Scale(ex.Module):
    """Passes every check. Each subclass adds one fault."""

    weight: Array = ex.param()

    def __init__(self, device=None, dtype=None):
        self.weight = ex.lazy((3,), nn.init.ones(), dtype, device=device)

    def __call__(self, x):
        return jnp.sin(x * self.weight)


def calling(fn):
    class Broken(Scale):
        def __call__(self, x):
            return fn(self, x)

    return Broken


def holding(make_value):
    class Broken(Scale):
        extra: object

        def __init__(self):
            super().__init__()
            self.extra = make_value()

        def __call__(self, x):
            return x * self.weight * self.extra()

    return Broken


def with_slope(slope):
    """The sine, with the given derivative."""
    sine = jax.custom_jvp(lambda x: jnp.sin(x))
    sine.defjvps(lambda dx, _, x: dx * slope(x))
    return sine


@jax.custom_vjp
def reverse_only(x):
    return x


reverse_only.defvjp(lambda x: (x, None), lambda _, g: (g,))


@jax.custom_batching.custom_vmap
def mixes_lanes(x):
    return x


mixes_lanes.def_vmap(lambda size, batched, x: (x[::-1], True))


def clears_input(self, x):
    y = jnp.array(x) * self.weight
    if isinstance(x, np.ndarray):
        x[...] = 0
    return y


def caches_on_itself(self, x):
    vars(self)["last"] = x
    return x


def reads_raw_memory(self, x):
    return x.ravel("K").reshape(x.shape) if isinstance(x, np.ndarray) else x


def starts_a_scan_at_plain_zeros(self, x):
    return jax.lax.scan(lambda total, row: (total + row, None), np.zeros(3, x.dtype), x)[0]


def adds_the_device_index(self, x):
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return x + jax.lax.axis_index(axes) if axes else x


def pins_a_device(self, x):
    where = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices()[:1], ("only",)), jax.P())
    return jax.lax.with_sharding_constraint(x * self.weight, where)


class Counts:
    def __init__(self):
        self.calls = itertools.count(1)

    def __call__(self):
        return next(self.calls)


class ForgetsWhenCopied:
    factor = 1.0

    def __init__(self):
        self.factor = 2.0

    def __call__(self):
        return self.factor

    def __getstate__(self):
        return {}


class IgnoresOptions(Scale):
    def __init__(self, device=None, dtype=None):
        super().__init__()


class ChangesWithInplace(ex.Module):
    inplace: bool = False

    def __call__(self, x):
        return x + self.inplace


class NormalizesAxisOne(ex.Module):
    channels_last: bool = False

    def __call__(self, x):
        return x - x.mean(1, keepdims=True)


class CannotPrint(Scale):
    def __repr__(self):
        return f"CannotPrint({float(self.weight.sum())})"


class CannotDeepcopy(Scale):
    def __deepcopy__(self, memo):
        return jax.tree.map(jnp.zeros_like, self) if ex.is_initialized(self) else self


class GrowsAtInit(Scale):
    def init(self, rng, *inputs):
        return ex.replace(self, {"weight": jnp.ones((1, 3))})


def fails(name, make, *inputs, **options):
    with pytest.raises(AssertionError, match=f"failed the check '{name}'") as caught:
        check_module(make, *(inputs or [X]), only=[name], **options)
    return str(caught.value)


FAULTS = [
    ("forward", calling(lambda m, x: jnp.log(x)), "NaN"),
    ("forward", calling(lambda m, x: x @ x), "TypeError"),
    ("mutation", calling(clears_input), "altered an input"),
    ("mutation", calling(caches_on_itself), "altered the module"),
    ("mutation", holding(Counts), "second call"),
    ("mutation", calling(lambda m, x: jax.jit(jnp.sin, donate_argnums=0)(x)), "donated inputs[0]"),
    ("inplace", ChangesWithInplace, "inplace=True"),
    ("dtype_argument", IgnoresOptions, "though dtype=bfloat16 was given"),
    ("device_argument", IgnoresOptions, "weight is on"),
    ("lazy_shapes", GrowsAtInit, "float32[3] before init"),
    ("repr", CannotPrint, "lazy"),
    ("pickle", holding(lambda: lambda: 2.0), "local object"),
    ("pickle", holding(ForgetsWhenCopied), "another result"),
    ("deepcopy", CannotDeepcopy, "another result"),
    ("retrace", holding(lambda: lambda: 2.0), "trace again"),
    ("jit", calling(lambda m, x: x if x.sum() > 0 else -x), "TracerBoolConversionError"),
    ("jit", holding(Counts), "differs from the eager call"),
    ("dtypes", calling(lambda m, x: x * np.float32(2)), "float32 for bfloat16"),
    ("dtypes", calling(lambda m, x: x.astype(np.float32)), "float32 for float64"),
    ("dtypes", calling(lambda m, x: jnp.log(1 + 1e-7 * x) * 1e7), "float32 differs"),
    ("gradients", calling(lambda m, x: with_slope(lambda x: 1.001 * jnp.cos(x))(x)), "inputs[0]"),
    ("gradients", calling(lambda m, x: x * jax.lax.stop_gradient(m.weight)), "for weight"),
    ("gradients", calling(lambda m, x: jnp.where(x > 0, jnp.sqrt(x), 0)), "not finite"),
    ("gradients", calling(lambda m, x: x if m.training else jax.lax.stop_gradient(x)), "eval mode"),
    (
        "gradients",
        calling(lambda m, x: with_slope(jnp.ones_like)(jax.nn.relu(x - X) + 1)),
        "inputs[0]",
    ),
    ("frozen_gradients", calling(lambda m, x: x * leaves(m)[0].value), "though frozen"),
    ("forward_mode", calling(lambda m, x: reverse_only(x)), "custom_vjp"),
    ("forward_mode", calling(lambda m, x: with_slope(jnp.sin)(x)), "finite differences"),
    (
        "second_derivatives",
        calling(lambda m, x: with_slope(lambda x: jax.lax.stop_gradient(jnp.cos(x)))(x)),
        "finite differences",
    ),
    ("strides", calling(reads_raw_memory), "column-major"),
    ("vmap", calling(lambda m, x: mixes_lanes(x)), "separate calls"),
    ("pmap", calling(adds_the_device_index), "separate calls"),
    ("shard_map", calling(adds_the_device_index), "separate calls"),
    ("shard_map", calling(starts_a_scan_at_plain_zeros), "varying"),
    ("export", calling(lambda m, x: x / len(x)), "_DimExpr"),
    ("export", calling(lambda m, x: -x if x.shape[0] == 2 else x), "symbolic sizes differs"),
    ("device_move", calling(pins_a_device), "devices"),
]


@pytest.mark.parametrize(("name", "make", "cause"), FAULTS, ids=[f"{n}-{c}" for n, _, c in FAULTS])
def test_check_catches_its_fault(name, make, cause):
    assert cause in fails(name, make)


def test_every_check_is_shown_to_fail():
    below = {"reference", "train_eval", "channels_last", "donation", "accelerator"}
    assert {name for name, _, _ in FAULTS} | below == set(CHECKS)


def test_the_unbroken_module_passes():
    report = check_module(Scale, X, reference=lambda m, x: np.sin(x * m.weight), modes_differ=False)
    assert set(report.skipped) <= {"inplace", "channels_last", "accelerator"}


def test_gradient_that_is_wrong_only_at_the_given_smooth_point_is_caught():
    make = calling(lambda m, x: jnp.where(x == 0, 0, jnp.sin(x)))
    assert "finite differences" in fails("gradients", make, np.zeros(3))


def test_reference_sees_a_weight_that_starts_at_one():
    assert "differs from the reference" in fails(
        "reference", Scale, reference=lambda m, x: np.sin(x)
    )


def test_reference_must_hold_in_eval_mode_too():
    make = calling(lambda m, x: x if m.training else -x)
    assert "eval mode" in fails("reference", make, reference=lambda m, x: x)


def test_reference_of_another_shape_is_not_broadcast():
    make = calling(lambda m, x: jnp.zeros((2, 1)))
    assert "shape (2, 1), not (2,)" in fails("reference", make, reference=lambda m, x: np.zeros(2))


def test_claim_about_modes_is_checked_both_ways():
    assert "the same output" in fails("train_eval", Scale, modes_differ=True)
    make = calling(lambda m, x: x + m.training)
    assert "different outputs" in fails("train_eval", make, modes_differ=False)


def test_ignored_channels_last_is_caught():
    assert "layouts" in fails("channels_last", NormalizesAxisOne, np.stack([X, 2 * X]))


def test_result_that_changes_under_donation_is_caught():
    # XLA makes donation invisible, so what can differ is the new trace that it takes.
    assert "donation changes" in fails("donation", holding(Counts))


def test_result_that_depends_on_the_device_is_caught(monkeypatch):
    stand_in = jax.local_devices()[-1]
    monkeypatch.setattr(transforms, "accelerator", lambda: stand_in)
    assert check_module(Scale, X, only=["accelerator"]).passed == ("accelerator",)
    make = calling(lambda m, x: x + (jax.config.jax_default_device == stand_in))
    assert "differs from the CPU" in fails("accelerator", make)


def test_constructor_that_raises_is_reported():
    with pytest.raises(AssertionError, match=r"Linear failed the check 'init'.*in_features"):
        check_module(partial(nn.Linear, -1, 2), X)


def test_one_error_lists_every_check_that_failed():
    with pytest.raises(AssertionError, match=r"(?s)'pickle'.*'retrace'"):
        check_module(holding(lambda: lambda: 2.0), X, only=["pickle", "repr", "retrace"])
