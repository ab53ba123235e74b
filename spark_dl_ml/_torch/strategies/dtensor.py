"""What the strategies share whose parameters are distributed tensors."""

from collections.abc import Callable
from math import prod
from typing import Any, cast

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from spark_dl_ml._core.config import TrainConfig
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._torch import internals
from spark_dl_ml._torch.gradients import Gradients
from spark_dl_ml._torch.strategies.split import Split
from spark_dl_ml._torch.strategies.split_gradients import SplitGradients

_NEED_WHOLE_TENSORS = ("Adafactor", "Muon", "SparseAdam")


class DTensorStrategy(Split):
    @classmethod
    def check(cls, network: nn.Module, config: TrainConfig) -> None:
        if (name := config.optimizer.cls.__name__) in _NEED_WHOLE_TENSORS:
            raise ConfigError(f"optimizer {name} cannot be combined with {cls.param}. Use 'zero1'.")
        super().check(network, config)

    def _mesh(self, *shape: int) -> DeviceMesh:
        names = ("replicas", "parts")[-len(shape) :]
        mesh = init_device_mesh(self._group.device.type, shape, mesh_dim_names=names)
        self._group.share_timeout(mesh.get_all_groups())
        return mesh

    def _gradients(self, add_up: Callable[[], None]) -> Gradients:
        world = self._group.world
        copies = {each: world // _count_pieces(each) for each in self._network.parameters()}
        return SplitGradients(copies, self._group, add_up)

    def _whole(self, name: str, parameter: Tensor) -> Tensor:
        if not isinstance(parameter, DTensor):
            return parameter
        return cast(DTensor, parameter.to(self._group.device)).full_tensor()


def own_output(module: nn.Module, inputs: object, output: object) -> object:
    """A forward hook that copies a view, as changing one in place would cut the backward pass."""
    return output.clone() if isinstance(output, Tensor) and internals.is_view(output) else output


def _count_pieces(tensor: Any) -> int:
    axes = enumerate(getattr(tensor, "placements", ()))
    return prod(tensor.device_mesh.size(axis) for axis, each in axes if hasattr(each, "dim"))
