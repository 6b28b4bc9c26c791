"""What is tried with each model. A trial raises `AssertionError` where a result is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

import embrax as ex
from benchmarks.census.tiny import VOCABULARY
from embrax.models.from_transformers import examples
from embrax.models.from_transformers.skeleton import head_of

NEW_TOKENS = 6


def assert_close(ours, theirs, scale=None):
    theirs = theirs.detach().numpy()
    assert ours.shape == theirs.shape, (ours.shape, theirs.shape)
    error = np.abs(ours - theirs).max(initial=0) / (scale or np.abs(theirs).max())
    assert error < 1e-3, f"off by {error:.2g} of the largest value"


def inputs_for(module):
    """Three rows, of other lengths than any that the conversion saw, and one of them padded."""
    torch.manual_seed(1)
    for example in examples.examples_for(module, head_of(module), examples.Sizes(3, 17, 15, 4800)):
        tensors = {name: x for name, x in example.tensors.items() if name != "position_ids"}
        if "input_ids" in tensors and "attention_mask" in tensors:
            tensors["attention_mask"][1, -4:] = 0
        try:
            module(**tensors)
        except Exception as error:
            failure = error
        else:
            return tensors
    raise failure


def _arrays(tensors):
    return {name: x.numpy() for name, x in tensors.items()}


def _counted(module, output, inputs):
    """1 where an output counts: what a model gives at padding is its own affair."""
    mask = inputs.get("attention_mask")
    is_by_token = mask is not None and output.shape[:2] == mask.shape and output.ndim == 3
    return mask[..., None].float() if is_by_token else torch.ones(())


def outputs_and_gradients(model, module, inputs):
    module.zero_grad()
    # With a cache, FSMT leaves out its causal mask, and RWKV has no gradient.
    whole = {"use_cache": False} if hasattr(module.config, "use_cache") else {}
    result = module(**inputs, **whole)
    expected = result["logits"] if "logits" in result else result[0]
    counted = _counted(module, expected, inputs)
    (expected * counted).sin().mean().backward()

    def loss(model, arrays):
        output = model(**arrays)
        output = (output if hasattr(output, "shape") else output[0]) * counted.numpy()
        return jnp.sin(output).mean(), output

    quick = {"xla_backend_optimization_level": 0}
    grads, output = jax.jit(ex.grad(loss, has_aux=True), compiler_options=quick)(
        model, _arrays(inputs)
    )
    assert_close(output, expected * counted)
    theirs = {k: x.grad for k, x in module.named_parameters() if x.grad is not None}
    scale = max(float(x.abs().max()) for x in theirs.values() if x.numel())
    for path, gradient in grads.items():
        name = model.torch_name(path)
        assert_close(gradient, theirs.get(name, torch.zeros(gradient.shape)), scale)


def greedy_tokens(model, module, inputs):
    """With padding on the left for a decoder, and beyond any window."""
    inputs = {name: x for name, x in inputs.items() if not name.startswith("decoder_")}
    if not module.config.is_encoder_decoder:
        mask = torch.arange(7) >= torch.tensor([[0], [3], [1]])
        ids = torch.randint(3, VOCABULARY - 1, mask.shape) * mask
        inputs = {"input_ids": ids, "attention_mask": mask.long()}
    settings = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
    ours = model.generate(**_arrays(inputs), **settings)
    theirs = module.generate(**inputs, **settings)
    is_open = ours.tolist() != theirs.tolist() and not module.config.is_encoder_decoder
    if is_open and _without_generate(module, **inputs).tolist() == ours.tolist():
        return "the tokens of its forward pass, from which transformers' generate departs"
    assert ours.tolist() == theirs.tolist(), f"{ours[:, -6:].tolist()} {theirs[:, -6:].tolist()}"


@torch.no_grad()
def _without_generate(module, input_ids, attention_mask):
    for _ in range(NEW_TOKENS):
        logits = module(input_ids=input_ids, attention_mask=attention_mask).logits[:, -1]
        logits[:, module.generation_config.eos_token_id or []] = -torch.inf
        input_ids = torch.cat([input_ids, logits.argmax(1, keepdim=True)], 1)
        attention_mask = torch.nn.functional.pad(attention_mask, (0, 1), value=1)
    return input_ids


def saved_and_read_back(model, module, inputs, folder):
    model.save_pretrained(folder)
    loaded, report = type(module).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    for name, tensor in module.state_dict().items():
        assert torch.equal(loaded.state_dict()[name], tensor), name
