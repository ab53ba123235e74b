"""The ranks of one fit, connected by torch.distributed. With one rank every call does nothing."""

import io
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch

# Imported while a group exists, as making an optimizer would do, this keeps its ports open forever.
import torch.distributed.nn
from torch import Tensor, distributed

from spark_dl_ml._errors import PeerLost
from spark_dl_ml._torch import internals, process
from spark_dl_ml._worker.environment import environment
from spark_dl_ml._worker.rank import (
    LOOPBACK,
    Rank,
    batch_scheduling,
    interface_settings,
    own_addresses,
)
from spark_dl_ml._worker.torch_store import open_store

T = TypeVar("T")

_WITH_NCCL = "cpu:gloo,cuda:nccl"
_SETTLE_SECONDS = 0.05
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_HEADER = 16


class Stopwatch:
    """Adds up the time that blocks take. On a GPU it uses events, so that nothing has to wait."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._pending: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    @contextmanager
    def running(self, on_gpu: bool) -> Iterator[None]:
        if not on_gpu:
            started = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - started
            return
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        yield
        end.record()
        self._pending.append((start, end))
        self._collect()

    def read(self) -> float:
        if self._pending:
            self._pending[-1][1].synchronize()
            self._collect()
        return self._seconds

    def _collect(self) -> None:
        while self._pending and self._pending[0][1].query():
            start, end = self._pending.popleft()
            self._seconds += start.elapsed_time(end) / 1000


@dataclass(frozen=True)
class Group:
    device: torch.device
    rank: int = 0
    world: int = 1
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    """Runs while this rank waits for the others."""
    timeout: float = 600
    handle: Any = None
    """torch's process group, if this is only a part of all ranks."""

    def subgroup(self, handle: Any) -> "Group":
        return replace(self, rank=handle.rank(), world=handle.size(), handle=handle)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def apply_timeout(self, handles: list[Any]) -> None:
        """Give new process groups our timeout. torch gives them half an hour."""
        for handle in handles:
            internals.set_group_timeout(handle, self.timeout)

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place."""
        if self.world > 1:
            with self.waiting():
                distributed.all_reduce(tensor, group=self.handle)
        return tensor

    def start_sum(self, tensor: Tensor) -> Callable[[], None]:
        """Start `sum` beside other work, and return what waits for its end."""
        with _blaming_peers():
            work = distributed.all_reduce(tensor, group=self.handle, async_op=True)

        def wait() -> None:
            with self.waiting():
                work.wait()

        return wait

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """Overwrite a tensor with one rank's."""
        if self.world > 1:
            with self.waiting():
                distributed.broadcast(tensor, group=self.handle, group_src=source)

    def from_first(self, values: Any) -> Tensor:
        """Return rank 0's array or tensor. The others' have its type and number of axes."""
        tensor = torch.as_tensor(values).to(self.device)
        self.broadcast(shape := torch.tensor(tensor.shape))
        shared = tensor.new_empty(shape.tolist()) if self.rank else tensor.contiguous()
        self.broadcast(shared.view(-1).view(torch.uint8))
        return shared

    def send(self, tensor: Tensor | None, to: int) -> None:
        """Send floats of any shape, or None. A header with their type and shape goes first."""
        header = [-1] if tensor is None else [_FLOATS.index(tensor.dtype), *tensor.shape]
        with self.waiting():
            padded = torch.tensor(header + [-1] * (_HEADER - len(header)))
            distributed.send(padded, group=self.handle, group_dst=to)
            if tensor is not None:
                distributed.send(tensor.detach().contiguous(), group=self.handle, group_dst=to)

    def receive(self, source: int) -> Tensor | None:
        with self.waiting():
            header = torch.empty(_HEADER, dtype=torch.int64)
            distributed.recv(header, group=self.handle, group_src=source)
            if not (entries := header[header >= 0].tolist()):
                return None
            tensor = torch.empty(entries[1:], dtype=_FLOATS[entries[0]], device=self.device)
            distributed.recv(tensor, group=self.handle, group_src=source)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Collect tensors or plain values. Unlike `all_gather_object`, this runs no peer's code."""
        if self.world == 1:
            return [value]
        buffer = io.BytesIO()
        torch.save(value, buffer)
        sizes = torch.zeros(self.world, dtype=torch.int64)
        sizes[self.rank] = buffer.tell()
        everything = torch.zeros(int(self.sum(sizes).sum()), dtype=torch.uint8)
        parts = everything.split(sizes.tolist())
        parts[self.rank].copy_(torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8))
        self.sum(everything)
        return [torch.load(io.BytesIO(part.numpy().tobytes()), weights_only=True) for part in parts]

    def gather_rows(self, tensor: Tensor, is_real: bool) -> Tensor:
        """Return this rank's rows and then all other ranks' real ones. Gradients flow back."""
        return tensor if self.world == 1 else _AllGather.apply(tensor, self, is_real)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        with _blaming_peers(), self.stopwatch.running(self.on_gpu):
            yield


