"""The rules that the simulated GPU enforces. On a real GPU, these show that they are CUDA's."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.gpu

MISTAKES = {
    "input": lambda x: nn.Linear(3, 1).cuda()(x.cpu()),
    "network": lambda x: nn.Linear(3, 1)(x),
    "class_weights": lambda x: F.cross_entropy(x, x.argmax(1), torch.ones(3)),
    "running_total": lambda x: torch.zeros(3).add_(x[0]),
    "joining": lambda x: torch.cat([x, x.cpu()]),
    "numpy": lambda x: x.numpy(),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_tensor_on_the_wrong_device_is_an_error(mistake):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        MISTAKES[mistake](torch.ones(2, 3, device="cuda"))


def test_a_scalar_and_an_index_may_be_on_the_cpu():
    result = (torch.ones(2, 3, device="cuda") * torch.tensor(2.0))[torch.tensor([1])]
    assert (result.device.type, result.tolist()) == ("cuda", [[2, 2, 2]])
