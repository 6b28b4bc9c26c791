import numpy as np
import pytest

from embrax import nn

F = nn.functional
RAMP = np.array([[[0.0, 3, 6, 9]]], np.float32)


@pytest.mark.parametrize(
    ("layer", "before", "after"),
    [
        (nn.Flatten(), (0, 2, 3), (0, 6)),
        (nn.Flatten(0, -2), (2, 3, 4), (6, 4)),
        (nn.Flatten(0), (), (1,)),
        (nn.Unflatten(-1, (2, -1)), (0, 6), (0, 2, 3)),
        (nn.PixelShuffle(2), (0, 4, 1, 3), (0, 1, 2, 6)),
        (nn.Upsample(scale_factor=(1.5, 2)), (0, 1, 3, 3), (0, 1, 4, 6)),
    ],
)
def test_shape_is_found_without_values_to_count(layer, before, after):
    assert layer(np.ones(before, np.float32)).shape == after


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"size": 3}, [0, 3, 6]),
        ({"size": 3, "mode": "nearest-exact"}, [0, 6, 9]),
        ({"size": 3, "mode": "area"}, [1.5, 4.5, 7.5]),
        ({"size": 3, "mode": "linear"}, [0.5, 4.5, 8.5]),
        ({"size": 3, "mode": "linear", "align_corners": True}, [0, 4.5, 9]),
        ({"scale_factor": 0.6, "mode": "linear"}, [1, 6]),
        ({"scale_factor": 0.6, "mode": "linear", "recompute_scale_factor": True}, [1.5, 7.5]),
    ],
)
def test_interpolation_reads_a_ramp_at_the_right_places(settings, expected):
    np.testing.assert_allclose(F.interpolate(RAMP, **settings), [[expected]], atol=1e-6)


def test_bicubic_overshoots_a_step():
    output = F.interpolate(np.array([[[[0.0, 1]]]]), (1, 4), mode="bicubic")
    np.testing.assert_allclose(output[0, 0, 0] * 256, [-27, 58, 198, 283], rtol=1e-6)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "lanczos"])
def test_antialias_turns_fine_stripes_grey(mode):
    stripes = np.resize([1.0, 0, 0], (1, 1, 1, 45))
    output = F.interpolate(stripes, (1, 15), mode=mode, antialias=True)
    np.testing.assert_allclose(output[..., 3:-3], 1 / 3, atol=0.01)


def test_nearest_keeps_integer_labels():
    output = nn.Upsample(scale_factor=2)(np.array([[[7, 255]]], np.uint8))
    assert (output.tolist(), output.dtype) == ([[[7, 7, 255, 255]]], np.uint8)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("constant", [3, 6, 9, 0, 0]),
        ("reflect", [3, 6, 9, 6, 3]),
        ("replicate", [3, 6, 9, 9, 9]),
        ("circular", [3, 6, 9, 3, 6]),
    ],
)
def test_negative_padding_crops(mode, expected):
    assert F.pad(RAMP, (-1, 2), mode).tolist() == [[expected]]
