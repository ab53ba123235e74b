"""Every rank has the whole network and its optimizer. The other strategies extend this one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn, optim
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._torch import packing
from spark_dl_ml._torch.training.buffers import unify_buffers
from spark_dl_ml._torch.training.gradients import Bucket, Gradients, GradientSum, sparse_parameters
from spark_dl_ml._torch.training.group import Group
from spark_dl_ml._torch.training.optimizers import takes_sparse_gradients
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.trainer import TrainSetup

_HALVING = {"fp16": default_hooks.fp16_compress_hook, "bf16": default_hooks.bf16_compress_hook}
_RANK, _EXACT_STEPS = 4, 10
_MEMORY = ("error_dict", "p_memory_dict", "q_memory_dict")


class CompressedSum:
    def __init__(self, kind: str, group: Group) -> None:
        self._kind, self._group = kind, group
        self._power = powerSGD_hook.PowerSGDState(None, _RANK, _EXACT_STEPS)

    @property
    def has_memory(self) -> bool:
        """Whether it has state: PowerSGD adds what it left out to the rank's next gradient."""
        return self._kind == "powersgd"

    def __call__(self, bucket: Bucket) -> Callable[[], None]:
        bucket.flat.mul_(self._group.world)  # The hooks take a mean.
        view: Any = _GradBucket(bucket)
        if self.has_memory:
            earlier = self._power.error_dict.get(bucket.number)
            if earlier is not None and earlier.shape != bucket.flat.shape:
                for name in _MEMORY:  # A callback has frozen or thawed layers.
                    getattr(self._power, name).clear()
            # Its rounds start each other, so two buckets at once would mix up their order.
            with self._group.waiting():
                powerSGD_hook.powerSGD_hook(self._power, view).wait()
            return lambda: None
        future = _HALVING[self._kind](self._group.handle, view)

        def wait() -> None:
            with self._group.waiting():
                future.wait()

        return wait

    def save(self) -> dict[str, Any]:
        return {name: getattr(self._power, name) for name in ("iter", *_MEMORY)}

    def restore(self, saved: dict[str, Any]) -> None:
        self._power.iter = saved["iter"]
        for name in _MEMORY:
            tensors = {key: each.to(self._group.device) for key, each in saved[name].items()}
            setattr(self._power, name, tensors)


@dataclass(frozen=True)
class _GradBucket:
    """One of our buckets, with the methods that DDP's hooks expect."""

    bucket: Bucket

    def buffer(self) -> Tensor:
        return self.bucket.flat

    def index(self) -> int:
        return self.bucket.number

    def is_last(self) -> bool:
        return self.bucket.number == 0  # Only so that steps are counted once.

    def gradients(self) -> list[Tensor]:
        parameters = self.bucket.parameters
        *parts, users = self.bucket.flat.split([*(p.numel() for p in parameters), len(parameters)])
        rows = [len(each) if each.ndim else 1 for each in parameters]
        return [*(part.view(n, -1) for part, n in zip(parts, rows, strict=True)), users]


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
