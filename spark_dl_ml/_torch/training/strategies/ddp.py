"""Data parallelism: every rank has the whole network. The other strategies extend this one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn, optim

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._torch import packing
from spark_dl_ml._torch.training.buffers import unify_buffers
from spark_dl_ml._torch.training.gradients import Compressor, Gradients, sparse_parameters
from spark_dl_ml._torch.training.group import Group
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.trainer import TrainSetup

TrialStep = Callable[[Batch], list[Tensor]]
"""Evaluates a batch on the driver, and returns its losses and outputs."""


class Replicated:
    is_sharded = False
    """Whether each rank has optimizer state of its own."""
    needs_lockstep = False
    """Whether the network itself talks to other ranks, so that all must call it equally often."""
    loss_factor = 1
    """What the loss is multiplied by, if the strategy averages the gradients that it should sum."""
    has_real_rows = True
    """False while the network runs on a dummy row, only to keep in step with the other ranks."""

    @classmethod
    def check(cls, network: nn.Module, config: TrainConfig) -> None:
        """Refuse, on the driver, a network that this strategy cannot train."""

    @staticmethod
    def plan(network: nn.Module, setup: TrainSetup, step: TrialStep, batch: Batch) -> Any:
        """Decide, on the driver, how to split the network. The ranks get that as `_plan`."""

    @staticmethod
    @contextmanager
    def unpacking(files: Files) -> Iterator[nn.Module]:
        """Yield the network for which to make the strategy. It has its weights after the block."""
        network = packing.unpack(files)[0]
        assert network is not None
        yield network

    def __init__(self, network: nn.Module, group: Group, setup: TrainSetup) -> None:
        self._network, self._group, self._config = network, group, setup.config
        self._plan = setup.traits.strategy_plan
        self.replicas = group
        """The ranks whose losses add up to a batch's: as a rule, one from each replica."""
        self.parts = Group(group.device)
        """The ranks that split this replica among them, and take the same rows."""
        kind = setup.config.parallelism.compression
        self.compression = Compressor(kind, group) if kind and group.world > 1 else None
        self._place()

    def _place(self) -> None:
        """Split the network if need be, and take it to its device."""
        self._network.to(self._group.device)

    def make_optimizer(self) -> optim.Optimizer:
        return self._config.optimizer.build(self._network)

    def local_optimizer(self, optimizer: optim.Optimizer) -> optim.Optimizer:
        """Return the optimizer that holds this rank's moments."""
        return optimizer

    def gradients(self, optimizer: optim.Optimizer) -> Gradients:
        """Make what sums the gradients, for as long as the same parameters are trainable."""
        local = self.local_optimizer(optimizer)
        takes_sparse = isinstance(local, optim.SparseAdam | optim.Adagrad | optim.SGD)
        sparse = sparse_parameters(self._network) if takes_sparse else ()
        return Gradients(self._network.parameters(), self._group, sparse, self.compression)

    def end_epoch(self, share: float) -> None:
        """Give all ranks the same buffers. This one has had a `share` of the rows."""
        unify_buffers(self._network, self.replicas, share)

    def before_checkpoint(self) -> None:
        """Tell rank 0 what it needs in order to save the modules' attributes."""

    def pack(self, initial: Files) -> Files:
        """Serialize the network. All ranks call this, with the files that it came from."""
        return packing.pack(self._network, {}) if self._group.rank == 0 else {}
