"""Whole models leave embrax, and give its results at sizes other than the example's."""

import collections

import jax
import numpy as np
import onnx
import pytest

import embrax as ex
from tests.export.models import (
    MODELS,
    assert_matches,
    built,
    expected,
    run_without_embrax,
    session_of,
    symbolic,
    text,
)

NAMES = [pytest.param(x, marks=() if x in ("cnn", "bert") else pytest.mark.slow) for x in MODELS]


@pytest.mark.parametrize("name", NAMES)
def test_a_model_runs_in_onnx_runtime_at_other_sizes(name, tmp_path):
    model, (_, inputs, dynamic), path = built(name), MODELS[name], tmp_path / "model.onnx"
    ex.to_onnx(model, path, *inputs(2, 6).values(), dynamic=dynamic)
    onnx.checker.check_model(path, full_check=True)
    session = session_of(path)
    for other in (inputs(5, 13), inputs(1, 1)):
        assert_matches(session.run(None, other), expected(model, other))


@pytest.mark.slow
def test_the_models_run_through_jax_export_in_a_process_without_embrax(tmp_path):
    calls = {}
    for name, (_, inputs, dynamic) in MODELS.items():
        model = built(name).eval()
        export = jax.export.export(jax.jit(lambda *x, model=model: model(*x)))
        calls[name] = export(*symbolic(inputs(2, 6), dynamic)), inputs(5, 13)
    for name, outputs in run_without_embrax(tmp_path, calls).items():
        assert_matches(outputs, expected(built(name), calls[name][1]))


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("cnn", {"Conv": 2, "BatchNormalization": 2, "Relu": 2, "MaxPool": 1, "Where": 0}),
        ("bert", {"LayerNormalization": 5, "Gelu": 2, "Softmax": 2, "Loop": 0}),
    ],
)
def test_layers_become_the_operators_that_runtimes_tune(name, counts, tmp_path):
    ex.to_onnx(built(name), tmp_path / "model.onnx", *MODELS[name].inputs(2, 6).values())
    graph = onnx.load(tmp_path / "model.onnx").graph
    found = collections.Counter(node.op_type for node in graph.node)
    assert {operator: found[operator] for operator in counts} == counts
    weights = {path for path in ex.params(built(name)) if not path.startswith("pooler")}
    assert weights <= {tensor.name for tensor in graph.initializer}


@pytest.mark.slow
def test_generate_exports_with_a_symbolic_batch_and_length():
    model = built("llama-lora").eval()

    def continued(ids, mask):
        return model.generate(ids, 4, attention_mask=mask)

    exported = jax.export.export(jax.jit(continued))(*symbolic(text(2, 6), {1: "length"}))
    call = jax.export.deserialize(exported.serialize()).call
    prompts = text(3, 40).values()
    np.testing.assert_array_equal(call(*prompts), continued(*prompts))


@pytest.mark.slow
def test_greedy_generation_runs_in_onnx_runtime(tmp_path):
    def continued(model, input_ids, attention_mask):
        return model.generate(input_ids, 4, attention_mask=attention_mask)

    model, path, prompts = built("llama-lora"), tmp_path / "model.onnx", text(3, 40)
    ex.to_onnx(model, path, *text(2, 6).values(), dynamic={1: "length"}, method=continued)
    (tokens,) = session_of(path).run(None, prompts)
    np.testing.assert_array_equal(tokens, continued(model, **prompts))


@pytest.mark.slow
def test_the_loss_of_padded_documents_exports_with_symbolic_sizes():
    model = built("llama-lora").eval()

    @jax.jit
    def loss(ids, mask):
        return model.loss(ids, attention_mask=mask, segment_ids=ids // 20)

    exported = jax.export.export(loss)(*symbolic(text(2, 6), {1: "length"}))
    assert_matches([exported.call(*text(3, 9).values())], [loss(*text(3, 9).values())])


def test_a_step_with_a_cache_is_serialised():
    model, ids = built("llama-lora").eval(), text(3, 7)["input_ids"].astype(np.int32)
    batch, tokens, slots = jax.export.symbolic_shape("batch, tokens, slots")
    cache = jax.eval_shape(lambda: model.empty_cache(batch, slots))
    step = jax.export.export(jax.jit(lambda ids, cache: model(ids, cache=cache)))
    exported = step(jax.ShapeDtypeStruct((batch, tokens), np.int32), cache)
    call = jax.export.deserialize(exported.serialize()).call
    _, cache = call(ids[:, :6], model.empty_cache(3, 9))
    logits, cache = call(ids[:, 6:], cache)
    assert isinstance(cache[0], ex.nn.KVCache)
    assert_matches([logits], [expected(model, {"ids": ids})[0][:, 6:]])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "llama-lora"])
def test_a_text_past_the_last_position_gives_nan(name, tmp_path):
    ex.to_onnx(built(name), tmp_path / "model.onnx", *text(2, 6).values(), dynamic={1: "length"})
    (output,) = session_of(tmp_path / "model.onnx").run(None, text(1, 513))
    assert np.isnan(output).all()
