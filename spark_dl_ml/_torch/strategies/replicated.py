"""Every rank has the whole network and its optimizer. The other strategies extend this one."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn, optim

from spark_dl_ml._core.config import TrainConfig
from spark_dl_ml._core.framework import Files
from spark_dl_ml._torch import packing
from spark_dl_ml._torch.gradients import Gradients, GradientSum, sparse_parameters
from spark_dl_ml._torch.group import Group
from spark_dl_ml._torch.optimizers import takes_sparse_gradients
from spark_dl_ml._torch.strategies.compression import CompressedSum


class Replicated:
    is_sharded = False
    needs_lockstep = False
    """Whether the network itself talks to other ranks, so that all must call it equally often."""
    loss_factor = 1

    def __init__(self, network: nn.Module, group: Group, config: TrainConfig) -> None:
        """Takes the network to its device, in place."""
        self._network, self._group, self._config = network, group, config
        self.replicas = group
        """The group of this rank and one from each other replica."""
        kind = config.parallelism.compression
        self.compression = CompressedSum(kind, group) if kind and group.world > 1 else None
        self._place()

    @classmethod
    def check(cls, network: nn.Module, config: TrainConfig) -> None:
        """Refuse, on the driver, a network that this strategy cannot train."""

    @staticmethod
    @contextmanager
    def unpacking(files: Files) -> Iterator[nn.Module]:
        """Give the network for which to make the strategy. It has its weights after the block."""
        network = packing.unpack(files)[0]
        assert network is not None
        yield network

    def _place(self) -> None:
        self._network.to(self._group.device)

    def make_optimizer(self) -> optim.Optimizer:
        return self._config.optimizer.build(self._network)

    def stateful(self, optimizer: optim.Optimizer) -> optim.Optimizer:
        """Return the optimizer that holds this rank's moments."""
        return optimizer

    def gradients(self, optimizer: optim.Optimizer) -> Gradients:
        """Make what sums the gradients, for as long as the same parameters are trainable."""
        keeps_sparse = takes_sparse_gradients(self.stateful(optimizer))
        sparse = sparse_parameters(self._network) if keeps_sparse else ()
        return GradientSum(self._network.parameters(), self._group, sparse, self.compression)

    def pack(self, initial: Files) -> Files:
        """Serialize the network. All ranks call this, with the files that it came from."""
        return packing.pack(self._network, {}) if self._group.rank == 0 else {}
