import jax
import pytest


@pytest.fixture(autouse=True, scope="package")
def _accelerator():
    if jax.default_backend() == "cpu":
        pytest.skip("there is no accelerator to compare with the CPU")
