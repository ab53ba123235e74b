"""Keeps what trains in float32. In half precision most of an optimizer's steps are rounded away."""

from torch import Tensor, nn

from spark_dl_ml._torch.forward import is_half

_STORED_AS = "stored_as"


def trained_in_half(network: nn.Module) -> list[str]:
    named = network.named_parameters()
    return [name for name, each in named if each.requires_grad and is_half(each)]


def widen(network: nn.Module) -> None:
    """Convert a network in place, if a weight that trains is in half precision.

    Frozen layers are converted too, as they exchange tensors with the others. A network whose
    trainable weights are float32 already, as peft's adapters are, casts between the two itself.
    """
    if trained_in_half(network):
        for tensor in filter(is_half, [*network.parameters(), *network.buffers()]):
            setattr(tensor, _STORED_AS, tensor.dtype)
            tensor.data = tensor.data.float()


def as_stored(tensor: Tensor) -> Tensor:
    """Return a tensor in the type that it had before `widen`."""
    return tensor.to(getattr(tensor, _STORED_AS, tensor.dtype))
