"""What the strategies share under which no rank has all weights, not even to load or save them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from spark_dl_ml._core.config import TrainConfig
from spark_dl_ml._core.pickling import CODE_FILE
from spark_dl_ml._core.trainer import TrainSetup
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._storage.lazy_files import Content, Files
from spark_dl_ml._torch import packing, state, weight_files
from spark_dl_ml._torch.gradients import sparse_parameters
from spark_dl_ml._torch.group import Group, connect_to_itself
from spark_dl_ml._torch.strategies.replicated import Replicated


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
        """Give a network whose parameters are untouched memory, and read them once it is split."""
        stored = weight_files.index(files)
        empty = {name: each.empty() for name, each in stored.items()}
        network = packing.assemble(files[CODE_FILE], empty)[0]
        assert network is not None
        for name in empty.keys() - dict(network.named_parameters()):
            stored[name].fill(empty.pop(name))
        unsplit = WeakValueDictionary(empty)
        empty.clear()
        yield network
        for name, parameter in network.named_parameters():
            if name in stored:
                stored[name].fill(parameter)
            # A closure or a list may still have the one that splitting has replaced.
            if (replaced := unsplit.get(name, parameter)) is not parameter:
                stored[name].fill(replaced)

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


def keep_unflattened(network: nn.Module) -> None:
    """Keep cuDNN from copying a recurrent layer's weights, as the copy would never be updated."""
    for module in network.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = lambda: None


def keep_padding() -> None:
    """Keep a `TransformerEncoder` from validating on nested tensors, which cannot be exchanged."""
    torch.backends.mha.set_fastpath_enabled(False)
