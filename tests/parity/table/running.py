"""Running one sample through both libraries, in float64."""

import jax
import numpy as np
import torch

import embrax as ex
from embrax.core.node import set_leaves
from embrax.testing.compare import assert_close, by_name
from embrax.testing.compile import quick_options
from tests.parity.table.samples import build_ours, build_theirs, convert, initialize, map_nested

TOLERANCE = 1e-10

# Their many samples share a few shapes, so single operations are compiled once for all of them.
EAGER = ("Transformer", "MultiheadAttention", "LinearCrossEntropyLoss")


@torch.no_grad()
def perturb(layer):
    for weight in layer.parameters():
        weight += 0.3 * torch.randn_like(weight)
    for key, value in layer.named_buffers():
        if key.endswith(("running_mean", "running_var")):
            value += torch.rand_like(value)
        elif key.endswith("num_batches_tracked"):
            value += 3


def with_log_softmax(name, log_softmax, args):
    """PyTorch's CTC gradient assumes normalised inputs, and is right only through this."""
    return (log_softmax(args[0], -1), *args[1:]) if name == "CTCLoss" else args


def run_theirs(name, layer, call):
    """The outputs, the cotangents drawn for them, and the gradients by name."""
    args, kwargs = call
    output = layer(*with_log_softmax(name, torch.log_softmax, args), **kwargs)
    floats = [x for x in jax.tree.leaves(output) if x.is_floating_point()]
    cotangents = [torch.randn(x.shape, dtype=x.dtype) for x in floats]
    variables = {**by_name(call, "call"), **dict(layer.named_parameters())}
    variables = {key: x for key, x in variables.items() if getattr(x, "requires_grad", False)}
    total = sum((x * weight).sum() for x, weight in zip(floats, cotangents, strict=True))
    gradients = torch.autograd.grad(total, variables, materialize_grads=True)
    return convert((output, cotangents, dict(gradients)))


def run_ours(name, layer, call, cotangents, wanted, compiled):
    """The outputs, the gradients named in `wanted`, and the buffers after the call."""
    items, structure = by_name(call, "call"), jax.tree.structure(call)
    arrays = {key: x for key, x in items.items() if isinstance(x, np.ndarray)}
    arrays |= ex.params(layer) | ex.buffers(layer)

    def program(arrays, cotangents):
        def forward(variables):
            values = arrays | variables
            args, kwargs = structure.unflatten([values.get(key, x) for key, x in items.items()])
            args = with_log_softmax(name, jax.nn.log_softmax, args)
            output, after = ex.apply(
                set_leaves(layer, values), *args, rng=jax.random.key(0), **kwargs
            )
            floats = [x for x in jax.tree.leaves(output) if x.dtype.kind == "f"]
            return floats, (output, ex.buffers(after))

        variables = {key: arrays[key] for key in wanted}
        _, pull, (output, buffers) = jax.vjp(forward, variables, has_aux=True)
        return output, pull(cotangents)[0], buffers

    if name.startswith(EAGER):
        return program(*jax.device_put((arrays, cotangents)))
    lowered = jax.jit(program).lower(arrays, cotangents)
    identity = lowered.as_text(), lowered.in_tree, lowered.out_tree
    if identity not in compiled:
        compiled[identity] = lowered.compile(quick_options())
    return compiled[identity](arrays, cotangents)


def compare(name, sample, training, compiled):
    """Raises if anything differs. `compiled` lets equal programs share an executable."""
    theirs = build_theirs(name, sample).train(training)
    perturb(theirs)
    state = convert(dict(theirs.state_dict()))
    ours = ex.cast(build_ours(name, sample), np.float64)
    ours = initialize(ours, jax.random.key(0), sample).train(training)
    assert list(ex.to_record(ours)) == list(state), "the state-dict keys differ"
    assert list(ex.params(ours)) == [key for key, _ in theirs.named_parameters()]
    ours = ex.load_record(ours, state)

    def separate(x):
        """The table reuses tensors, and each use should get a gradient of its own."""
        if isinstance(x, torch.Tensor):
            return x.detach().clone().requires_grad_(x.requires_grad)
        return x

    call = map_nested(separate, (sample.forward_input.args, sample.forward_input.kwargs))
    given = convert(call)
    output, cotangents, gradients = run_theirs(name, theirs, call)
    found, found_gradients, buffers = run_ours(name, ours, given, cotangents, gradients, compiled)

    assert jax.tree.structure(found) == jax.tree.structure(output), "the outputs nest differently"
    for got, want in zip(jax.tree.leaves(found), jax.tree.leaves(output), strict=True):
        assert got.dtype == want.dtype or got.dtype.kind == want.dtype.kind == "i", got.dtype
    assert_close(found, output, "the output", TOLERANCE)
    assert_close(found_gradients, gradients, "the gradient", TOLERANCE)
    assert_close(buffers, convert(dict(theirs.named_buffers())), "the buffer", TOLERANCE)
