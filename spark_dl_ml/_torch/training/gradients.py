"""Adds up the ranks' gradients, compressed or not, and clips them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._torch import internals
from spark_dl_ml._torch.training.group import Group

_BUCKET_BYTES = 25 << 20
_HALVING = {"fp16": default_hooks.fp16_compress_hook, "bf16": default_hooks.bf16_compress_hook}
_POWER_RANK, _EXACT_STEPS = 4, 10
_POWER_MEMORY = ("error_dict", "p_memory_dict", "q_memory_dict")


class Gradients:
    """Leaves on every rank the gradients that one process would have got from all the rows.

    They travel in flat buckets. A small network has one, since the cost of its all-reduce is in the
    call. A parameter that no rank used keeps no gradient, so the optimizer skips it as it would in
    one process.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        group: Group,
        sparse: Iterable[int] = (),
        compression: "Compressor | None" = None,
    ) -> None:
        """`sparse` has the ids of those whose gradients are to stay sparse."""
        self._group, sparse = group, set(sparse)
        self._start_sum = (
            compression.start_sum if compression else (lambda bucket: group.start_sum(bucket.flat))
        )
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        self._sparse = [parameter for parameter in trainable if id(parameter) in sparse]
        self._dense = [parameter for parameter in trainable if id(parameter) not in sparse]
        # The backward pass reaches the last layers first.
        self._buckets = _fill_buckets(self._dense[::-1]) if group.world > 1 else []
        self._started = 0
        self._overlaps: bool | None = None

    @property
    def are_dense(self) -> bool:
        return not self._sparse

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """Wrap a step's last backward pass, in which each bucket is sent once it is complete."""
        if len(self._buckets) < 2 or self._overlaps is False:
            yield
            return
        missing = [{id(each) for each in bucket.parameters} for bucket in self._buckets]
        hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._arrived, missing, index))
            for index, bucket in enumerate(self._buckets)
            for parameter in bucket.parameters
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        # The first pass only watches: reentrant checkpointing delivers some gradients in parts.
        self._overlaps = self._overlaps is not False

    def _arrived(self, missing: list[set[int]], index: int, parameter: Tensor) -> None:
        if id(parameter) not in missing[index]:
            self._overlaps = False
            if index < self._started:
                raise ConfigError(
                    "A gradient grew after it was sent to the other workers. Call torch's "
                    "checkpoint with use_reentrant=False."
                )
        missing[index].discard(id(parameter))
        # All ranks start the buckets in one order, whichever gradients they have.
        while self._overlaps and self._started < len(missing) and not missing[self._started]:
            self._buckets[self._started].start(self._start_sum)
            self._started += 1

    def add_up(self) -> None:
        for bucket in self._buckets[self._started :]:
            bucket.start(self._start_sum)
        self._started = 0
        for bucket in self._buckets:
            bucket.finish()
        if self._group.world == 1:
            _densify(self._dense)
        else:
            for parameter in self._sparse:
                self._sum_sparse(parameter)

    def scale(self, factor: Tensor) -> None:
        if gradients := self._values():
            internals.multiply_all(gradients, factor.to(gradients[0].device, torch.float32))

    def clip(self, max_norm: float) -> None:
        gradients = self._values()
        norm = self._norm(gradients)
        if gradients:
            internals.multiply_all(gradients, (max_norm / (norm + 1e-6)).clamp(max=1))

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        return nn.utils.get_total_norm(gradients)

    def _values(self) -> list[Tensor]:
        gradients = [p.grad for p in self._dense if p.grad is not None]
        for parameter in self._sparse:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.coalesce()
                gradients.append(parameter.grad.values())
        return gradients

    def _sum_sparse(self, parameter: nn.Parameter) -> None:
        gradient = parameter.grad
        if gradient is None:
            no_rows = torch.empty(1, 0, dtype=torch.int64)
            no_values = parameter.new_empty(0, *parameter.shape[1:], device="cpu")
            gradient = torch.sparse_coo_tensor(
                no_rows, no_values, parameter.shape, check_invariants=False
            )
        # Only gloo adds sparse tensors.
        total = self._group.sum(gradient.cpu()).coalesce()
        parameter.grad = total.to(parameter.device) if total.values().numel() else None