class _AllGather(torch.autograd.Function):
    """Each rank fills its own part of a tensor of zeros, so one sum serves for unequal parts."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, is_real: bool) -> Tensor:
        sizes = torch.zeros(group.world, dtype=torch.int64)
        sizes[group.rank] = len(tensor) * is_real
        ends = group.sum(sizes).cumsum(0).tolist()
        ctx.group, ctx.is_real, ctx.rows, ctx.total = group, is_real, len(tensor), ends[-1]
        ctx.start, ctx.stop = start, stop = [0, *ends][group.rank], ends[group.rank]
        whole = tensor.new_zeros(ctx.total, *tensor.shape[1:])
        whole[start:stop] = tensor[: stop - start]
        group.sum(whole)
        return torch.cat([tensor, whole[:start], whole[stop:]])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        own, others = gradient[: ctx.rows], gradient[ctx.rows :]
        if not ctx.is_real:
            ctx.group.sum(gradient.new_zeros(ctx.total, *gradient.shape[1:]))
            return torch.zeros_like(own), None, None
        whole = torch.cat([others[: ctx.start], own, others[ctx.start :]])
        return ctx.group.sum(whole)[ctx.start : ctx.stop], None, None


@contextmanager
def connect(rank: Rank, gpu: int | None) -> Iterator[Group]:
    """Take this rank's device and threads, and join the other ranks for a block."""
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    with ExitStack() as stack:
        process.claim(gpu, rank.threads)
        stack.callback(process.claim, None, rank.resources.cores)  # The process may be reused.
        if rank.listener is None:
            yield Group(device)
            return
        # Groups that a strategy makes later read the same settings.
        stack.enter_context(environment(rank.network_settings()))
        group = _join(rank, device)
        try:
            yield group
        except BaseException as error:
            # On a GPU this would wait for collectives that never finish. That process ends anyway.
            if not group.on_gpu:
                _leave()
            if _is_lost_peer(error):
                raise _blame(error) from error
            raise
        _leave()


def _leave() -> None:
    # Older versions join gloo's threads with the GIL held, which one that has just ended a
    # collective may need in order to free its tensors.
    if torch.__version__ < "2.13":
        time.sleep(_SETTLE_SECONDS)
    distributed.destroy_process_group()


def _join(rank: Rank, device: torch.device) -> Group:
    with _blaming_peers(), batch_scheduling():
        # Under a secret prefix, a stranger who reaches the port cannot pose as a rank.
        store = distributed.PrefixStore(rank.secret, open_store(rank))
        # One executor may have a CPU build of torch.
        store.set(f"device/{rank.index}", device.type)
        devices = {store.get(f"device/{each}") for each in range(rank.world)}
        distributed.init_process_group(
            _WITH_NCCL if rank.own_gpus and devices == {b"cuda"} else "gloo",
            store=distributed.PrefixStore("group", store),
            rank=rank.index,
            world_size=rank.world,
            timeout=timedelta(seconds=rank.timeout),
        )
        group = Group(device, rank.index, rank.world, timeout=rank.timeout)
        group.sum(torch.zeros(1, device=device))  # NCCL connects only on first use.
    return group


def connect_to_itself(device: torch.device) -> None:
    """Make a group of one, for a lone rank whose strategy needs one."""
    os.environ.update(interface_settings(own_addresses()[LOOPBACK]))
    backend = _WITH_NCCL if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)


def _is_lost_peer(error: BaseException) -> bool:
    """Recognize a lost peer in a collective that torch started within the user's code."""
    return isinstance(error, distributed.DistError) or (
        type(error) is RuntimeError and "gloo/transport" in str(error)
    )


def _blame(error: BaseException) -> Exception:
    """Prefer this GPU's own error: that of a kernel shows at a later call, such as a collective."""
    return process.device_error() or PeerLost.of(str(error))


@contextmanager
def _blaming_peers() -> Iterator[None]:
    """Report the failure of a collective as a lost peer."""
    try:
        yield
    except (torch.OutOfMemoryError, PeerLost):
        raise
    except RuntimeError as error:
        raise _blame(error) from error
