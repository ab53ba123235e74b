"""Tensor parallelism: named layers are split among the ranks of a replica.

A split layer takes and gives tensors of the whole shape, so any code may lie between two of them.
"""

import re
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import nn, optim
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from spark_dl_ml._errors import ConfigError, suggest
from spark_dl_ml._torch.training import state
from spark_dl_ml._torch.training.gradients import Gradients
from spark_dl_ml._torch.training.strategies import columns
from spark_dl_ml._torch.training.strategies.fsdp import Fsdp
from spark_dl_ml._torch.training.strategies.split import (
    DTensorStrategy,
    copy_if_view,
    disable_nested_tensors,
)
from spark_dl_ml._train.config import TrainConfig

_STYLES = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}


class TensorParallel(DTensorStrategy):
    param = "tensorParallel"

    @classmethod
    def check(cls, network: nn.Module, config: TrainConfig) -> None:
        super().check(network, config)
        uses = Counter(id(each) for _, each in network.named_parameters(remove_duplicate=False))
        size = config.parallelism.ranks_per_replica(config.workers)
        for name, style in _layer_styles(network, config).items():
            layer = network.get_submodule(name)
            parent = network.get_submodule(name.rpartition(".")[0])
            if not isinstance(layer, nn.Linear | nn.Embedding):
                problem = f"is a {type(layer).__name__}, not a Linear or an Embedding"
            elif isinstance(parent, nn.MultiheadAttention):
                problem = "is never called by its MultiheadAttention"
            elif any(uses[id(each)] > 1 for each in layer.parameters()):
                problem = "shares its weight or bias with another layer"
            elif style == "rowwise" and getattr(layer, "padding_idx", None) is not None:
                problem = "has a padding_idx, and so can only be split colwise"
            elif layer.weight.shape[(style == "rowwise") == isinstance(layer, nn.Linear)] % size:
                problem = f"has shape {list(layer.weight.shape)}, which {size} parts do not divide"
            else:
                continue
            raise ConfigError(f"tensorParallel names {name!r}, which {problem}. Leave it out.")

    def _place(self) -> None:
        self._split_layers()
        self._network.to(self._group.device)

    def _split_layers(self) -> DeviceMesh:
        size = self._config.parallelism.ranks_per_replica(self._group.world)
        mesh = self._mesh(self._group.world // size, size)
        self.replicas = self._group.subgroup(mesh.get_group("replicas"))
        self.parts = self._group.subgroup(mesh.get_group("parts"))
        disable_nested_tensors()
        named = _layer_styles(self._network, self._config).items()
        styles = {self._network.get_submodule(name): style for name, style in named}
        linear: dict[Any, str] = {
            each: style for each, style in styles.items() if isinstance(each, nn.Linear)
        }
        taken = {each.in_features for each, style in linear.items() if style == "rowwise"}
        for layer, style in styles.items():
            stays_split = linear.get(layer) == "colwise" and layer.out_features in taken
            output = Shard(-1) if stays_split else Replicate()
            layouts = _STYLES[style](input_layouts=Replicate(), output_layouts=output)
            frozen = [key for key, each in layer.named_parameters() if not each.requires_grad]
            parallelize_module(layer, mesh["parts"], layouts)
            layer.register_forward_hook(
                partial(columns.wrap_output, mesh["parts"]) if stays_split else copy_if_view
            )
            takes_split = linear.get(layer) == "rowwise"
            layer.register_forward_pre_hook(
                partial(columns.unwrap_input, takes_split), prepend=True
            )
            for key in frozen:
                layer.get_parameter(key).requires_grad_(False)
        return mesh

    def make_optimizer(self) -> optim.Optimizer:
        # One kernel cannot take distributed tensors beside plain ones.
        return self._config.optimizer.build(self._network, fuse=False)

    def gradients(self, optimizer: optim.Optimizer) -> Gradients:
        parameters = list(self._network.parameters())
        whole = Gradients((p for p in parameters if not isinstance(p, DTensor)), self.replicas)

        def add_up() -> None:
            whole.add_up()
            for each in parameters:
                if isinstance(each, DTensor) and isinstance(each.grad, DTensor):
                    if each.grad.placements != each.placements:
                        each.grad = each.grad.redistribute(placements=each.placements)
                    self.replicas.sum(state.piece_of(each.grad)["values"])

        return self._gradients(add_up)


class TensorFsdp(Fsdp, TensorParallel):
    """A mesh of two axes: layers are split within a replica, and sharded across the replicas."""

    param = "tensorParallel with strategy 'fsdp'"

    @classmethod
    def check(cls, network: nn.Module, config: TrainConfig) -> None:
        super().check(network, config)
        for name, style in _layer_styles(network, config).items():
            layer, workers = network.get_submodule(name), config.workers
            is_cut_twice = (style == "colwise") == isinstance(layer, nn.Linear)
            rows = len(layer.get_parameter("weight"))
            if is_cut_twice and rows % workers and torch.__version__ < "2.8":
                raise ConfigError(
                    f"Before torch 2.8, {cls.param} needs numWorkers, {workers}, to divide the "
                    f"{rows} rows of the weight of {name!r}. Leave it out."
                )

    def _place(self) -> None:
        self._shard(self._split_layers()["replicas"])


def _layer_styles(network: nn.Module, config: TrainConfig) -> dict[str, str]:
    names, styles = [name for name, _ in network.named_modules() if name], dict[str, str]()
    for pattern, style in config.parallelism.tensor_plan.items():
        matches = re.compile("[^.]*".join(map(re.escape, pattern.split("*")))).fullmatch
        if not (found := list(filter(matches, names))):
            raise ConfigError(
                f"tensorParallel names {pattern!r}, which model lacks. {suggest(pattern, names)}"
            )
        styles |= dict.fromkeys(found, style)
    return styles
