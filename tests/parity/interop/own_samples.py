"""Calls that PyTorch's samples lack: other operators, ties and corners, and mixed dtypes."""

import functools
import math

import torch
import torch.nn.functional as F

from tests.parity.interop.replay import trace

aten = torch.ops.aten
SAMPLES = {}


def sample(function):
    """The function yields `(callable, *arguments)`."""
    SAMPLES[function.__name__] = function
    return function


@functools.cache
def own_calls(name):
    torch.manual_seed(0)
    return [trace(*call) for call in SAMPLES[name]()]


def normal(*shape):
    return torch.randn(shape)


def corners():
    return torch.tensor([[-6.0, -3, -1, -0.5, 0, 0], [0, 0.5, 1, 3, 6, 6]])


def on(*args, **kwargs):
    """Fixes the arguments after the first."""
    function, *rest = args
    return lambda x: function(x, *rest, **kwargs)


@sample
def gradients_at_corners():
    for function in (torch.abs, torch.relu, F.relu6, F.hardtanh, F.leaky_relu, F.hardswish, F.elu):
        yield function, corners()
    for low, high in ((-1, 1), (0, None), (None, 0), (1, -1), (0, 0)):
        yield torch.clamp, corners(), low, high
    yield torch.clamp, corners(), torch.zeros(6), torch.ones(6)
    yield torch.clamp_min, corners(), torch.zeros(6)
    yield torch.clamp_max, corners(), torch.zeros(6)
    for exponent in (0, 1, 2, 3.0):
        yield torch.pow, corners(), exponent
    yield torch.pow, corners().abs(), torch.tensor([0.0, 1, 2, 1.5, 2, 0])
    yield torch.xlogy, corners(), corners().abs() + 1
    yield torch.atan2, corners(), corners()
    yield torch.prod, corners(), 0
    yield torch.cumprod, corners(), 1
    yield (
        torch.scatter_reduce,
        torch.ones(2, 2),
        1,
        torch.tensor([[0, 0, 0, 1, 1, 1]] * 2),
        corners(),
        "prod",
    )


@sample
def gradients_among_equals():
    for function in (torch.maximum, torch.minimum, torch.fmax, torch.fmin, torch.max, torch.min):
        yield function, corners(), torch.zeros(6)
    for function in (torch.max, torch.min, torch.amax, torch.amin, torch.median):
        yield function, corners()
        yield function, corners(), 1
    for function in (torch.cummax, torch.cummin, torch.sort, torch.argmax, torch.mode):
        yield function, corners(), 1
    yield on(torch.sort, descending=True, stable=True), corners()
    yield on(torch.argsort, descending=True, stable=True), corners()
    yield F.max_pool1d, corners(), 2
    yield on(torch.linalg.vector_norm, math.inf, 1), corners()
    places = torch.tensor([[0, 0, 0, 1, 1, 1]] * 2)
    yield torch.scatter_reduce, torch.zeros(2, 3), 1, places, corners(), "amax"
    yield torch.scatter, torch.zeros(2, 3), 1, places, torch.ones(2, 6)
    yield F.embedding_bag, torch.tensor([[4, 5, 3]]), corners().T, None, None, 2, False, "max"


@sample
def gradients_of_norms_at_zero():
    for p in (1, 2, 3, math.inf):
        yield torch.linalg.vector_norm, torch.zeros(3), p
    yield torch.std, torch.ones(3)
    yield F.normalize, torch.zeros(2, 3)
    yield torch.cdist, torch.eye(3), torch.eye(3)
    yield torch.cdist, torch.eye(30), torch.eye(30)
    yield (lambda x: torch.view_as_complex(x).abs()), torch.zeros(3, 2)


@sample
def infinities_and_nan():
    x = torch.tensor(
        [[-math.inf, -math.inf, -math.inf], [1, math.nan, math.inf], [1, 2, -math.inf]]
    )
    names = "sign relu isfinite nan_to_num nansum argmax argmin median nanmedian sort"
    for name in names.split():
        yield (lambda x, name=name: getattr(torch, name)(x.detach())), x
    for name in ("max", "min", "cummax", "logsumexp", "softmax", "median", "_safe_softmax"):
        yield (lambda x, name=name: getattr(aten, name)(x.detach(), 1)), x
    yield (lambda x: x.detach().clamp(0, 1)), x
    yield (lambda x: x.detach().topk(1)[0]), x
    yield (lambda x, y: torch.baddbmm(x.detach(), y, y, beta=0)), x, normal(2, 3, 3)


