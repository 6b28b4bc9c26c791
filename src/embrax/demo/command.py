"""The demo's command line."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import optax

import embrax as ex
from embrax.core.checks import import_extra, require_positive
from embrax.demo.digits import load_dataset
from embrax.demo.model import DigitNet, loss_fn, metric_fn
from embrax.records.atomic import require_writable

_STRATEGIES: dict[str, Callable[[str, str | None], ex.Strategy]] = {
    "sync": lambda reduce, engine: ex.Synchronous(reduce, engine=engine or "pmap"),
    "jit": lambda reduce, engine: ex.Synchronous(reduce, engine=engine or "jit"),
    "local": lambda reduce, engine: ex.LocalSGD(sync_every=4),
    "async": lambda reduce, engine: ex.Asynchronous(1, reduce, engine=engine or "jit"),
    "sharded": lambda reduce, engine: ex.Sharded(engine=engine or "jit"),
}
_LONG_NAMES = {"synchronous": "sync", "localsgd": "local", "asynchronous": "async"}


def _strategy_name(text: str) -> str:
    name = text.lower().replace("-", "").replace("_", "")
    return _LONG_NAMES.get(name, name)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m embrax.demo",
        description="Trains a small CNN on all devices, saves it, and tests the loaded copy.",
    )
    add = parser.add_argument
    add("--data", type=Path, metavar="FILE.npz", help="images x and labels y (default: UCI digits)")
    add("--cpu-devices", type=int, metavar="N", help="split the CPU (2 without an accelerator)")
    add("--epochs", type=int, default=10, help="passes over the training data (10)")
    add("--strategy", type=_strategy_name, choices=_STRATEGIES, default="sync")
    add("--engine", choices=("pmap", "jit"), help="pmap for --strategy sync, and else jit")
    add("--reduce", choices=("mean", "sum"), default="mean", help="how gradients are combined")
    add(
        "--autocast",
        nargs="?",
        const="bfloat16",
        choices=("bfloat16", "float16"),
        help="train and test in mixed precision (bfloat16)",
    )
    add("--out", type=Path, default=Path("digits.safetensors"), metavar="FILE", help="the weights")
    add("--plot", type=Path, nargs="?", const=Path("curves.png"), metavar="FILE", help="the curves")
    add("--compilation-cache", type=Path, metavar="DIR", help="keep compiled programs here")
    options = parser.parse_args(argv)
    if options.reduce == "sum" and options.strategy in ("local", "sharded"):
        parser.error(f"--reduce sum does not apply to --strategy {options.strategy}")
    if options.engine and options.strategy == "local":
        parser.error("--engine does not apply to --strategy local")
    return options


def _train(options: argparse.Namespace) -> int:
    require_positive("--epochs", options.epochs)
    if options.cpu_devices is not None:
        jax.config.update(
            "jax_num_cpu_devices", require_positive("--cpu-devices", options.cpu_devices)
        )
        jax.config.update("jax_platforms", "cpu")
    elif "JAX_NUM_CPU_DEVICES" not in os.environ:
        jax.config.update("jax_num_cpu_devices", 2)
    ex.init_processes()
    if options.compilation_cache:
        ex.use_compilation_cache(options.compilation_cache.expanduser())
    out = options.out.expanduser()
    out = out / "digits.safetensors" if out.is_dir() else out
    require_writable(out.parent, "The folder of --out")
    if options.plot:
        import_extra("matplotlib", "plot")
        require_writable(options.plot.expanduser().parent, "The folder of --plot")

    train, test, classes = load_dataset(options.data and options.data.expanduser())
    strategy = _STRATEGIES[options.strategy](options.reduce, options.engine)
    lazy = DigitNet(train["x"].shape[1], min(train["x"].shape[2:]), classes)
    model = lazy.init(jax.random.key(0), train["x"][:2])
    engine = f", engine {strategy.engine}" if hasattr(strategy, "engine") else ""
    print(
        f"Training {ex.num_params(model):,} parameters on {len(train['y']):,} images, on "
        f"{strategy.num_devices} {jax.default_backend()} devices ({type(strategy).__name__}"
        f"{engine})"
    )
    batch_size = min(64, len(train["y"]))
    loader = ex.DataLoader(train, batch_size, shuffle=True, drop_last=True)
    schedule = optax.cosine_decay_schedule(3e-3, options.epochs * len(loader))
    optimizer = optax.adamw(schedule, weight_decay=1e-2, mask=ex.decay_mask(model))
    state = ex.TrainState.create(model, optimizer, jax.random.key(1))
    settings = {"strategy": strategy, "autocast": options.autocast}
    result = ex.fit(state, loss_fn, loader, epochs=options.epochs, log_every=20, **settings)
    ex.save(result.state.model, out)
    print(f"Saved {out}")
    if options.plot and jax.process_index() == 0:
        result.history.plot(options.plot)
        print(f"Saved {options.plot}")
    scores = ex.evaluate(ex.load(lazy, out), metric_fn, ex.DataLoader(test, 500), **settings)
    print(f"test accuracy: {scores['accuracy']:.4f}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    try:
        return _train(options)
    except (ex.EmbraxError, OSError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
