"""What a checkpoint knows of its run beside the arrays, and saying how a resume differs."""

import functools
from typing import Any

import jax
import optax

from embrax.core.errors import warn
from embrax.core.node import layout_of, members, modules
from embrax.core.paths import join
from embrax.core.static import Static, entries
from embrax.train.state.optimizers import states_in
from embrax.train.state.structure import Structure

_MOST_LISTED = 5


def _text(value: Any) -> str:
    """The same in every process, so no addresses."""
    if value is None or isinstance(value, bool | int | float | str):
        return repr(value)
    if isinstance(value, functools.partial):
        return f"{_text(value.func)} with {_text((value.args, value.keywords))}"
    if getattr(value, "__name__", None) == "<lambda>":
        return f"a lambda of {_text((value.__code__.co_names, value.__code__.co_consts))}"
    if (pairs := entries(value)) is not None:
        return f"({', '.join(_text(item) for _, item in pairs)})"
    own = getattr(value, "__dict__", {}).items() if not callable(value) else ()
    # What a dataclass keeps out of its repr, such as the folder that it came from, is no setting.
    hidden = {k for k, x in getattr(value, "__dataclass_fields__", {}).items() if not x.repr}
    own = [(k, x) for k, x in own if k not in hidden]
    settings = ", ".join(f"{k}={x!r}" for k, x in own if isinstance(x, bool | int | float | str))
    return getattr(value, "__name__", f"{type(value).__name__}({settings})")


def about(structure: Structure) -> dict[str, Any]:
    model = {}
    for path, node in modules(structure.outline()):
        model[path or "the model"] = type(node).__name__
        held = {**layout_of(node).statics, **{name: x for name, x, _ in members(node)}}
        statics = ((k, x) for k, x in held.items() if isinstance(x, Static) and k != "remat")
        model |= {join(path, name): _text(x.value) for name, x in statics}
    numbers = list(map(repr, structure.optimizer_settings))
    return {
        "model": model,
        "modules": len(modules(structure.outline())),
        "optimizer": numbers,
        "update": structure.optimizer_digest,
        "optax": optax.__version__,
        "jax": jax.__version__,
    }


def warn_of_differences(label: str, saved: dict[str, Any], structure: Structure) -> None:
    """A later release may give a layer more settings, so those that one side lacks pass."""
    own = about(structure)
    changed = [
        f"{path} is {own['model'][path]} here, but was {text}"
        for path, text in saved["model"].items()
        if own["model"].get(path, text) != text
    ]
    if own["modules"] != saved["modules"]:
        changed.append(f"it has {own['modules']} modules here, but had {saved['modules']}")
    if changed:
        warn(
            f"{label} is from a model with other settings: {'; '.join(changed[:_MOST_LISTED])}. "
            "Its weights go on in the new model. To start afresh, use another folder."
        )
    new, old = (
        [x for x in a["optimizer"] if x not in b["optimizer"]]
        for a, b in ((own, saved), (saved, own))
    )
    if (new or old) and own["optax"] == saved["optax"]:
        is_injected = any(hasattr(x, "hyperparams") for x in states_in(structure.numbered_moments))
        outcome = "The new ones apply from here on"
        if is_injected:
            outcome = "Injected ones keep their saved values, until you set them in state.opt_state"
        warn(
            f"{label} is from an optimiser with other hyperparameters, such as its learning rate: "
            f"it had {', '.join(old) or 'none'} where this one has {', '.join(new) or 'none'}. "
            f"{outcome}. To start afresh, use another folder."
        )
    elif own["update"] != saved["update"] and all(own[x] == saved[x] for x in ("optax", "jax")):
        warn(
            f"{label} is from an optimiser that updates in another way, as with another mask, "
            "Nesterov's momentum, or other weights frozen. The new one applies from here on. To "
            "start afresh, use another folder."
        )
