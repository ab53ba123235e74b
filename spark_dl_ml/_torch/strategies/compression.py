"""Sends buckets of gradients through torch's DDP communication hooks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from spark_dl_ml._torch.gradients import Bucket
from spark_dl_ml._torch.group import Group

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
