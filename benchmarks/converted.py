"""Converted models: Whisper and T5 beside transformers, and SmolLM2 beside the hand-written one.

python -m benchmarks.converted [PART ...]

The parts are whisper, whisper-beams, t5, t5-beams, smollm2, smollm2-lora and loading. Whisper and
T5 are the real ones, and their tokens are checked first.
"""

import functools
import sys
import tempfile
import time

import numpy as np
import torch
import transformers

import embrax as ex
from benchmarks import timing
from benchmarks.real_size import KEY, RNG, steps
from benchmarks.workloads import NEW_TOKENS, SMOLLM2

WHISPER, T5 = "openai/whisper-tiny", "google-t5/t5-small"
TEXT = "translate English to German: The old house by the river was sold to a young family in May."


@functools.cache
def pair(name):
    auto = "AutoModelForSpeechSeq2Seq" if name == WHISPER else "AutoModelForSeq2SeqLM"
    theirs = getattr(transformers, auto).from_pretrained(name)
    return ex.models.from_pretrained(name, progress=False), theirs


def generation(name, beams):
    model, twin = pair(name)
    if name == WHISPER:
        inputs = 0.3 * RNG.standard_normal((1, 80, 3000), np.float32)
    else:
        inputs = transformers.AutoTokenizer.from_pretrained(name)([TEXT], return_tensors="np")
        inputs = inputs["input_ids"]
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "num_beams": beams}
    # Whisper's generate would otherwise go on from any timestamp that noise makes it write.
    own = {"force_unique_generate_call": True} if name == WHISPER else {}

    @torch.inference_mode()
    def theirs():
        return twin.generate(torch.from_numpy(inputs), **options, **own)[:, -NEW_TOKENS:]

    np.testing.assert_array_equal(theirs(), model.generate(inputs, **options)[:, -NEW_TOKENS:])
    return {"embrax": lambda: model.generate(inputs, **options), "transformers": theirs}


@functools.cache
def smollm2():
    with tempfile.TemporaryDirectory() as folder:
        ex.models.Llama(**SMOLLM2).init(KEY).save_pretrained(folder)
        load = functools.partial(ex.models.from_pretrained, folder, progress=False)
        return {"embrax": load(convert=True), "hand-written": load()}


def smollm2_generation():
    ids = RNG.integers(3, 49152, (1, 16))
    options = {"max_new_tokens": NEW_TOKENS, "stop_at_eos": False}
    return {name: functools.partial(x.generate, ids, **options) for name, x in smollm2().items()}


def smollm2_lora():
    ids = RNG.integers(3, 49152, (2, 128))

    def stepping(model):
        model = ex.nn.add_lora(model, "*.q_proj", "*.v_proj").init(KEY).train()
        return steps((model, {}), (ids,), lambda m, x: m.loss(x), None)["embrax"]

    return {name: stepping(model) for name, model in smollm2().items()}


def loading():
    twin, ids = pair(T5)[1], torch.ones(2, 9, dtype=torch.long)
    inputs = {"input_ids": ids, "decoder_input_ids": ids[:, :5].clone(), "use_cache": False}
    free = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    shapes = {"input_ids": free, "decoder_input_ids": free, "use_cache": None}
    start = time.perf_counter()
    for training in (True, False):
        torch.export.export(twin.train(training), (), inputs, dynamic_shapes=shapes, strict=False)
    middle = time.perf_counter()
    ex.models.from_pretrained(T5, progress=False)
    exporting, converting = middle - start, time.perf_counter() - middle
    print(f"t5-small loads in {converting:.1f} s, {converting / exporting:.2f}x its two exports\n")


PARTS = {
    "whisper": lambda: generation(WHISPER, 1),
    "whisper-beams": lambda: generation(WHISPER, 4),
    "t5": lambda: generation(T5, 1),
    "t5-beams": lambda: generation(T5, 4),
    "smollm2": smollm2_generation,
    "smollm2-lora": smollm2_lora,
}

if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    chosen = sys.argv[1:] or [*PARTS, "loading"]
    timing.compare({name: PARTS[name] for name in chosen if name != "loading"}, rounds=5)
    if "loading" in chosen:
        loading()
