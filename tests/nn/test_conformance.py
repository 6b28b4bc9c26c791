import collections
import dataclasses

import pytest

import embrax as ex
from embrax import nn
from embrax.testing import check_case, check_error
from tests.nn.tables import CASES, ERRORS


@pytest.mark.sampled
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_layer_conforms(case):
    report = check_case(case, skip=["accelerator"])
    assert {"reference", "train_eval"} <= set(report.passed), report.skipped


@pytest.mark.parametrize("case", ERRORS, ids=lambda case: case.name)
def test_mistake_is_refused(case):
    check_error(case)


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