@sample
def promotion():
    whole, half = torch.tensor([-7, 2, 3]), normal(3).bfloat16()
    small, truth = torch.tensor([1, 2, 200], dtype=torch.uint8), whole > 0
    pairs = [(whole, 2), (whole, 2.5), (whole, half), (half, 0.1), (half, torch.tensor(0.1))]
    pairs += [(half, normal(3)), (half, half.half()), (small, torch.tensor(3)), (small, whole)]
    pairs += [
        (truth, 2),
        (truth, 0.5),
        (whole, torch.tensor(0.5)),
        (torch.tensor(0.5).half(), whole),
    ]
    for x, y in pairs:
        yield (lambda x, y: (x + y, x * y, x / y, x < y, torch.where(truth, x, y))), x, y
    yield (
        (lambda x: (x // 2, x % 2, x.fmod(2), x.div(2, rounding_mode="trunc"), 2**x, 1 - x)),
        whole,
    )
    yield (
        (lambda x: (x.clamp(max=2.5), x.sqrt(), x**0.5, x**2.0, x.sum(dtype=torch.float32))),
        whole,
    )
    yield (lambda x: (x.sum(), x.cumsum(0), x.any(), x - 2, ~x, x << 1, x >> 1)), small
    yield (lambda x: (x.sum(), x + x, x * x, x & x, x | True, x ^ x, x.argsort())), truth
    yield torch.cat, [whole, half, torch.zeros(0)]
    yield (
        (lambda x: (x.sum(), x.mean(), x.var(), x.cumsum(0), x.norm(), x * 1e-3)),
        normal(999).bfloat16() + 1,
    )
    yield (
        (lambda x, y: (x.type_as(y), x.to(y), x.to("cpu", torch.bool), aten._to_copy(x))),
        half,
        whole,
    )


@sample
def constants_beyond_32_bits():
    whole, most = torch.tensor([-7, 2, 3]), torch.iinfo(torch.int64).max
    yield aten.slice, normal(5), 0, 1, most
    yield aten.slice, normal(5), 0, -most, most, most // 2
    yield aten.slice_scatter, normal(5), normal(4), 0, 1, most
    yield (lambda x: (x.masked_fill(x > 0, -most - 1), x.clamp(max=most), x < most)), whole
    yield (
        (
            lambda x: (
                torch.full_like(x, most),
                torch.where(x > 0, x, most),
                x.new_ones(1, 1).tril(most // 2),
            )
        ),
        whole,
    )
    yield (lambda x: (x * 2**40, x + most, x.masked_fill(x > 0, -math.inf))), normal(3)
    yield (lambda x: x.masked_fill(x > 0, -1e300).softmax(0)), normal(3).double().abs()


@sample
def writes():
    x, mask = normal(3, 4), normal(3, 4) > 0
    rows = torch.tensor([True, False, True])
    yield aten.index_put, x, [mask], torch.tensor(2.0)
    yield aten.index_put, x, [mask], normal(1), True
    yield aten.index_put, x, [mask], normal(int(mask.sum()))
    yield aten.index_put, x, [rows], normal(4)
    yield aten.index_put, x, [rows], normal(2, 4)
    yield aten.index_put, x.T, [None, rows], normal(4, 1)
    yield aten.index_put, x.T, [None, rows], normal(4, 2)
    yield aten._unsafe_index_put, x, [None, torch.tensor([-1, 0, 3])], normal(3), True
    yield (
        aten.index_put,
        normal(3, 2, 4),
        [torch.tensor([0, 2]), None, torch.tensor([[1], [3]])],
        normal(2, 2, 2),
    )
    yield (
        aten._unsafe_index,
        normal(3, 2, 4),
        [torch.tensor([0, -1]), None, torch.tensor([[1], [3]])],
    )
    yield (lambda x, y: x.copy_(y)), x, torch.arange(4)
    yield (lambda x, y: x.fill_(y)), x, torch.tensor(3.0)
    yield (lambda x, y: x.add_(y, alpha=2).relu_()), x.bfloat16(), normal(4)
    yield aten.__ior__, mask, ~mask
    yield aten.__ilshift__, torch.arange(3), 2
    yield aten.__rshift__, torch.arange(9), 2
    for wrap in (False, True):
        yield torch.Tensor.fill_diagonal_, normal(7, 3), 5, wrap
    yield (
        (lambda w, i: torch.embedding_renorm_(w.detach(), i, 1.0, 2.0)),
        x * 3,
        torch.tensor([0, 2]),
    )


@sample
def recurrent_layers():
    for name, gates in (("lstm", 4), ("gru", 3), ("rnn_tanh", 1), ("rnn_relu", 1)):
        shapes = [(4 * gates, 3), (4 * gates, 4), (4 * gates,), (4 * gates,)]
        state = [normal(2, 4), normal(2, 4)] if name == "lstm" else normal(2, 4)
        yield getattr(torch, f"{name}_cell"), normal(2, 3), state, *(normal(*x) for x in shapes)
    for layer in (
        torch.nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, dropout=0.5).eval(),
        torch.nn.LSTM(3, 4, bias=False, proj_size=2),
        torch.nn.GRU(3, 4, 2),
        torch.nn.RNN(3, 4, bias=False),
        torch.nn.RNN(3, 4, nonlinearity="relu", bidirectional=True),
    ):
        call = functools.partial(torch.func.functional_call, layer)
        yield call, dict(layer.named_parameters()), normal(5, 2, 3)


@sample
def running_statistics():
    def with_statistics(norm, x, mean, variance, from_input):
        mean, variance = mean.detach(), variance.detach()
        return norm(x, mean, variance, None, None, from_input, 0.3), mean, variance

    for norm in (F.batch_norm, F.instance_norm):
        for from_input in (True, False):
            yield with_statistics, norm, normal(4, 3, 5), normal(3), normal(3).exp(), from_input
    for dim in (0, 1, 2):
        length = normal(*(size if i == dim else 1 for i, size in enumerate((4, 3, 5))))
        yield torch._weight_norm, normal(4, 3, 5), length, dim
    yield torch._weight_norm, normal(4, 3), normal(), -1


@sample
def grouped_products():
    ends = torch.tensor([4, 4, 12], dtype=torch.int32)
    yield aten._grouped_mm, normal(12, 8), normal(3, 8, 4), ends
    yield aten._grouped_mm, normal(3, 4, 8), normal(8, 12), ends
    yield aten._grouped_mm, normal(4, 12), normal(12, 8), ends
    yield aten._grouped_mm, normal(3, 4, 8), normal(3, 8, 4)


@sample
def complex_numbers():
    def rotate(x, angle):
        turned = torch.view_as_complex(x) * torch.polar(torch.ones_like(angle), angle)
        return torch.view_as_real(turned), turned.imag, turned.angle(), turned.sgn(), 2j * angle

    yield rotate, normal(3, 4, 2), normal(4)
    yield (
        (lambda x: (aten._conj(z := torch.fft.rfft(x)) + aten._conj_physical(z), z.abs())),
        normal(6),
    )
    window = torch.hann_window(6)
    yield (
        (
            lambda x, w: torch.istft(
                torch.stft(x, 8, 2, 6, w, return_complex=True) * 2, 8, 2, 6, w, length=19
            )
        ),
        normal(2, 20),
        window,
    )
    yield aten.stft.center, normal(20), 8, 3, 6, window, True, "reflect", True, None, True


@sample
def windows():
    for name in ("bartlett", "blackman", "hamming", "hann", "kaiser"):
        function = getattr(torch, f"{name}_window")
        yield ((lambda f=function: (f(7), f(6, False), f(1), f(0))),)
    yield torch.hamming_window, 5, True, 0.6, 0.3
    yield torch.kaiser_window, 5, True, 3.0
    yield torch.fft.fftfreq, 5, 0.5
    yield torch.fft.rfftfreq, 6
    yield torch.Tensor.unfold, normal(2, 50), 1, 40, 2


@sample
def where_part_of_the_result_is_open():
    x = normal(2, 4, 4)
    yield (lambda b, x: torch.cholesky_solve(b, x.tril())), x, x + 4 * torch.eye(4)
    for side in "LU":
        yield (lambda x, side: [y.abs() for y in torch.linalg.eigh(x, side)]), x, side
    for matrix in (x[:, :3], x[0, :, :3]):
        for function in (torch.linalg.svd, torch.svd, on(torch.svd, compute_uv=False)):
            yield (lambda x, function=function: [y.abs() for y in function(x)]), matrix
    yield on(torch.linalg.pinv, hermitian=True), x + x.mT + 6 * torch.eye(4)
    labels, lengths = torch.tensor([[1, 2], [3, 0]]), ((6, 5), (2, 1))
    for given in (lengths, [*map(torch.tensor, lengths)]):
        yield (
            (lambda x, *rest: F.ctc_loss(x.log_softmax(-1), *rest)),
            normal(6, 2, 4),
            labels,
            *given,
        )
    yield torch.bincount, torch.tensor([0, 3, 3]), None, 5
    yield (lambda x, w: torch.bincount(x, w.detach(), 5)), torch.tensor([0, 3, 3]), normal(3)


@sample
def layers_in_evaluation():
    x = normal(2, 3, 4)
    for name in ("dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout"):
        yield getattr(torch, name), x, 0.5, False
        yield getattr(torch, name), x, 0.0, True
    yield F.rrelu, x
    layer = torch.nn.MultiheadAttention(4, 2, batch_first=True)
    call = functools.partial(torch.func.functional_call, layer)
    for need_weights in (True, False):
        yield call, dict(layer.named_parameters()), (x, x, x, torch.eye(2, 3).bool(), need_weights)


@sample
def other_operators():
    x, index = normal(2, 3, 4), torch.tensor([2, 0])
    yield (lambda x: x * x.detach()), x
    yield (lambda x, i: (x[:, i], x[i - 1, :, i[:, None]], x[..., None, -i])), x, index
    yield torch.einsum, "...a, b...a -> b", x[0], x
    yield torch.repeat_interleave, x, 2, 1
    yield on(torch.repeat_interleave, output_size=2), index
    yield (lambda x, n: x.repeat_interleave(n, 0, output_size=2)), x, index
    yield (lambda x: x.detach().view(torch.int32)), x
    yield aten.pad_sequence, [x[0], x[1, :1]], True, 2.0, "left"
    yield aten.pad_sequence, [x[0], x[1, :1]]
    yield aten.embedding, torch.arange(6).view(3, 2), index
    yield on(F.embedding_bag, x[0], padding_idx=-1), index[None]
    yield aten.linear, x, normal(4)
    yield aten.convolution, x, normal(3, 2, 2), normal(2), [2], [1], [1], True, [1], 1
    yield aten.convolution, x[None], normal(4, 1, 2, 2), None, [1], [1], [1], False, [0], 2


@sample
def resampling_and_padding():
    image = normal(2, 2, 5, 4)
    for mode in ("bilinear", "bicubic", "lanczos"):
        yield on(F.interpolate, (3, 7), mode=mode, antialias=True), image
    for x in (image, image[0], image[None]):
        dims = x.ndim - 2
        for mode in ("nearest", "nearest-exact"):
            yield on(F.interpolate, scale_factor=1.7, mode=mode), x
        for mode in ("reflection", "replication"):
            yield getattr(aten, f"{mode}_pad{dims}d"), x, [1, 0] * dims
    yield aten.upsample_bilinear2d.default, image, [8, 6], False, 1.7, 1.7
    for x in (image, image[None]):
        pool, draws = (
            getattr(aten, f"fractional_max_pool{x.ndim - 2}d"),
            torch.rand(len(x), 2, x.ndim - 2),
        )
        yield pool, x, [1, 2, 2][-x.ndim + 2 :], [1, 3, 2][-x.ndim + 2 :], draws
    yield F.affine_grid, normal(2, 2, 3), image.shape, False
    yield F.fold, normal(2, 8, 6), (4, 3), 2


@sample
def other_names():
    x, other, mask = normal(3, 3), torch.arange(3), normal(3, 3) > 0
    for name in ["alias", "detach_copy", "slogdet", "conj"]:
        yield getattr(aten, name), x
    yield (lambda x: aten.contiguous(x.T)), x
    yield (lambda x: (torch._is_all_true(x), torch._is_any_true(x))), mask
    yield (lambda x: (aten._softmax(x, 0, False), aten._log_softmax(x, 1, False))), x
    yield (
        (lambda x: (aten.select_copy(x, 1, 1), aten.slice_copy(x, 0, 1), aten.split_copy(x, 2))),
        x,
    )
    yield (lambda x: (aten.norm(x), aten.norm(x, 3, [1], True), aten._unsafe_view(x + 1, [9]))), x
    yield (lambda m, x: (aten.where(m, 1.0, 2), aten.where.ScalarSelf(m, 1, x))), mask, x
    yield aten.to.other, x, other
    yield on(aten.to.dtype_layout, dtype=torch.float16), x
    yield aten.chain_matmul, [x, x, x]
    yield aten._cdist_forward, x, x + 1, 1.0, None
    yield (lambda *args: aten._embedding_bag(*args)[0]), x, other, other[:2]
    yield aten.nll_loss, x, other
    yield aten.nll_loss2d, x.view(1, 3, 1, 3), other.view(1, 1, 3)
    for make in (
        lambda x: torch.empty(2, 3),
        lambda x: torch.empty_strided((2, 3), (1, 2), dtype=torch.int32),
        torch.empty_like,
        lambda x: x.new_empty(2),
        lambda x: x.new_empty_strided((2,), (1,)),
    ):
        yield (lambda x, make=make: make(x).fill_(2)), other
