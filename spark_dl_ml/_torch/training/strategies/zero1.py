"""ZeRO-1: each rank updates some of the parameters, and has the optimizer's state of those."""

from functools import partial
from typing import Any

from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._torch.training.gradients import Gradients
from spark_dl_ml._torch.training.strategies.ddp import Replicated
from spark_dl_ml._train.config import TrainConfig


class Zero1(Replicated):
    is_sharded = True

    @classmethod
    def check(cls, network: nn.Module, config: TrainConfig) -> None:
        if len(types := {str(p.dtype) for p in network.parameters() if p.requires_grad}) > 1:
            raise ConfigError(
                f"strategy 'zero1' needs weights of one type, but model has {sorted(types)}. "
                "Convert it, and set precision to compute in a narrower one."
            )

    def make_optimizer(self) -> optim.Optimizer:
        self._frozen = {n for n, each in self._network.named_parameters() if not each.requires_grad}
        if self._group.world == 1:
            return super().make_optimizer()
        spec = self._config.optimizer
        # It would broadcast frozen parameters too, after every step.
        make = partial(ZeroRedundancyOptimizer, optimizer_class=spec.cls)
        optimizer: Any = spec.build(self._network, make, only_trainable=True)
        optimizer.defaults = optimizer.optim.defaults  # Schedulers look there.
        return optimizer

    def local_optimizer(self, optimizer: optim.Optimizer) -> optim.Optimizer:
        return getattr(optimizer, "optim", optimizer)

    def gradients(self, optimizer: optim.Optimizer) -> Gradients:
        known = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for name, parameter in self._network.named_parameters():
            if parameter.requires_grad and id(parameter) not in known and name in self._frozen:
                raise ConfigError(
                    f"A callback thawed {name!r}, but strategy 'zero1' leaves out what is frozen "
                    "in model. Freeze it in onTrainBegin instead, or use another strategy."
                )
        return super().gradients(optimizer)
