"""SmolLM2-135M beside transformers and peft, and a converted BERT beside our own, in float32.

python -m benchmarks.language [PART ...]

The parts are generate, generate-batch, lora-step and converted-bert. The weights are random.
"""

import sys
import tempfile

import numpy as np
import peft
import torch
import transformers

import embrax as ex
from benchmarks import timing
from benchmarks.real_size import KEY, RNG, steps
from benchmarks.workloads import NEW_TOKENS, SMOLLM2


def models(family="Llama", head="ForCausalLM", sizes=SMOLLM2):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**sizes)
    twin = getattr(transformers, family + head)(config).eval()
    with tempfile.TemporaryDirectory() as folder:
        twin.save_pretrained(folder)
        return ex.models.from_pretrained(folder, progress=False), twin


def generation(batch, length):
    (model, twin), ids = models(), RNG.integers(3, 49152, (batch, length))
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "pad_token_id": 0}

    @torch.inference_mode()
    def theirs():
        return twin.generate(torch.from_numpy(ids), **options)

    np.testing.assert_array_equal(theirs(), model.generate(ids, **options))
    return {"embrax": lambda: model.generate(ids, **options), "transformers": theirs}


def lora_step():
    (model, twin), ids = models(), RNG.integers(3, 49152, (2, 128))
    model = ex.nn.add_lora(model, "*.q_proj", "*.v_proj").init(KEY).train()
    twin = peft.get_peft_model(twin, peft.LoraConfig(target_modules=["q_proj", "v_proj"])).train()
    return steps(
        (model, {"peft": lambda: twin}),
        (ids,),
        ex.models.Llama.loss,
        lambda m, x: m(x, labels=x, use_cache=False).loss,
    )


def converted_bert():
    """AdamW steps of BERT-base, with dropout, on 4 padded rows of 128 tokens."""
    model, twin = models("Bert", "ForSequenceClassification", {})
    mask = (np.arange(128) < np.array([[128], [100], [60], [90]])).astype(int)
    batch = RNG.integers(3, 30000, (4, 128)), mask, np.arange(4) % 2
    converted = ex.from_torch(twin, *map(torch.from_numpy, batch[:2]))

    def stepping(model, logits):
        def loss(model, ids, mask, labels):
            return ex.nn.functional.cross_entropy(logits(model(ids, mask)), labels)

        return steps((model.train(), {}), batch, loss, None)["embrax"]

    return {
        "embrax": stepping(model, lambda output: output),
        "from_torch": stepping(converted, lambda output: output.logits),
    }


PARTS = {
    "generate": lambda: generation(1, 16),
    "generate-batch": lambda: generation(8, 32),
    "lora-step": lora_step,
    "converted-bert": converted_bert,
}

if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    timing.compare({name: PARTS[name] for name in sys.argv[1:] or PARTS})
