import functools
import gc
import inspect
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy import stats

import embrax as ex
from embrax.interop.convert.schema import rule_arguments
from embrax.interop.runtime.table import RULES, Unsupported, find_rule, rule_name
from tests.parity.interop.own_samples import SAMPLES, own_calls
from tests.parity.interop.random_samples import DRAWS, random_call
from tests.parity.interop.replay import assert_match, call_rule, replay, run, to_numpy
from tests.parity.interop.torch_samples import ENTRIES, calls_of

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:torch", "ignore:.*(is deprecated|divides the total loss):UserWarning"
)
aten = torch.ops.aten
X = np.arange(12, dtype=np.float32).reshape(3, 4)
# Other tests add rules of their own.
BUILT_IN = sorted(key for key in RULES if key.startswith("aten."))


@pytest.fixture(scope="module", autouse=True)
def _rare_collections():
    """Walking PyTorch's samples and the traced graphs again and again is slow."""
    before = gc.get_threshold()
    gc.set_threshold(200_000)
    yield
    gc.set_threshold(*before)


def ints(*values):
    return np.array(values, np.int32)


def assert_all_match(calls):
    assert calls
    for start in range(0, len(calls), 16):
        assert_match(calls[start : start + 16])


@pytest.mark.parametrize("name", ENTRIES)
def test_values_and_gradients_match_on_pytorch_s_samples(name):
    assert_all_match(calls_of(name))


@pytest.mark.parametrize("name", SAMPLES)
def test_values_and_gradients_match_on_our_samples(name):
    assert_all_match(own_calls(name))


@pytest.mark.parametrize("name", DRAWS)
def test_draws_have_pytorch_s_distribution(name):
    call = random_call(name)
    expected = to_numpy(call.function(call.inputs[0].clone())[0])

    @jax.jit
    def draw(key, x):
        keys = iter(jax.random.split(key, 2))
        return replay(call.graph, [x], lambda: next(keys))[0]

    got = draw(jax.random.key(0), to_numpy(call.inputs[0]))
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    values = (np.asarray(x, np.float64).round(4).ravel() for x in (got, expected))
    assert stats.ks_2samp(*values, method="asymp").pvalue > 1e-3


def test_every_rule_is_compared_with_pytorch():
    calls = [call for name in ENTRIES for call in calls_of(name)]
    calls += [call for name in SAMPLES for call in own_calls(name)]
    calls += map(random_call, DRAWS)
    assert set(BUILT_IN) - {rule_name(x) for call in calls for x in call.operators} == set()


def tensor_overloads(key):
    """Those that a graph can hold: not TorchScript's own, nor those that write to `out`."""
    name = key.split(".")[1]
    for packet in (getattr(aten, x) for x in (name, f"{name}_") if hasattr(aten, x)):
        for operator in (getattr(packet, x) for x in packet.overloads()):
            is_plain = not any(x.is_out for x in operator._schema.arguments)
            is_known = torch._C._dispatch_has_kernel(operator.name())
            if is_plain and is_known and rule_name(str(operator)) == key:
                yield operator


def test_every_rule_takes_the_arguments_of_every_overload_that_it_covers():
    faults = []
    for key in BUILT_IN:
        for operator in tensor_overloads(key):
            args, kwargs = rule_arguments(operator, (), {}, lambda x: x)
            kwargs |= {"rng": None} if RULES[key].is_random else {}
            try:
                inspect.signature(RULES[key].function).bind(*args, **kwargs)
            except TypeError:
                faults.append(str(operator._schema))
    assert faults == []


def test_the_rules_load_without_torch():
    script = "import sys, embrax.interop.rules; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=100)


VIEWS = [
    (aten.slice.Tensor, 1, 1, 2**63 - 1, 2),
    (aten.select.int, 0, -1),
    (aten.narrow.default, 1, -3, 2),
    (aten.transpose.int, 0, 1),
    (aten.view.default, [2, -1]),
    (aten.expand.default, [2, -1, -1]),
    (aten.split.Tensor, 3, 1),
    (aten.chunk.default, 2),
    (aten.tensor_split.indices, [1, 2], 1),
    (aten.unbind.int, 1),
    (aten.diagonal.default, 1),
    (aten.unfold.default, 1, 3, 1),
    (aten.unflatten.int, 1, [2, -1]),
]