class Bucket:
    """Several parameters' gradients in one flat tensor, for one all-reduce."""

    def __init__(self, parameters: list[nn.Parameter], number: int) -> None:
        self.parameters, self.number = parameters, number
        sizes = [parameter.numel() for parameter in parameters]
        # After the gradients comes, for each parameter, the number of ranks that used it.
        self.flat = parameters[0].new_zeros(sum(sizes) + len(parameters))
        *flat, self._users = self.flat.split([*sizes, len(parameters)])
        # Fused optimizers need a gradient that is laid out as its parameter is.
        self._views = [
            view.as_strided(p.shape, torch.empty_like(p, device="meta").stride())
            for view, p in zip(flat, parameters, strict=True)
        ]
        self._wait: Callable[[], None]

    @torch.no_grad()
    def start(self, start_sum: Callable[["Bucket"], Callable[[], None]]) -> None:
        """`start_sum` starts the all-reduce, and returns the function that waits for it."""
        _densify(self.parameters)
        self._users.fill_(1)
        self._unused = []
        for index, (parameter, view) in enumerate(zip(self.parameters, self._views, strict=True)):
            if parameter.grad is None:
                self._unused.append(index)
                view.zero_()
                self._users[index].zero_()
            else:
                view.copy_(parameter.grad)
            parameter.grad = view
        self._wait = start_sum(self)

    def finish(self) -> None:
        self._wait()
        if self._unused:  # Reading the counts waits for a GPU, so it is done only in case of doubt.
            users = self._users.tolist()
            for index in self._unused:
                if users[index] < 0.5:  # Compressor may have blurred the count.
                    self.parameters[index].grad = None

    # The methods of torch's `GradBucket`, which its hooks for compression call.

    def buffer(self) -> Tensor:
        return self.flat

    def index(self) -> int:
        return self.number

    def is_last(self) -> bool:
        return self.number == 0  # Only so that steps are counted once.

    def gradients(self) -> list[Tensor]:
        *parts, users = self.flat.split([*map(torch.numel, self.parameters), len(self.parameters)])
        rows = [len(each) if each.ndim else 1 for each in self.parameters]
        return [*(part.view(n, -1) for part, n in zip(parts, rows, strict=True)), users]


class Compressor:
    """Sums buckets through one of the hooks that torch has for `DistributedDataParallel`."""

    def __init__(self, kind: str, group: Group) -> None:
        self._kind, self._group = kind, group
        self._power = powerSGD_hook.PowerSGDState(None, _POWER_RANK, _EXACT_STEPS)

    @property
    def has_memory(self) -> bool:
        """Whether it has state: PowerSGD adds what it left out to the rank's next gradient."""
        return self._kind == "powersgd"

    def start_sum(self, bucket: Any) -> Callable[[], None]:
        bucket.flat.mul_(self._group.world)  # The hooks take a mean.
        if self.has_memory:
            earlier = self._power.error_dict.get(bucket.number)
            if earlier is not None and earlier.shape != bucket.flat.shape:
                for name in _POWER_MEMORY:  # A callback has frozen or thawed layers.
                    getattr(self._power, name).clear()
            # Its rounds start each other, so two buckets at once would mix up their order.
            with self._group.waiting():
                powerSGD_hook.powerSGD_hook(self._power, bucket).wait()
            return lambda: None
        future = _HALVING[self._kind](self._group.handle, bucket)

        def wait() -> None:
            with self._group.waiting():
                future.wait()

        return wait

    def save(self) -> dict[str, Any]:
        return {name: getattr(self._power, name) for name in ("iter", *_POWER_MEMORY)}

    def restore(self, saved: dict[str, Any]) -> None:
        self._power.iter = saved["iter"]
        for name in _POWER_MEMORY:
            tensors = {key: each.to(self._group.device) for key, each in saved[name].items()}
            setattr(self._power, name, tensors)


def _fill_buckets(parameters: list[nn.Parameter]) -> list[Bucket]:
    full, filling = [], dict[torch.dtype, list[nn.Parameter]]()
    for parameter in parameters:
        same_type = filling.setdefault(parameter.dtype, [])
        same_type.append(parameter)
        if sum(each.nbytes for each in same_type) >= _BUCKET_BYTES:
            full.append(filling.pop(parameter.dtype))
    return [Bucket(each, number) for number, each in enumerate([*full, *filling.values()])]


def _densify(parameters: list[nn.Parameter]) -> None:
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()


def sparse_parameters(network: nn.Module) -> set[int]:
    """Find sparse embeddings' weights, unless a tie to another layer makes their gradient dense."""
    owners: Counter[int] = Counter()
    weights: list[Tensor] = []
    for module in network.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            weights.append(module.weight)
        else:
            owners.update(id(parameter) for parameter in module.parameters(recurse=False))
    return {id(weight) for weight in weights if not owners[id(weight)]}
