import pytest

from embrax.testing import check_case
from tests.nn.tables import CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_accelerator_agrees_with_the_cpu(case):
    assert check_case(case, only=["accelerator"]).passed == ("accelerator",)