@pytest.mark.parametrize("view", VIEWS, ids=lambda view: str(view[0]))
def test_views_can_be_transposed(view):
    operator, *settings = view
    x = torch.tensor(X, requires_grad=True)
    parts = jax.tree.leaves(operator(x, *settings))
    (expected,) = torch.autograd.grad(parts, x, parts)

    def apply(x):
        return jax.tree.leaves(call_rule(operator, (x, *settings), {}, lambda x: x))

    (got,) = jax.jit(jax.linear_transpose(apply, X))([*map(to_numpy, parts)])
    np.testing.assert_array_equal(got, to_numpy(expected))


@pytest.mark.parametrize(
    "call",
    [
        (aten.index.Tensor, X, [ints(3)]),
        (aten.index.Tensor, X, [None, ints(-5)]),
        (aten.index_select.default, X, 0, ints(3)),
        (aten.index_select.default, X, 0, ints(-1)),
        (aten.gather.default, X, 1, ints([4], [-1], [9])),
        (aten.take.default, X, ints(12, -13)),
        (aten.take_along_dim.default, X, ints([4]), 1),
        (aten.select.int, X, 0, np.array(3)),
        (aten.select.int, X, 0, np.array(-4)),
        (aten.embedding.default, X, ints(3, -1)),
        (aten.embedding_bag.default, X, ints(0, 3), ints(0)),
        (aten.embedding_bag.default, X, ints(0, 3), ints(0), False, 2),
        (aten.masked_scatter.default, X, X >= 0, X[:0]),
    ],
    ids=lambda call: str(call[0]),
)
def test_reading_out_of_range_gives_nan(call):
    assert np.isnan(jax.tree.leaves(run(*call))[0]).all()


@pytest.mark.parametrize(
    "call",
    [
        (aten.index_put.default, X, [ints(2, 3)], X[0]),
        (aten.index_put.default, X, [ints(-4)], X[0], True),
        (aten.index_put.default, X, [X[:, 0] > 0], X),
        (aten.scatter.value, X, 1, ints([-1]), 1.0),
        (aten.scatter_add.default, X, 1, ints([4]), X),
        (aten.scatter_reduce.two, X, 1, ints([4]), X, "amax"),
        (aten.scatter_reduce.two, X, 1, ints([4]), X, "prod"),
        (aten.index_add.default, X, 0, ints(3), X[:1]),
        (aten.index_copy.default, X, 0, ints(3), X[:1]),
        (aten.index_fill.int_Scalar, X, 0, ints(3), 1.0),
        (aten.bincount.default, ints(0, 4), X[0, :2], 4),
    ],
    ids=lambda call: str(call[0]),
)
def test_writing_out_of_range_leaves_nan(call):
    assert np.isnan(run(*call)).any()


@pytest.mark.parametrize(
    "call",
    [
        (aten.select.int, X, 1, -2),
        (aten.narrow.default, X, 1, 1, 2),
        (aten.select_scatter.default, X, X[0], 0, 2),
        (aten.clamp.default, X, 2.5, 7),
        (aten.masked_fill.Scalar, X, X > 4, 2.5),
        (aten.full_like.default, X, 2.5),
        (aten.pow.Tensor_Scalar, X, 2),
        (aten.rsub.Scalar, X, 2.5, 3),
        (aten.hardtanh.default, X, 2, 5),
        (aten.leaky_relu.default, -X, 0.5),
        (aten.constant_pad_nd.default, X, [1, 1], 2.5),
        (aten.roll.default, X, [1], [1]),
    ],
    ids=lambda call: str(call[0]),
)
def test_a_scalar_may_be_traced(call):
    operator, *args = call
    expected = operator(*(torch.tensor(x) if isinstance(x, np.ndarray) else x for x in args))
    index = -2 if operator is aten.narrow.default else 1 if operator is aten.roll.default else -1
    args[index] = jax.tree.map(np.array, args[index])
    np.testing.assert_allclose(run(operator, *args), expected, 1e-6, strict=True)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ((aten.index.Tensor, X, [X > 0]), "depends on the mask"),
        ((aten.index_put.default, X, [X[:, 0] > 0, ints(1)], 1.0), "other indices"),
        ((aten.slice.Tensor, X, 0, 0, np.array(2)), "result's shape"),
        ((aten.arange.default, np.array(2)), "result's shape"),
        ((aten.topk.default, X, np.array(2)), "result's shape"),
        ((aten.one_hot.default, ints(1)), "num_classes"),
        ((aten.bincount.default, ints(1)), "minlength"),
        ((aten.repeat_interleave.Tensor, ints(1)), "output_size"),
        ((aten.mul.Tensor, ints(1), 2**31), "does not fit int32"),
        ((aten.bitwise_and.Scalar, ints(1), 2**32 - 1), "does not fit int32"),
        ((aten.randint.default, 2**40, [1]), "does not fit int32"),
        ((aten.view.dtype, X, torch.int64), "64-bit"),
        ((aten.embedding_bag.default, X, ints(0), ints(0), True), "scale_grad_by_freq"),
        ((aten.upsample_nearest1d.default, X[None], [5], 2.0), "do not give the size"),
        ((aten._grouped_mm.default, X, X.T[None], ints(3), X), "no bias"),
    ],
    ids=lambda x: x if isinstance(x, str) else str(x[0]),
)
def test_what_cannot_be_honoured_is_refused(call, reason):
    with pytest.raises(Unsupported, match=reason):
        run(*call, rng=functools.partial(jax.random.key, 0))


