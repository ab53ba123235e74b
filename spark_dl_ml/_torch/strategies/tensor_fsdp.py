"""A mesh of two axes: layers are split within a replica, and FSDP shards across the replicas."""

import torch
from torch import nn

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._torch.strategies.fsdp import Fsdp
from spark_dl_ml._torch.strategies.tensor import TensorParallel, layer_styles
from spark_dl_ml._train.config import TrainConfig


class TensorFsdp(Fsdp, TensorParallel):
    param = "tensorParallel with strategy 'fsdp'"

    @classmethod
    def check(cls, network: nn.Module, config: TrainConfig) -> None:
        super().check(network, config)
        for name, style in layer_styles(network, config).items():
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


STRATEGY = TensorFsdp
