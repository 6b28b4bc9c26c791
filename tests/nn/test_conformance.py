import collections
import dataclasses
import importlib
from pathlib import Path

import jax
import pytest

import embrax as ex
from embrax import nn
from embrax.testing import check_case, check_error

FAMILIES = sorted(path.stem for path in (Path(__file__).parent / "cases").glob("[!_]*.py"))
TABLES = [importlib.import_module(f"tests.nn.cases.{family}") for family in FAMILIES]
CASES = [case for table in TABLES for case in table.CASES]
ERRORS = [case for table in TABLES for case in table.ERRORS]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_layer_conforms(case):
    report = check_case(case, skip=["accelerator"])
    assert {"reference", "train_eval"} <= set(report.passed), report.skipped


@pytest.mark.parametrize("case", ERRORS, ids=lambda case: case.name)
def test_mistake_is_refused(case):
    check_error(case)


def test_accelerator_agrees_with_the_cpu():
    if jax.default_backend() == "cpu":
        pytest.skip("there is no accelerator to compare with the CPU")
    for case in CASES:
        assert check_case(case, only=["accelerator"]).passed == ("accelerator",)


def classes_under_test(case):
    """The module's class, or the classes of its fields where it only wraps them for the test."""
    model = case.make()
    if type(model).__module__.startswith("embrax."):
        return {type(model)}
    return {type(getattr(model, field.name)) for field in dataclasses.fields(model)}


def test_every_exported_layer_has_a_case():
    exported = {
        name: value
        for name, value in vars(nn).items()
        if isinstance(value, type) and issubclass(value, ex.Module) and value is not ex.Module
    }
    covered = set().union(*map(classes_under_test, CASES))
    assert len(exported) > 114
    assert [name for name, layer in exported.items() if layer not in covered] == []


def test_case_names_are_unique():
    for table in (CASES, ERRORS):
        counts = collections.Counter(case.name for case in table)
        assert [name for name, count in counts.items() if count > 1] == []
