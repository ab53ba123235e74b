"""Adds up the ranks' gradients, and clips them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._torch import internals
from spark_dl_ml._torch.training.group import Group

BUCKET_BYTES = 25 << 20


class Gradients(Protocol):
    """How the ranks' gradients become the whole batch's."""

    @property
    def are_dense(self) -> bool: ...

    def overlapping(self) -> AbstractContextManager[None]: ...

    def __call__(self) -> None: ...

    def scale(self, factor: Tensor) -> None: ...

    def clip(self, max_norm: float) -> None: ...


StartSum = Callable[["Bucket"], Callable[[], None]]
"""Starts a bucket's all-reduce, and returns what waits for it."""


class GradientSum:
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
        start_sum: StartSum | None = None,
    ) -> None:
        """`sparse` has the ids of those whose gradients are to stay sparse."""
        self._group, sparse = group, set(sparse)
        self._start_sum = start_sum or (lambda bucket: group.start_sum(bucket.flat))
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
        """Wrap a step's last backward pass, in which buckets set out once they are complete."""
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

    def __call__(self) -> None:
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
        if gradients := self._values():
            scale_down(gradients, nn.utils.get_total_norm(gradients), max_norm)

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


def scale_down(gradients: list[Tensor], norm: Tensor, max_norm: float) -> None:
    internals.multiply_all(gradients, (max_norm / (norm + 1e-6)).clamp(max=1))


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
    def start(self, start_sum: StartSum) -> None:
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
                if users[index] < 0.5:  # Compression may have blurred the count.
                    self.parameters[index].grad = None


def _fill_buckets(parameters: list[nn.Parameter]) -> list[Bucket]:
    full, filling = [], dict[torch.dtype, list[nn.Parameter]]()
    for parameter in parameters:
        same_type = filling.setdefault(parameter.dtype, [])
        same_type.append(parameter)
        if sum(each.nbytes for each in same_type) >= BUCKET_BYTES:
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
