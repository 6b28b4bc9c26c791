"""A drawn model, with drawn edits, is read back alike by embrax, transformers and peft."""

import dataclasses
import json
import random

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
import transformers as T

import embrax as ex
from embrax import nn
from embrax.models import from_pretrained, load_adapter, save_adapter
from tests.parity.models.tiny import IDS, IMAGES, MASK, assert_close, output, run, saved

QUICK, ALL = 12, 120
DECODERS, ENCODERS = ("Llama", "Mistral", "Qwen2", "Qwen3"), ("Bert", "Roberta")
SEQUENCE = "ForSequenceClassification"
HEADS = {
    **dict.fromkeys(DECODERS, ("ForCausalLM", "ForCausalLM", "Model")),
    **dict.fromkeys(ENCODERS, ("ForMaskedLM", "ForMaskedLM", "Model", SEQUENCE)),
    "GPT2": ("LMHeadModel",),
    "ViT": ("ForImageClassification", "Model"),
}
WAYS = "adapter", "whole", "file", "adapter", "sharded"


@dataclasses.dataclass
class Case:
    way: str
    family: str
    head: str
    is_tied: bool
    labels: int | None
    added_tokens: int
    dtype: str
    bits: int | None
    adapters: list[dict]

    @classmethod
    def drawn(cls, seed):
        draw, way = random.Random(seed), WAYS[seed % len(WAYS)]
        family = draw.choice([DECODERS, ENCODERS, ["GPT2"], ["ViT"]][seed % 4])
        return cls(
            way,
            family,
            head=draw.choice(HEADS[family]),
            is_tied=draw.random() < 0.5,
            labels=None if family == "GPT2" else draw.choice([None, None, 3]),
            added_tokens=0 if family == "ViT" else draw.choice([0, 2]),
            dtype=draw.choice(["float32", "bfloat16", "float16"]),
            bits=draw.choice([None, None, 8, 4]),
            adapters=[
                {"rank": draw.choice([1, 2, 3]), "alpha": draw.choice([1, 2.5, 8]), "dropout": 0.1}
                for _ in range(draw.randint(way == "adapter", 3))
            ],
        )

    @property
    def inputs(self):
        """With the last token of the vocabulary."""
        ids = np.where(IDS == 30, 36 + self.added_tokens, IDS)
        return (IMAGES,) if self.family == "ViT" else (ids, MASK)

    @property
    def their_class(self):
        new = "ForImageClassification" if self.family == "ViT" else SEQUENCE
        return getattr(T, self.family + (new if self.labels else self.head))

    def base(self, folder, seed):
        """A new head is drawn from `seed`."""
        model = from_pretrained(folder, num_labels=self.labels, dtype=self.dtype, progress=False)
        return model.init(jax.random.key(seed))

    def quantized(self, model):
        return nn.quantize(model, bits=self.bits) if self.bits else model

    def edited(self, model, seed):
        """The same layers for any `seed`, with other values in the new arrays."""
        values, layout = np.random.default_rng(seed), random.Random(repr(self))

        def noise(shape, dtype):
            return (0.2 * values.standard_normal(shape)).astype(dtype)

        tables = {k: x for k, x in ex.params(model).items() if len(x) == 37 and self.added_tokens}
        rows = {k: noise((self.added_tokens, *x.shape[1:]), x.dtype) for k, x in tables.items()}
        model = ex.replace(model, {k: np.concatenate([x, rows[k]]) for k, x in tables.items()})
        model = self.quantized(model)
        free = [k for k, x in ex.modules(model).items() if type(x).__name__.endswith("Linear")]
        free = [path for path in free if not path.startswith(model.classifiers)]
        layout.shuffle(free)
        if layout.random() < 0.5:
            free.sort(key=lambda path: not path.endswith(("lm_head", "decoder")))
        for settings in self.adapters:
            model = nn.add_lora(model, free.pop(0), free.pop(0), **settings)
        if self.adapters:
            extras = [layout.choice(list(ex.params(model))), next(iter(ex.params(model)))]
            for path in (x for x in extras if layout.random() < 0.5):
                model = ex.unfreeze(model, path)
            trained = ex.trainable(model)
            model = ex.replace(model, {k: noise(x.shape, x.dtype) for k, x in trained.items()})
        return model.eval()


