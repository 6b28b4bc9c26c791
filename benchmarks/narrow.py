"""SmolLM2-135M generating in bfloat16, 8 bits and 4 bits, beside float32 and llama.cpp.

python -m benchmarks.narrow

The weights are random. llama.cpp takes part if `llama-bench` is on the path.
"""

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import gguf
import jax
import numpy as np

import embrax as ex
from benchmarks import timing
from benchmarks.workloads import NEW_TOKENS, SMOLLM2

ROUNDS = 7


def write_q8(model, path):
    """The model as llama.cpp's Q8_0, without a tokenizer, which `llama-bench` does not need."""
    writer, depth = gguf.GGUFWriter(path, "llama"), SMOLLM2["num_hidden_layers"]
    writer.add_block_count(depth)
    writer.add_context_length(2048)
    writer.add_embedding_length(SMOLLM2["hidden_size"])
    writer.add_feed_forward_length(SMOLLM2["intermediate_size"])
    writer.add_head_count(SMOLLM2["num_attention_heads"])
    writer.add_head_count_kv(SMOLLM2["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(SMOLLM2["vocab_size"])
    writer.add_tokenizer_model("none")
    names, q8 = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, depth),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for place, weight in ex.params(model).items():
        name, weight = names.get_name(place, (".weight",)), np.asarray(weight)
        if weight.ndim == 2:
            writer.add_tensor(name, gguf.quantize(weight, q8), raw_dtype=q8)
        else:
            writer.add_tensor(name, weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_seconds(path):
    options = {"-m": path, "-p": 0, "-n": NEW_TOKENS, "-t": os.cpu_count(), "-r": 1, "-o": "json"}
    command = ["llama-bench", *(str(x) for pair in options.items() for x in pair)]
    return (
        json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))[0]["avg_ns"] / 1e9
    )


def seconds(model):
    """As `llama-bench` does, it starts from one token."""
    start = time.perf_counter()
    model.generate([[5]], NEW_TOKENS, stop_at_eos=False).block_until_ready()
    return time.perf_counter() - start


def main():
    model = ex.models.Llama(**SMOLLM2).init(jax.random.key(0))
    forms = {"float32": model, "bfloat16": ex.cast(model, "bfloat16")}
    forms |= {f"{bits} bits": ex.nn.quantize(model, bits=bits) for bits in (8, 4)}
    timers = {name: lambda x=x: seconds(x) for name, x in forms.items()}
    with tempfile.TemporaryDirectory() as folder:
        if shutil.which("llama-bench"):
            write_q8(model, path := Path(folder) / "model.gguf")
            timers["llama.cpp Q8_0"] = lambda: llama_seconds(path)
        rounds = [[timer() for timer in timers.values()] for _ in range(1 + ROUNDS)][1:]
    times = dict(zip(timers, np.transpose(rounds), strict=True))
    print(timing.machine(), "\n")
    rows = [
        (
            name,
            f"{NEW_TOKENS / np.median(x):.1f}",
            *(timing.ratio(times[k], x) for k in ("float32", "8 bits")),
        )
        for name, x in times.items()
    ]
    timing.print_table(("", "tokens a second", "speed over float32", "over 8 bits"), *rows)


if __name__ == "__main__":
    main()
