"""The base of the strategies that split the weights. No rank has all, even to load or save."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from math import prod
from typing import Any, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._network.pickling import CODE_FILE
from spark_dl_ml._storage.lazy_files import Content, Files
from spark_dl_ml._torch import internals, packing, weight_files
from spark_dl_ml._torch.training import state
from spark_dl_ml._torch.training.gradients import Gradients, sparse_parameters
from spark_dl_ml._torch.training.group import Group, connect_to_itself
from spark_dl_ml._torch.training.strategies.ddp import Replicated
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.trainer import TrainSetup

_NEED_WHOLE_TENSORS = ("Adafactor", "Muon", "SparseAdam")


class Split(Replicated, ABC):
    is_sharded = needs_lockstep = True
    param: str
    """The Param that chooses this strategy, for errors."""

    def __init__(self, network: nn.Module, group: Group, setup: TrainSetup) -> None:
        if group.world == 1:
            connect_to_itself(group.device)
        super().__init__(network, group, setup)

    @classmethod
    def check(cls, network: nn.Module, config: TrainConfig) -> None:
        if any(isinstance(each, torch.jit.ScriptModule) for each in network.modules()):
            raise ConfigError(f"{cls.param} cannot split TorchScript. Use strategy 'zero1'.")
        if sparse_parameters(network):
            raise ConfigError(f"{cls.param} cannot train sparse embeddings. Pass sparse=False.")

    @staticmethod
    @contextmanager
    def unpacking(files: Files) -> Iterator[nn.Module]:
        """Yield a network whose parameters take no memory yet, and read them once it is split."""
        stored = weight_files.index(files)
        empty = {name: each.empty() for name, each in stored.items()}
        network = packing.assemble(files[CODE_FILE], empty)[0]
        assert network is not None
        for name in empty.keys() - dict(network.named_parameters()):
            state.read_piece(empty.pop(name), stored[name])
        unsplit = WeakValueDictionary(empty)
        empty.clear()
        yield network
        for name, parameter in network.named_parameters():
            if name in stored:
                state.read_piece(parameter, stored[name])
            # A closure or a list may still have the one that splitting has replaced.
            if (replaced := unsplit.get(name, parameter)) is not parameter:
                state.read_piece(replaced, stored[name])

    @torch.no_grad()
    def pack(self, initial: Files) -> Files:
        """The ranks take turns to gather a file's parameters and write it."""
        group, parameters = self._group, dict(self._network.named_parameters())
        stored, files, buffers = weight_files.index(initial), Files(), {}
        if group.rank == 0:
            skeleton = self._skeleton(initial[CODE_FILE], stored)
            files, named = packing.pack_code(skeleton, {}), packing.named_tensors(skeleton)
            buffers = {name: each for name, each in named.items() if name not in parameters}
        sizes = {name: stored[name].nbytes for name in parameters if name in stored}
        for number, (file, names) in enumerate(weight_files.parts(sizes).items()):
            is_writer, tensors = number % group.world == group.rank, {} if number else dict(buffers)
            for name in names:
                whole = self._whole(name, parameters[name])
                if is_writer:
                    tensors[name] = whole.detach().cpu()
            if is_writer:
                files[file] = weight_files.write_part(tensors)
        return files

    def _skeleton(self, code: Content, stored: dict[str, weight_files.StoredTensor]) -> nn.Module:
        """Make the network as it was before it was split, with all its state but the parameters."""
        skeleton, _ = packing.assemble(code, {name: each.empty() for name, each in stored.items()})
        assert skeleton is not None
        saved: dict[str, Any] = state.save_weights(self._network) | {"parameters": {}}
        state.restore_weights(skeleton, saved, torch.device("cpu"))
        state.restore_settings(skeleton, state.save_settings(self._network))
        return skeleton

    @abstractmethod
    def _whole(self, name: str, parameter: Tensor) -> Tensor:
        """Gather a parameter on all ranks."""


def refuse_layerdrop(network: nn.Module, param: str) -> None:
    if getattr(getattr(network, "config", None), "layerdrop", 0):
        raise ConfigError(f"{param} needs all layers to run in each step. Set layerdrop to 0.")


def disable_rnn_flattening(network: nn.Module) -> None:
    """Keep cuDNN from copying a recurrent layer's weights, as the copy would never be updated."""
    for module in network.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = lambda: None


def disable_nested_tensors() -> None:
    """Keep a `TransformerEncoder` from validating on nested tensors, which cannot be exchanged."""
    torch.backends.mha.set_fastpath_enabled(False)


class SplitGradients(Gradients):
    """The gradients of a network of which each rank has pieces. The strategy adds them up."""

    def __init__(
        self, copies: Mapping[nn.Parameter, int], group: Group, add_up: Callable[[], None]
    ) -> None:
        """`copies` says for each parameter how many ranks have the same piece as this one."""
        super().__init__([], group)
        self._copies, self._add_up = copies, add_up

    def add_up(self) -> None:
        self._add_up()

    def _values(self) -> list[Tensor]:
        return [state.piece_of(p.grad)["values"] for p in self._copies if p.grad is not None]

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        copies = [n for parameter, n in self._copies.items() if parameter.grad is not None]
        pieces = zip(gradients, copies, strict=True)
        squares = (torch.linalg.vector_norm(values).double() ** 2 / n for values, n in pieces)
        own = sum(squares, torch.zeros((), dtype=torch.float64))
        return self._group.sum(own.cpu()).sqrt().float()


class DTensorStrategy(Split):
    """A strategy whose parameters are torch's distributed tensors."""

    @classmethod
    def check(cls, network: nn.Module, config: TrainConfig) -> None:
        if (name := config.optimizer.cls.__name__) in _NEED_WHOLE_TENSORS:
            raise ConfigError(f"optimizer {name} cannot be combined with {cls.param}. Use 'zero1'.")
        super().check(network, config)

    def _mesh(self, *shape: int) -> DeviceMesh:
        names = ("replicas", "parts")[-len(shape) :]
        mesh = init_device_mesh(self._group.device.type, shape, mesh_dim_names=names)
        self._group.apply_timeout(mesh.get_all_groups())
        return mesh

    def _gradients(self, add_up: Callable[[], None]) -> Gradients:
        world = self._group.world
        copies = {each: world // _count_pieces(each) for each in self._network.parameters()}
        return SplitGradients(copies, self._group, add_up)

    def _whole(self, name: str, parameter: Tensor) -> Tensor:
        if not isinstance(parameter, DTensor):
            return parameter
        return cast(DTensor, parameter.to(self._group.device)).full_tensor()


def copy_if_view(module: nn.Module, inputs: object, output: object) -> object:
    """A forward hook that copies a view, as changing one in place would cut the backward pass."""
    return output.clone() if isinstance(output, Tensor) and internals.is_view(output) else output


def _count_pieces(tensor: Any) -> int:
    axes = enumerate(getattr(tensor, "placements", ()))
    return prod(tensor.device_mesh.size(axis) for axis, each in axes if hasattr(each, "dim"))
