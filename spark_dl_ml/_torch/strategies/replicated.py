"""Every rank has the whole network and its optimizer. The other strategies extend this one."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn, optim

from spark_dl_ml._core.config import TrainConfig
from spark_dl_ml._core.trainer import TrainSetup
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._torch import packing
from spark_dl_ml._torch.buffers import unify_buffers
from spark_dl_ml._torch.gradients import Gradients, GradientSum, sparse_parameters
from spark_dl_ml._torch.group import Group
from spark_dl_ml._torch.optimizers import takes_sparse_gradients
from spark_dl_ml._torch.strategies.compression import CompressedSum


class Replicated:
    is_sharded = False
    needs_lockstep = False
    """Whether the network itself talks to other ranks, so that all must call it equally often."""
    loss_factor = 1
    counts = True
    """Whether the rows that the network has now are real, and not only there to keep in step."""

    def __init__(self, network: nn.Module, group: Group, setup: TrainSetup) -> None:
        """Takes the network to its device, in place."""
        self._network, self._group, self._config = network, group, setup.config
        self._traits = setup.traits
        self.replicas = group
        """The ranks whose losses add up to a batch's: as a rule, one from each replica."""
        self.parts = Group(group.device)
        """The ranks that split this replica among them, and take the same rows."""
        kind = setup.config.parallelism.compression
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

    def end_epoch(self, share: float) -> None:
        """Give all ranks the same buffers. This one has had a `share` of the rows."""
        unify_buffers(self._network, self.replicas, share)

    def before_checkpoint(self) -> None:
        """Tell rank 0 what it needs in order to save the modules' attributes."""

    def pack(self, initial: Files) -> Files:
        """Serialize the network. All ranks call this, with the files that it came from."""
        return packing.pack(self._network, {}) if self._group.rank == 0 else {}