def test_integers_spaced_between_traced_bounds_are_refused():
    with pytest.raises(Unsupported, match="off by one"):
        run(aten.linspace.Tensor_Scalar, np.array(0), 50, 50, dtype=torch.int64)


@pytest.mark.parametrize("name", ["nonzero", "masked_select", "_unique2", "where", "as_strided"])
def test_operators_that_depend_on_data_or_memory_have_no_rule(name):
    assert find_rule(f"aten.{name}.default") is None


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", ["promotion", "constants_beyond_32_bits", "writes"])
def test_64_bit_types_are_kept_where_they_are_on(name):
    assert_all_match(own_calls(name))


HALF = X.astype(jnp.bfloat16)


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        ((aten.matmul.default, X, X.T), "bfloat16"),
        ((aten.addmm.default, X[0, :3], X, HALF.T), "bfloat16"),
        ((aten.einsum.default, "ij,kj->ik", [X, X]), "bfloat16"),
        ((aten.linear.default, X, X, X[0, :1]), "bfloat16"),
        ((aten.conv1d.default, X, X[None]), "bfloat16"),
        ((aten._grouped_mm.default, X, X.T[None], ints(3)), "bfloat16"),
        ((aten.scaled_dot_product_attention.default, X, HALF, X), "bfloat16"),
        ((aten.matmul.default, ints(1), ints(1)), "int32"),
        ((aten.mul.Tensor, HALF, 2.5), "bfloat16"),
        ((aten.add.Tensor, HALF, X), "float32"),
        ((aten.sum.default, HALF), "float32"),
        ((aten.cumsum.default, HALF, 0), "float32"),
        ((aten.exp.default, HALF), "float32"),
        ((aten.pow.Tensor_Scalar, HALF, 2), "float32"),
        ((aten.softmax.int, HALF, 0), "float32"),
        ((aten.softmax.int, X, 0, torch.bfloat16), "bfloat16"),
        ((aten.linalg_vector_norm.default, HALF), "float32"),
        ((aten.layer_norm.default, HALF, [4]), "float32"),
        ((aten.mse_loss.default, HALF, HALF), "float32"),
    ],
    ids=lambda x: x if isinstance(x, str) else str(x[0]),
)
def test_autocast_gives_the_dtypes_that_pytorch_documents_for_a_gpu(call, dtype):
    with ex.autocast(jnp.bfloat16):
        assert run(*call).dtype == dtype


def test_the_lowest_float32_stays_finite_as_a_fill_of_half_precision_scores():
    filled = run(aten.masked_fill.Scalar, HALF, X >= 0, torch.finfo(torch.float32).min)
    np.testing.assert_array_equal(filled, np.full_like(HALF, jnp.finfo(jnp.bfloat16).min))


def test_what_pytorch_leaves_uninitialised_is_zero():
    np.testing.assert_array_equal(run(aten.empty_like.default, X), np.zeros_like(X), strict=True)
