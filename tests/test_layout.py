import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import embrax

ROOT = Path(embrax.__file__).parent
BELOW = {
    "core": set(),
    "kernels": {"core"},
    "data": {"core"},
    "records": {"core"},
    "parallel": {"core", "kernels.switch"},
    "nn": {"core", "kernels"},
    "train": {"core", "kernels", "parallel", "records", "data"},
    "models": {"core", "kernels.rewrite", "nn", "records", "interop"},
    "interop": {"core", "nn", "kernels", "records"},
    "export": {"core", "kernels", "records"},
    "testing": {"core", "nn", "records", "parallel"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", BELOW)
def test_imports_run_downward_only(package):
    allowed = tuple(f"embrax.{name}." for name in (package, *BELOW[package]))
    for path in (ROOT / package).rglob("*.py"):
        for name in imports(path):
            # The models are examples of the public API, so they import the package as users do.
            is_public = package == "models" and name == "embrax"
            if name.split(".")[0] == "embrax" and not is_public:
                assert (name + ".").startswith(allowed), f"{path} imports {name}"


# Each part of train/ imports only those before it.
TRAIN = """
metrics decay packing structure arrays health optimizers by_hand state states results slices parts
reports loss_scale gradients strategies diagnose step measurer evaluate collectives estimate
checkpoint fit
""".split()  # noqa: SIM905


def test_imports_within_train_run_one_way():
    for path in (ROOT / "train").rglob("[!_]*.py"):
        own = path.relative_to(ROOT / "train").with_suffix("").parts[0]
        for name in (x for x in imports(path) if x.startswith("embrax.train.")):
            assert TRAIN.index(name.split(".")[2]) <= TRAIN.index(own), f"{path} imports {name}"


def test_no_file_reaches_into_another_s_private_names():
    public = {"_replace", "_asdict", "_fields", "_make", "_exit"}  # Python's own.
    for path in ROOT.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        reads = [x for x in nodes if isinstance(x, ast.Attribute) and re.match("_[^_]", x.attr)]
        own = {x.attr for x in reads if ast.unparse(x.value) in ("self", "cls", "super()")}
        own |= {x.name for x in nodes if isinstance(x, ast.FunctionDef)}
        own |= {ast.unparse(x.target) for x in nodes if isinstance(x, ast.AnnAssign)}
        assert {x.attr for x in reads} - own - public == set(), path
        assert [x for x in imports(path) if re.search(r"^embrax.*\._", x)] == [], path


def test_one_file_touches_jax_extend_and_none_its_private_modules():
    users = {
        (path.name, name.split(".")[1])
        for path in ROOT.rglob("*.py")
        for name in imports(path)
        if name.startswith(("jax.extend", "jax._src"))
    }
    assert users == {("tracing.py", "extend")}


def test_importing_loads_no_extra_starts_no_backend_and_sets_nothing():
    script = """
import os, sys, jax
before = dict(os.environ), dict(jax.config.values)
import embrax, embrax.models
extras = {"torch", "pytest", "hypothesis", "matplotlib", "huggingface_hub", "tensorboardX", "flax"}
extras |= {"onnx", "onnxruntime", "orbax", "sklearn", "treescope"}
assert not extras & set(sys.modules), extras & set(sys.modules)
assert dict(os.environ) == before[0]
assert all(jax.config.values[name] == value for name, value in before[1].items())
jax.config.update("jax_num_cpu_devices", 3)
assert len(jax.devices("cpu")) == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=200)
