"""Tries model types of transformers at a tiny size: outputs, gradients, greedy tokens, and a save.

python -m benchmarks.census                        # every type, with each of its heads below
python -m benchmarks.census gemma2 mamba --heads causal_lm
python -m benchmarks.census --part 1/2             # half of them, beside another process
"""

import argparse
import collections
import logging
import tempfile
import time
import traceback
import warnings

import jax
import torch
import transformers
from transformers.models.auto import modeling_auto

import embrax as ex
from benchmarks.census import trials
from benchmarks.census.tiny import tiny_module
from embrax.models.from_transformers.skeleton import class_names

HEADS = "causal_lm", "seq2seq", "masked_lm", "sequence", "image", "ctc", "audio"
ROWS = {head: head for head in HEADS} | {"image_text": "causal_lm", "other": None}
"""Models of images and text are tried on text, and the other types without a head."""
TRIALS = "loads", "matches", "generates", "saves"


def try_type(kind, head, folder, wanted=TRIALS, shows_errors=False):
    """By trial: "yes", "refused: ...", "WRONG: ..." or "failed: ..."."""
    try:
        module = tiny_module(kind, head)
        inputs = trials.inputs_for(module)
        module.save_pretrained(f"{folder}/theirs")
        module = type(module).from_pretrained(f"{folder}/theirs")
    except Exception as error:
        return {"PyTorch": f"{type(error).__name__}: {error}"}
    results, model = {}, None

    def load():
        nonlocal model
        model = ex.models.from_pretrained(f"{folder}/theirs", progress=False, convert=True)

    steps = {
        "loads": load,
        "matches": lambda: trials.outputs_and_gradients(model, module, inputs),
        "generates": lambda: trials.greedy_tokens(model, module, inputs),
        "saves": lambda: trials.saved_and_read_back(model, module, inputs, f"{folder}/ours"),
    }
    for name in (x for x in wanted if x != "generates" or head in HEADS[:2]):
        try:
            results[name] = steps[name]() or "yes"
        except Exception as error:
            kinds = {ex.EmbraxError: "refused", AssertionError: "WRONG", Exception: "failed"}
            verdict = next(x for cls, x in kinds.items() if isinstance(error, cls))
            results[name] = f"{verdict}: {error}"
            if shows_errors:
                traceback.print_exception(error, limit=-6)
        if model is None:
            break
    if hasattr(model, "why_uncached"):
        results["has a cache"] = model.why_uncached or "yes"
    return results


def rows_of(kind):
    rows = [head for head in HEADS if class_names(kind, head)]
    if "causal_lm" in rows and kind not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        rows[0] = "image_text"
    return rows or ["other"] * bool(class_names(kind, None))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="by default all")
    parser.add_argument("--heads", nargs="+", default=ROWS, choices=ROWS)
    parser.add_argument("--trials", nargs="+", default=TRIALS, choices=TRIALS)
    parser.add_argument("--part", default="1/1", help="every n-th type, from the k-th: k/n")
    parser.add_argument("--tracebacks", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    first, every = map(int, options.part.split("/"))
    kinds = options.types or sorted(transformers.CONFIG_MAPPING)
    cases = [(kind, row) for row in options.heads for kind in kinds if row in rows_of(kind)]
    counts = collections.defaultdict(collections.Counter)
    for kind, head in cases[first - 1 :: every]:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            wanted = dict.fromkeys(["loads", *options.trials])
            results = try_type(kind, ROWS[head], folder, wanted, options.tracebacks)
        jax.clear_caches()
        notes = "".join(
            f" | {k}: {' '.join(x.split())[:330]}" for k, x in results.items() if x != "yes"
        )
        print(f"{kind} {head} {time.perf_counter() - start:.0f} s{notes}", flush=True)
        counts[head].update(["types", *["run in PyTorch"] * ("PyTorch" not in results)])
        counts[head].update(name for name, x in results.items() if x == "yes")
        counts[head]["wrong"] += any(x.startswith("WRONG") for x in results.values())
    columns = "types", "run in PyTorch", *TRIALS, "has a cache", "wrong"
    print("\n| head | " + " | ".join(columns) + " |\n" + "|---" * (len(columns) + 1) + "|")
    for head, found in counts.items():
        print(f"| {head} | " + " | ".join(str(found[x]) for x in columns) + " |")


if __name__ == "__main__":
    main()
