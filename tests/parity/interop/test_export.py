"""Converted models leave embrax again, and give PyTorch's results at other sizes."""

import jax
import numpy as np
import pytest
import torch

import embrax as ex
from tests.export.models import assert_matches, run_without_embrax, session_of, symbolic
from tests.parity.interop.architectures import ARCHITECTURES
from tests.parity.interop.support import Around

LENGTH = {1: "length"}
DYNAMIC = {"timm-vit": {}, "timm-convnext": {2: "height", 3: "width"}}
DYNAMIC |= {"llama": LENGTH, "gpt2": LENGTH, "mixtral": LENGTH, "roberta": LENGTH}


def arrays(tensors):
    return {name: x.numpy() for name, x in tensors.items()}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x == "timm-vit" else pytest.mark.slow) for x in DYNAMIC]
)
def test_a_converted_model_runs_in_onnx_runtime_and_through_jax_export(name, tmp_path):
    build, inputs = ARCHITECTURES[name]
    theirs, example, other = build().eval(), inputs(1, 6), inputs(3, 9)
    if name == "timm-convnext":
        other = {"x": torch.randn(3, 3, 72, 100)}
    ours = ex.from_torch(theirs, **example).eval()
    with torch.no_grad():
        output = theirs(**other)
    wanted = [
        x.numpy()
        for x in ([output] if torch.is_tensor(output) else output.values())
        if torch.is_tensor(x)
    ]

    ex.to_onnx(ours, tmp_path / "model.onnx", kwargs=arrays(example), dynamic=DYNAMIC[name])
    assert_matches(session_of(tmp_path / "model.onnx").run(None, arrays(other)), wanted)

    def call(*values):
        return jax.tree.leaves(ours(**dict(zip(example, values, strict=True))))

    exported = jax.export.export(jax.jit(call))(*symbolic(arrays(example), DYNAMIC[name]))
    assert_matches(run_without_embrax(tmp_path, {name: (exported, arrays(other))})[name], wanted)


def test_a_size_that_the_converted_graph_does_not_hold_for_gives_nan(tmp_path):
    theirs, x = Around(lambda _, x: x if x.shape[0] < 6 else -x), torch.randn(7, 4)
    ex.to_onnx(ex.from_torch(theirs, x[:3]), tmp_path / "model.onnx", x[:3].numpy())
    session = session_of(tmp_path / "model.onnx")
    assert_matches(session.run(None, {"input": x[:5].numpy()}), [theirs(x[:5]).detach().numpy()])
    assert np.isnan(session.run(None, {"input": x.numpy()})[0]).all()
