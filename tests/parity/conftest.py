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
    """Its name. A mirror of the Hub may not have it, and any other failure fails the test."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        hf_hub_download(name, "config.json")
    except (errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
        answer = getattr(error, "response", getattr(error.__cause__, "response", None))
        if getattr(answer, "status_code", None) != 404:
            raise
        pytest.skip(f"The Hub does not have {name}: {error}")
    return name
