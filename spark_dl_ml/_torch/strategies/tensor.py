"""Tensor parallelism: named layers are split among the ranks of a replica.

Every split layer takes and gives whole tensors. That costs a message more for a colwise and rowwise
pair, and is right whatever lies between the two.
"""

import re
from collections import Counter

from torch import nn, optim
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from spark_dl_ml._core.config import TrainConfig
from spark_dl_ml._errors import ConfigError, suggest
from spark_dl_ml._torch.gradients import Gradients
from spark_dl_ml._torch.strategies.dtensor import DTensorGradients, DTensorStrategy, own_output

_STYLES = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}


class TensorParallel(DTensorStrategy):
    param = "tensorParallel"

    @classmethod
    def check(cls, network: nn.Module, config: TrainConfig) -> None:
        super().check(network, config)
        uses = Counter(id(each) for _, each in network.named_parameters(remove_duplicate=False))
        size = config.parallelism.tensor_ranks(config.workers)
        for name, style in _layers(network, config).items():
            layer = network.get_submodule(name)
            parent = network.get_submodule(name.rpartition(".")[0])
            if not isinstance(layer, nn.Linear | nn.Embedding):
                problem = f"is a {type(layer).__name__}, not a Linear or an Embedding"
            elif isinstance(parent, nn.MultiheadAttention):
                problem = "is never called by its MultiheadAttention"
            elif uses[id(layer.weight)] > 1:
                problem = "shares its weight with another layer"
            elif style == "rowwise" and getattr(layer, "padding_idx", None) is not None:
                problem = "has a padding_idx, and so can only be split colwise"
            elif layer.weight.shape[(style == "rowwise") == isinstance(layer, nn.Linear)] % size:
                problem = f"has shape {list(layer.weight.shape)}, which {size} parts do not divide"
            else:
                continue
            raise ConfigError(f"tensorParallel names {name!r}, which {problem}. Leave it out.")

    def _place(self) -> None:
        size = self._config.parallelism.tensor_ranks(self._group.world)
        mesh = self._mesh(self._group.world // size, size)
        self.replicas = self._group.part(mesh.get_group("replicas"))
        self._parts = self._group.part(mesh.get_group("parts"))
        for name, style in _layers(self._network, self._config).items():
            whole = _STYLES[style](input_layouts=Replicate(), output_layouts=Replicate())
            layer = self._network.get_submodule(name)
            frozen = [key for key, each in layer.named_parameters() if not each.requires_grad]
            parallelize_module(layer, mesh["parts"], whole)
            layer.register_forward_hook(own_output)
            for key in frozen:
                layer.get_parameter(key).requires_grad_(False)
        super()._place()

    def make_optimizer(self) -> optim.Optimizer:
        # One kernel cannot take distributed tensors beside plain ones.
        return self._config.optimizer.build(self._network, fuse=False)

    def gradients(self, optimizer: optim.Optimizer) -> Gradients:
        return DTensorGradients(self._network.parameters(), self._parts, self.replicas)


def _layers(network: nn.Module, config: TrainConfig) -> dict[str, str]:
    names, styles = [name for name, _ in network.named_modules() if name], dict[str, str]()
    for pattern, style in config.parallelism.tensor_plan.items():
        matches = re.compile("[^.]*".join(map(re.escape, pattern.split("*")))).fullmatch
        if not (found := list(filter(matches, names))):
            raise ConfigError(
                f"tensorParallel names {pattern!r}, which model lacks. {suggest(pattern, names)}"
            )
        styles |= dict.fromkeys(found, style)
    return styles


STRATEGY = TensorParallel
