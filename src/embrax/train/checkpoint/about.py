"""What a checkpoint knows of its run beside the arrays, and saying how a resume differs."""

from typing import Any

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
    if (pairs := entries(value)) is not None:
        return f"({', '.join(_text(item) for _, item in pairs)})"
    own = getattr(value, "__dict__", {}).items() if not callable(value) else ()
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
    return {"model": model, "optimizer": numbers, "optax": optax.__version__}


def warn_of_differences(label: str, saved: dict[str, Any], structure: Structure) -> None:
    """A later release may give a layer more settings, so those that one side lacks pass."""
    own = about(structure)
    changed = [
        f"{path} is {own['model'][path]} here, but was {text}"
        for path, text in saved["model"].items()
        if own["model"].get(path, text) != text
    ]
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
