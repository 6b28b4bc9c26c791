"""PyTorch's own operator samples: a seeded few, or all of them with `EMBRAX_ALL_SAMPLES=1`."""

import fnmatch
import functools
import os
import random
import zlib

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db

from tests.parity.interop.replay import trace

TAKES_ALL = bool(os.environ.get("EMBRAX_ALL_SAMPLES"))

WITHOUT_RULE = """
    _batch_norm_with_update _chunk_cat _native_batch_norm_legit _segment_reduce.* _unsafe_masked_*
    *_backward* argwhere as_strided* chalf cholesky_inverse geqrf gradient hash_tensor histogram*
    jiterator_* linalg.cond linalg.eig linalg.eigvals linalg.ldl_* linalg.lstsq* linalg.lu*
    linalg.tensor* lu lu_* masked_select native_* nonzero ormqr qr resize_* sparse.* to_sparse
    *linear_cross_entropy.chunked* triangular_solve unique* special.airy_ai special.*bessel*
    special.*polynomial* special.zeta *.silu.complex torch.ops.aten._*_attention_forward
"""
ONLY_ON_A_GPU = "torch._scaled_mm* *.without_cudnn"
WITHOUT_TENSOR_RESULT = "allclose broadcast_shapes equal item"
RANDOM_OR_UNINITIALISED = """
    bernoulli cauchy *empty* exponential geometric log_normal multinomial normal* *_lowrank rand*
    uniform *dropout* nn.functional.rrelu *fractional_max_pool*
"""
WRITTEN_IN_PYTHON = "masked.* nn.functional.gaussian_nll_loss unravel_index *multi_head_attention*"
REPEATED = "polygamma.polygamma_n_[1-4]"
# These agree only on a triangle, on symmetric input, after a softmax, or up to a sign.
AMONG_OUR_OWN = """
    bincount cholesky_solve *.pinv.hermitian linalg.eigh linalg.svd svd nn.functional.ctc_loss
"""


def _has_tensor(values):
    return any(isinstance(x, torch.Tensor) for x in values)


def _has_mask(index):
    parts = index if isinstance(index, tuple | list) else [index]
    return any(isinstance(x, torch.Tensor) and x.dtype == torch.bool for x in parts)


def _is_whole(sample):
    return not sample.input.is_floating_point()


def _has_negative_eps(sample):
    return sample.kwargs.get("eps", 0) < 0


# Samples that are refused, or whose result PyTorch leaves open.
DROPPED = {
    "__getitem__": lambda x: _has_mask(x.args[0]),
    "_upsample_bilinear2d_aa": lambda x: "scales_h" in x.kwargs,
    "cov": lambda x: _has_tensor(x.kwargs.values()),
    "repeat_interleave": lambda x: _has_tensor(x.kwargs.values()) and "output_size" not in x.kwargs,
    "*space.tensor_overload": lambda x: x.kwargs.get("dtype") in (torch.int64, torch.bool),
    "tensor_split": lambda x: _has_tensor(x.args),
    "nn.functional.avg_pool?d": _is_whole,
    "nn.functional.local_response_norm": _is_whole,
    "nn.functional.batch_norm": lambda x: x.input.ndim < 2,
    "nn.functional.hinge_embedding_loss": lambda x: (x.args[0].abs() != 1).any(),
    "nn.functional.rms_norm": _has_negative_eps,
    "nn.functional.embedding_bag": lambda x: x.kwargs.get("scale_grad_by_freq"),
    "nn.functional.one_hot": lambda x: x.kwargs["num_classes"] == -1,
    "nn.functional.scaled_dot_product_attention": lambda x: x.kwargs.get("dropout_p"),
    # Which of equal values is picked.
    "kthvalue": _is_whole,
    "topk": _is_whole,
    "sort argsort": lambda x: x.input.dtype == torch.bool and not x.kwargs.get("stable"),
    "mode": lambda x: x.input.numel() > 1000,
    # These write through a view, which `replay` does not follow.
    "nn.functional.embedding*": lambda x: x.kwargs.get("max_norm"),
    # PyTorch's own rounding error is above the tolerance.
    "logcumsumexp": lambda x: (x.input > 1000).any(),
    "nn.functional.group_norm": lambda x: _has_negative_eps(x) or x.input.numel() == 2,
    "nn.functional.layer_norm": lambda x: _has_negative_eps(x) or x.input.numel() == 1,
}


def _matches(name, patterns):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())


_LEFT_OUT = (
    *(WITHOUT_RULE, WITHOUT_TENSOR_RESULT, RANDOM_OR_UNINITIALISED),
    *(ONLY_ON_A_GPU, WRITTEN_IN_PYTHON, REPEATED, AMONG_OUR_OWN),
)
ENTRIES = {x.full_name: x for x in op_db if not _matches(x.full_name, " ".join(_LEFT_OUT))}


def _samples(entry, dtype):
    torch.default_generator.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    samples = list(entry.sample_inputs_func(entry, "cpu", dtype, False))
    tests = [test for name, test in DROPPED.items() if _matches(entry.full_name, name)]
    kept = [x for x in samples if not any(test(x) for test in tests)]
    if entry.name == "nn.functional.scaled_dot_product_attention":
        # With scores in the hundreds, neither side's gradient has four good digits.
        for x in kept:
            x.input = x.input / 32
    random.Random(0).shuffle(kept)
    kept.sort(key=lambda x: isinstance(x.input, torch.Tensor) and x.input.numel() < 2)
    return kept if TAKES_ALL else kept[: 1 + (dtype == torch.float32 and len(kept) > 30)]


@functools.cache
def calls_of(name):
    """The entry's traced samples, and the first of them under each of its other names.

    By default a third of the entries get an integer sample too.
    """
    entry = ENTRIES[name]
    dtypes = [torch.float32, torch.int64, torch.bool]
    dtypes = [x for x in dtypes if x in entry.supported_dtypes("cpu")] or [torch.complex64]
    if not TAKES_ALL:
        dtypes = dtypes[: 1 + (zlib.crc32(name.encode()) % 3 == 0)]
    samples = [x for dtype in dtypes for x in _samples(entry, dtype)]
    pairs = [(entry.op, x) for x in samples] + [(x.op, samples[0]) for x in entry.aliases]
    return [trace(function, x.input, *x.args, **x.kwargs) for function, x in pairs]
