"""SmolLM2-135M in float32, with random weights: embrax beside transformers and peft.

python -m benchmarks.language [PART ...]

The parts are generate, generate-batch and lora-step.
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

SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
NEW_TOKENS = 32


def models():
    torch.manual_seed(0)
    twin = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOLLM2)).eval()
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


PARTS = {
    "generate": lambda: generation(1, 16),
    "generate-batch": lambda: generation(8, 32),
    "lora-step": lora_step,
}

if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    timing.compare({name: PARTS[name] for name in sys.argv[1:] or PARTS})