def widened(model):
    """Half-precision arithmetic differs between the libraries. The weights must not."""
    return ex.cast(model, jnp.float32)


def adapters_in(model):
    layers = ((k, x) for k, x in ex.modules(model).items() if isinstance(x, nn.LoRA))
    return {model.torch_name(k): (x.rank, x.alpha, x.dropout.p) for k, x in layers}


def check_file(case, model, folder):
    ex.save(model, folder / "file")
    again = ex.load(case.edited(case.base(folder / "base", 1), 1), folder / "file")
    np.testing.assert_equal(*(jax.device_get(dict(ex.to_record(x))) for x in (again, model)))
    assert jax.tree.structure(again) == jax.tree.structure(model)


def check_folder(case, model, folder):
    model.save_pretrained(folder / "saved", 6000 if case.way == "sharded" else "1GB")
    assert (folder / "saved" / "model.safetensors").exists() == (case.way == "whole")
    expected = run(widened(model), *case.inputs)
    theirs = case.their_class.from_pretrained(folder / "saved", dtype=torch.float32)
    assert_close(output(theirs, *case.inputs), expected, MASK)
    assert_close(run(from_pretrained(folder / "saved"), *case.inputs), expected, MASK)

    before, after = (T.AutoConfig.from_pretrained(folder / x).to_dict() for x in ("base", "saved"))
    before["architectures"] = [case.their_class.__name__]
    if case.family != "ViT":
        before["vocab_size"] += case.added_tokens
    if case.labels:
        assert len(after["id2label"]) == case.labels
    changed = {"_name_or_path", "dtype", "tie_word_embeddings"}
    changed |= {"id2label", "label2id"} if case.labels else set()
    assert {k: after[k] for k in before.keys() - changed} == {
        k: before[k] for k in before.keys() - changed
    }
    assert after["dtype"] == ("float32" if case.adapters or case.bits else case.dtype)


def check_adapter(case, model, folder):
    save_adapter(model, folder / "saved")
    expected = run(widened(nn.dequantize(model)), *case.inputs)
    again = load_adapter(case.quantized(case.base(folder / "base", 1)), folder / "saved")
    assert_close(run(widened(nn.dequantize(again)), *case.inputs), expected, MASK)
    assert adapters_in(again) == adapters_in(model)
    assert ex.trainable(again).keys() == ex.trainable(model).keys()
    load_adapter(from_pretrained(folder / "base", num_labels=case.labels), folder / "saved")
    save_adapter(again, folder / "again")
    configs = ((folder / x / "adapter_config.json").read_text() for x in ("saved", "again"))
    assert json.loads(next(configs)) == json.loads(next(configs))

    # transformers gets the base with the same rounding, and with another new head.
    nn.dequantize(case.quantized(case.base(folder / "base", 2))).save_pretrained(folder / "rounded")
    base = case.their_class.from_pretrained(folder / "rounded", dtype=torch.float32)
    if case.added_tokens:
        base.resize_token_embeddings(37 + case.added_tokens, mean_resizing=False)
        if case.family == "Roberta" and hasattr(base, "lm_head") and not case.is_tied:
            # transformers forgets to resize this bias, which an untied head does not use.
            base.lm_head.bias = torch.nn.Parameter(torch.zeros(37 + case.added_tokens))
    theirs = peft.PeftModel.from_pretrained(base, folder / "saved")
    assert_close(output(theirs, *case.inputs), expected, MASK)
    assert adapters_in(model) == {
        name: (x.r["default"], x.lora_alpha["default"], x.lora_dropout["default"].p)
        for name, x in theirs.get_base_model().named_modules()
        if isinstance(x, peft.tuners.lora.LoraLayer)
    }


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "seed", [pytest.param(x, marks=[pytest.mark.slow] * (x >= QUICK)) for x in range(ALL)]
)
def test_an_edited_model_is_read_back_alike(seed, tmp_path):
    case = Case.drawn(seed)
    print(case)
    torch.manual_seed(seed)
    settings = {} if case.family == "ViT" else {"tie_word_embeddings": case.is_tied}
    settings |= {"pad_token_id": 1} if case.family in DECODERS else {}
    saved(tmp_path / "base", case.family, case.head, **settings)
    model = case.edited(case.base(tmp_path / "base", 0), 0)
    check = {"file": check_file, "adapter": check_adapter}.get(case.way, check_folder)
    check(case, model, tmp_path)
