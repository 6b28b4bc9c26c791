import pytest
import torch

# Its threads spin after each call, and take the cores that XLA compiles on.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)
