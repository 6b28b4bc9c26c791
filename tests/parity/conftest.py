import pytest
import torch
from huggingface_hub import errors, hf_hub_download

# Its threads spin after each call, and take the cores that XLA compiles on.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def smollm2():
    """Its name. Not every mirror of the Hub has it."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        hf_hub_download(name, "model.safetensors")
    except (errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return name
