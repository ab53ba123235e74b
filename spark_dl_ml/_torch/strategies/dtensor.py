"""What the strategies share whose parameters are distributed tensors."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from spark_dl_ml._core.config import TrainConfig
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._torch import internals, state
from spark_dl_ml._torch.gradients import GradientSum, scale_down, sparse_parameters
from spark_dl_ml._torch.group import Group, connect_to_itself
from spark_dl_ml._torch.strategies.split import Split

_NEED_WHOLE_TENSORS = ("Adafactor", "Muon", "SparseAdam")


class DTensorStrategy(Split):
    param: str

    @classmethod
    def check(cls, network: nn.Module, config: TrainConfig) -> None:
        if (name := config.optimizer.cls.__name__) in _NEED_WHOLE_TENSORS:
            raise ConfigError(f"optimizer {name} cannot be combined with {cls.param}. Use 'zero1'.")
        if any(isinstance(each, torch.jit.ScriptModule) for each in network.modules()):
            raise ConfigError(f"{cls.param} cannot split TorchScript. Use strategy 'zero1'.")
        if sparse_parameters(network):
            raise ConfigError(f"{cls.param} cannot train sparse embeddings. Pass sparse=False.")

    def _mesh(self, *shape: int) -> DeviceMesh:
        if self._group.world == 1:
            connect_to_itself(self._group.device)
        names = ("replicas", "parts")[-len(shape) :]
        mesh = init_device_mesh(self._group.device.type, shape, mesh_dim_names=names)
        self._group.share_timeout(mesh.get_all_groups())
        return mesh

    def _whole(self, name: str, parameter: Tensor) -> Tensor:
        if not isinstance(parameter, DTensor):
            return parameter
        return cast(DTensor, parameter.to(self._group.device)).full_tensor()


def own_output(module: nn.Module, inputs: object, output: object) -> object:
    """A forward hook that copies a view, as changing one in place would cut the backward pass."""
    return output.clone() if isinstance(output, Tensor) and internals.is_view(output) else output


class DTensorGradients:
    """Sums gradients over `replicas`, and clips them over the `parts` that split a tensor."""

    are_dense = True

    def __init__(self, parameters: Iterable[nn.Parameter], parts: Group, replicas: Group) -> None:
        self._parameters, self._parts, self._replicas = list(parameters), parts, replicas
        self._whole = GradientSum(
            (p for p in self._parameters if not isinstance(p, DTensor)), replicas
        )

    def overlapping(self) -> AbstractContextManager[None]:
        return nullcontext()

    def __call__(self) -> None:
        self._whole()
        for each in self._parameters:
            if isinstance(each, DTensor) and isinstance(each.grad, DTensor):
                if each.grad.placements != each.placements:
                    each.grad = each.grad.redistribute(placements=each.placements)
                self._replicas.sum(state.piece_of(each.grad)["values"])

    def scale(self, factor: Tensor) -> None:
        for gradient in (each.grad for each in self._parameters if each.grad is not None):
            values = state.piece_of(gradient)["values"]
            values.mul_(factor.to(values.device))

    def clip(self, max_norm: float) -> None:
        split, whole = list[Tensor](), list[Tensor]()
        for gradient in (each.grad for each in self._parameters if each.grad is not None):
            is_split = any(each.is_shard() for each in getattr(gradient, "placements", ()))
            (split if is_split else whole).append(state.piece_of(gradient)["values"])
        own, shared = (nn.utils.get_total_norm(each).square().cpu() for each in (split, whole))
        scale_down(split + whole, (self._parts.sum(own) + shared).sqrt(), max_norm)
