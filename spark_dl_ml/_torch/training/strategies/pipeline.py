"""Pipeline parallelism: each rank has a run of the blocks, and the weights outside any run."""

from functools import partial

from torch import Tensor, nn, optim

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._torch import rollback
from spark_dl_ml._torch.training import state
from spark_dl_ml._torch.training.gradients import Gradients
from spark_dl_ml._torch.training.strategies import pipeline_stage
from spark_dl_ml._torch.training.strategies.ddp import TrialStep
from spark_dl_ml._torch.training.strategies.pipeline_cuts import find_cuts
from spark_dl_ml._torch.training.strategies.pipeline_stage import Cuts, Stage, emptied
from spark_dl_ml._torch.training.strategies.split import (
    Split,
    SplitGradients,
    disable_nested_tensors,
    disable_rnn_flattening,
    refuse_layerdrop,
)
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.trainer import TrainSetup


class Pipelined(Split):
    param = "strategy 'pipeline'"

    @classmethod
    def check(cls, network: nn.Module, config: TrainConfig) -> None:
        super().check(network, config)
        refuse_layerdrop(network, cls.param)

    @staticmethod
    def plan(network: nn.Module, setup: TrainSetup, step: TrialStep, batch: Batch) -> Cuts:
        return find_cuts(network, partial(step, batch), setup.config.workers)

    def _place(self) -> None:
        self._cuts: Cuts = self._plan.merged(self._group.world)
        self._shapes = {name: each.shape for name, each in self._network.named_parameters()}
        self.stage = Stage(self._network, self._cuts, self._group.rank)
        for parameter in self.stage.foreign:
            parameter.data = emptied(parameter)
        disable_rnn_flattening(self._network)
        disable_nested_tensors()
        self.parts = self._group
        self._before: rollback.Snapshot | None = None
        super()._place()

    def gradients(self, optimizer: optim.Optimizer) -> Gradients:
        named, group = dict(self._network.named_parameters()), self._group
        shared = [each for name, each in named.items() if self._cuts.owner(name) is None]
        copies = dict.fromkeys(named.values(), 1) | dict.fromkeys(shared, group.world)
        return SplitGradients(copies, group, Gradients(shared, group).add_up)

    def end_epoch(self, share: float) -> None:
        self.before_checkpoint()

    def before_checkpoint(self) -> None:
        """Give all ranks the buffers and attributes that any stage's steps have changed."""
        before, self._before = self._before, None
        by_stage = self._group.gather(pipeline_stage.changes(self._network, before or {}))
        for (name, member), value in pipeline_stage.merge(by_stage).items():
            module = self._network.get_submodule(name)
            if isinstance(value, Tensor):
                state.restore_buffers(module, {member: value}, self._group.device)
            else:
                setattr(module, member, value)

    def before_step(self) -> None:
        self._before = self._before or rollback.snapshot(self._network)

    def _whole(self, name: str, parameter: Tensor) -> Tensor:
        if (owner := self._cuts.owner(name)) is None:
            return parameter
        is_own = owner == self._group.rank
        whole = parameter.contiguous() if is_own else parameter.new_empty(self._shapes[name])
        self._group.broadcast(whole, owner)
        return whole
