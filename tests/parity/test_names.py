"""Each public name of PyTorch's three namespaces exists, or the manual gives its equivalent."""

import fnmatch
import inspect
import pkgutil
import re
from pathlib import Path

import torch

from embrax import nn
from tests.parity.table.samples import TABLE
from tests.parity.test_module_table import described

SPACES = {
    "nn": (nn, torch.nn),
    "F": (nn.functional, torch.nn.functional),
    "nn.init": (nn.init, torch.nn.init),
}
MANUAL = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text()
SECTION = MANUAL.partition("## Names that embrax lacks")[2].partition("\n## ")[0]
ROWS = re.findall(r"(?m)^\| (`.*?) \| \S.* \|$", SECTION)
LISTED = [name for row in ROWS for name in re.findall("`(.*?)`", row)]


def is_public(name, value):
    """Leaves out constants, and what a file merely imports for its own use."""
    home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None) or ""
    is_function = inspect.isbuiltin(value) and home in ("torch", "torch._C._nn")
    is_own = home.startswith("torch.nn") or "boolean_dispatch.<locals>" in repr(value)
    return not name.startswith("_") and (is_function or is_own)


NAMES = {
    f"{space}.{name}": (getattr(ours, name, None), value)
    for space, (ours, theirs) in SPACES.items()
    for name, value in vars(theirs).items()
    if is_public(name, value)
}
# A submodule is an attribute only once imported, and embrax's files share some names by chance.
NAMES |= {
    f"nn.{name}": (getattr(nn, name) if name in ("functional", "init", "utils") else None, None)
    for _, name, _ in pkgutil.iter_modules(torch.nn.__path__)
    if not name.startswith("_")
}
ABSENT = [name for name, (ours, _) in NAMES.items() if ours is None]


def test_every_name_exists_or_has_an_equivalent():
    assert {"nn.Parameter", "F.relu_", "F.conv2d", "F.max_pool2d", "nn.init.eye_"} <= set(NAMES)
    assert [x for x in ABSENT if not any(fnmatch.fnmatchcase(x, row) for row in LISTED)] == []


def test_the_manual_lists_only_names_that_are_absent():
    assert [row for row in LISTED if not fnmatch.filter(ABSENT, row)] == []


def test_each_in_place_name_has_its_plain_form():
    in_place = [name for name in ABSENT if name.endswith("_")]
    owners = [(SPACES[space][0], name) for space, _, name in (x.rpartition(".") for x in in_place)]
    assert len(owners) > 15
    assert [name for ours, name in owners if not hasattr(ours, name[:-1])] == []


def test_the_manual_counts_the_classes():
    classes = [name for name, (_, theirs) in NAMES.items() if inspect.isclass(theirs)]
    present = [name for name in classes if name.startswith("nn.") and name not in ABSENT]
    total = sum(name.startswith("nn.") for name in classes)
    assert f"{len(present)} of the {total} classes" in MANUAL


def pairs_outside_the_table():
    for name, (ours, theirs) in NAMES.items():
        if inspect.isfunction(ours) and inspect.isfunction(theirs) and name.startswith("F."):
            # A max pool hides its arguments, which are those of its twin.
            yield name, ours, NAMES.get(name + "_with_indices", (None, theirs))[1]
        elif inspect.isclass(ours) and issubclass(theirs, torch.nn.Module):
            yield from [] if name[3:] in TABLE else [(name, ours.__init__, theirs.__init__)]
    for name in ("weight_norm", "spectral_norm", "remove_weight_norm", "remove_spectral_norm"):
        yield name, getattr(nn.utils, name), getattr(torch.nn.utils, name)


def test_arguments_have_the_same_names_order_and_defaults():
    wrong = {}
    for name, *pair in pairs_outside_the_table():
        ours, theirs = ([*map(described, inspect.signature(x).parameters.values())] for x in pair)
        if ours[: len(theirs)] != theirs:
            wrong[name] = ours, theirs
    assert wrong == {}
