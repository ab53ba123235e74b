"""A colwise layer's output, which stays split on its way to a rowwise one.

To the user's code it is a tensor of the whole shape. What works value by value, as an activation, a
gate or dropout does, runs on this rank's columns. Anything else gathers the others' first.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from spark_dl_ml._torch import internals

# Operators that torch does not tag as pointwise in all of its versions.
_BY_VALUE = {"to_copy", "native_dropout", "threshold", "relu", "leaky_relu", "elu", "celu", "gelu"}
_BY_VALUE |= {"silu", "mish", "softplus", "hardsigmoid", "hardswish", "hardtanh"}


@dataclass
class _Values:
    """What a tensor and its aliases share."""

    tensor: Tensor
    mesh: DeviceMesh
    is_split: bool = True

    def whole(self) -> Tensor:
        if self.is_split:
            own = self.tensor.contiguous()
            parts = [torch.empty_like(own) for _ in range(self.mesh.size())]
            torch.distributed.all_gather(parts, own, self.mesh.get_group())
            self.tensor, self.is_split = torch.cat(parts, -1), False
        return self.tensor

    def own(self) -> Tensor:
        return self.tensor if self.is_split else _own_columns(self.tensor, self.mesh)


class Columns(Tensor):
    held: _Values
    __torch_function__ = internals.no_torch_function()

    def __new__(cls, held: _Values) -> "Columns":
        *rows, width = held.tensor.shape
        shape = (*rows, width * held.mesh.size() if held.is_split else width)
        columns = internals.wrapper_tensor(cls, shape, held.tensor)
        columns.held = held
        return columns

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs, first = func.overloadpacket.__name__, kwargs or {}, args[0]
        if name in ("detach", "alias") or (name == "view" and args[1] == list(first.shape)):
            return Columns(first.held)
        if name.endswith("_like") or name.startswith("new_"):
            return func(first.held.tensor.new_empty(first.shape), *args[1:], **kwargs)
        if name == "native_dropout":  # Its mask is drawn whole, so as to be the same on all ranks.
            factors, mask = func(first.held.tensor.new_ones(first.shape), *args[1:])
            return first * factors, mask
        given = [each for each in internals.tree_leaves((args, kwargs)) if type(each) is Columns]
        in_place, mesh = name.endswith("_"), given[0].held.mesh
        by_value = name.strip("_").removesuffix("_backward") in _BY_VALUE
        if (
            (by_value or torch.Tag.pointwise in func.tags)
            and all(each.held.is_split and each.shape[-1] == given[0].shape[-1] for each in given)
            and not any(isinstance(each, Tensor) for each in kwargs.values())
            and (type(first) is Columns or not in_place)
        ):
            result = func(*(_own_part(each, mesh) for each in args), **kwargs)
            return first if in_place else internals.map_tensors(lambda t: _split(t, mesh), result)
        args, kwargs = internals.map_tensors(_whole, (args, kwargs))
        result = func(*args, **kwargs)
        if torch.Tag.inplace_view in func.tags and type(first) is Columns:
            with internals.no_dispatch():
                first.as_strided_(result.shape, result.stride())
        return first if in_place else result

    def numpy(self, *, force: bool = False) -> Any:
        return self.held.whole().numpy(force=force)

    def tolist(self) -> Any:
        return self.held.whole().tolist()


def wrap_output(mesh: DeviceMesh, layer: nn.Module, inputs: object, own: Tensor) -> Tensor:
    """A colwise layer's forward hook."""
    return _Wrap.apply(own, mesh)


def unwrap_input(stays_split: bool, layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A split layer's forward pre-hook. Only a rowwise Linear can take split columns."""
    if type(given := inputs[0]) is not Columns:
        return inputs
    split = DTensor.from_local(_Unwrap.apply(given), given.held.mesh, [Shard(given.ndim - 1)])
    return (split if stays_split else split.full_tensor(),)


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, mesh: DeviceMesh) -> Tensor:
        context.mesh = mesh
        return _split(own.detach(), mesh)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _own_part(gradient, context.mesh).contiguous(), None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, columns: Columns) -> Tensor:
        context.mesh = columns.held.mesh
        return columns.held.own().detach().contiguous()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _split(gradient, context.mesh)


def _split(own: Tensor, mesh: DeviceMesh) -> Columns:
    return Columns(_Values(own, mesh))


def _whole(tensor: Tensor) -> Tensor:
    return tensor.held.whole() if isinstance(tensor, Columns) else tensor


def _own_part(operand: Any, mesh: DeviceMesh) -> Any:
    if isinstance(operand, Columns):
        return operand.held.own()
    has_columns = isinstance(operand, Tensor) and operand.ndim and operand.shape[-1] > 1
    return _own_columns(operand, mesh) if has_columns else operand


def _own_columns(whole: Tensor, mesh: DeviceMesh) -> Tensor:
    return whole.chunk(mesh.size(), -1)[mesh.get_local_rank()]
