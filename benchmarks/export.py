"""ResNet-18 and MiniLM in ONNX Runtime: `ex.to_onnx` beside `torch.onnx.export`.

python -m benchmarks.export [PART ...] [--operators]

The parts are resnet and minilm, each with one row and with eight. The weights are random.
`--operators` counts the operators that ONNX Runtime is left with, and times nothing.
"""

import collections
import functools
import sys
import tempfile

import numpy as np
import onnx
import onnxruntime
import torch

import embrax as ex
from benchmarks import timing
from benchmarks.language import models
from benchmarks.real_size import IMAGES, RNG, resnets

MINILM = {
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
}


class HiddenStates(torch.nn.Module):
    def __init__(self, bert):
        super().__init__()
        self.bert = bert

    def forward(self, input_ids, attention_mask):
        return self.bert(input_ids, attention_mask).last_hidden_state


def resnet():
    model, twins = resnets()
    return model, twins["torch"](), [IMAGES], {}


def minilm():
    model, twin = models("Bert", "Model", MINILM)
    mask = np.arange(128) < np.linspace(128, 64, 8)[:, None]
    inputs = [RNG.integers(0, 30522, (8, 128)), mask.astype(np.int64)]
    return model, HiddenStates(twin), inputs, {1: "length"}


def sessions(folder, model, twin, inputs, dynamic):
    """Both files have the same free axes."""
    ex.to_onnx(model, f"{folder}/embrax.onnx", *inputs, dynamic=dynamic)
    axes = [{0: "batch", **dynamic}] * len(inputs)
    tensors = tuple(map(torch.from_numpy, inputs))
    torch.onnx.export(
        twin.eval(), tensors, f"{folder}/torch.onnx", dynamic_shapes=axes, verbose=False
    )
    for name in ("embrax", "torch"):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = f"{folder}/{name}.optimized.onnx"
        options.log_severity_level = 3
        yield name, onnxruntime.InferenceSession(f"{folder}/{name}.onnx", options)


def calls(sessions, inputs):
    found = {}
    for name, session in sessions.items():
        feed = {input.name: x for input, x in zip(session.get_inputs(), inputs, strict=True)}
        found[name] = functools.partial(session.run, None, feed)
    (ours,), (theirs,) = (call() for call in found.values())
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())
    return found


def print_operators(part, folder):
    graphs = (onnx.load(f"{folder}/{x}.optimized.onnx").graph for x in ("embrax", "torch"))
    ours, theirs = (collections.Counter(node.op_type for node in x.node) for x in graphs)
    rows = [(name, ours[name], theirs[name]) for name in sorted(ours | theirs)]
    timing.print_table((part, "embrax", "torch"), *rows)


def main(arguments):
    parts, timed = {"resnet": resnet, "minilm": minilm}, {}
    for part in [x for x in arguments if x != "--operators"] or parts:
        model, twin, inputs, dynamic = parts[part]()
        with tempfile.TemporaryDirectory() as folder:
            both = dict(sessions(folder, model, twin, inputs, dynamic))
            if "--operators" in arguments:
                print_operators(part, folder)
                continue
        for rows in (1, 8):
            timed[f"{part}, batch {rows}"] = functools.partial(
                calls, both, [x[:rows] for x in inputs]
            )
    if timed:
        timing.compare(timed, rounds=31)


if __name__ == "__main__":
    main(sys.argv[1:])
