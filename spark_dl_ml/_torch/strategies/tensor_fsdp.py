"""A mesh of two axes: layers are split within a replica, and FSDP shards across the replicas."""

from spark_dl_ml._torch.strategies.fsdp import Fsdp
from spark_dl_ml._torch.strategies.tensor import TensorParallel


class TensorFsdp(Fsdp, TensorParallel):
    param = "tensorParallel with strategy 'fsdp'"

    def _place(self) -> None:
        self._shard(self._split_layers()["replicas"])


STRATEGY = TensorFsdp
