import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import embrax as ex
from embrax import nn
from tests.parity.agreement import assert_agrees, ints, normal

KINDS = ["Constant", "Zero", "Reflection", "Replication", "Circular"]


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data(), dims=st.integers(1, 3), batch=st.sampled_from([(2,), (), (0,)]))
def test_padding_layer_matches_pytorch(kind, data, dims, batch):
    arguments = [data.draw(st.integers(0, 3) | ints(2 * dims, -1, 3))]
    arguments += [-2.5] if kind == "Constant" else []
    ours, theirs = (getattr(layers, f"{kind}Pad{dims}d")(*arguments) for layers in (nn, torch.nn))
    assert_agrees(ours, theirs, normal(*batch, 2, *data.draw(ints(dims, 4, 6))))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_every_amount_is_refused_or_matches_pytorch(mode):
    input = np.arange(1.0, 4.0, dtype=np.float32).reshape(1, 1, 3)
    for amounts in itertools.product(range(-4, 5), repeat=2):
        try:
            expected = torch.nn.functional.pad(torch.tensor(input), amounts, mode)
        except RuntimeError:
            with pytest.raises(ex.ShapeError):
                nn.functional.pad(input, amounts, mode)
            continue
        # PyTorch's circular padding wraps values that it has cropped, and never wrote.
        if mode == "circular" and max(amounts) > 3 + min(amounts):
            with pytest.raises(ex.ShapeError):
                nn.functional.pad(input, amounts, mode)
        else:
            got = nn.functional.pad(input, amounts, mode)
            np.testing.assert_array_equal(got, expected, str(amounts))
