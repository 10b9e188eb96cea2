import pytest
import torch


@pytest.fixture(scope="session")
def gpu():
    """The last one, so that a kernel launched on the current GPU instead of its tensors' would show."""
    if not torch.cuda.is_available():
        pytest.exit("These tests need an NVIDIA GPU, and torch finds none.", returncode=2)
    return torch.device("cuda", torch.cuda.device_count() - 1)
