"""The ranks of one fit, connected by torch.distributed. With one rank every call does nothing."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch

# Imported while a group exists, as making an optimizer would do, this keeps its ports open forever.
import torch.distributed.nn
from torch import distributed
from torch.distributed.distributed_c10d import _set_pg_timeout

from spark_dl_ml._cluster import network
from spark_dl_ml._cluster.rank import Rank, patient_threads
from spark_dl_ml._errors import PeerLost
from spark_dl_ml._torch.stopwatch import Stopwatch

T = TypeVar("T")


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

    def part(self, handle: Any) -> "Group":
        return replace(self, rank=handle.rank(), world=handle.size(), handle=handle)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def share_timeout(self, handles: list[Any]) -> None:
        """torch gives new groups half an hour."""
        for handle in handles:
            _set_pg_timeout(timedelta(seconds=self.timeout), handle)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place."""
        if self.world > 1:
            with self.waiting():
                distributed.all_reduce(tensor, group=self.handle)
        return tensor

    def start_sum(self, tensor: torch.Tensor) -> Callable[[], None]:
        """As `sum`, beside other work. Returns what waits for its end."""
        with _talking():
            work = distributed.all_reduce(tensor, group=self.handle, async_op=True)

        def wait() -> None:
            with self.waiting():
                work.wait()

        return wait

    def broadcast(self, tensor: torch.Tensor) -> None:
        """From rank 0, in place."""
        if self.world > 1:
            with self.waiting():
                distributed.broadcast(tensor, group=self.handle, group_src=0)

    def gather(self, value: T) -> list[T]:
        """Tensors and plain values only: unlike `all_gather_object`, this runs no peer's code."""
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

    @contextmanager
    def waiting(self) -> Iterator[None]:
        with _talking(), self.stopwatch.running(self.on_gpu):
            yield


@contextmanager
def connect(rank: Rank, device_param: str) -> Iterator[Group]:
    torch.set_num_threads(rank.resources.cores)
    gpu = rank.choose_gpu(device_param, torch.cuda.device_count)
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    if gpu is not None:
        torch.cuda.set_device(device)
    if rank.listener is None:
        yield Group(device)
        return

    with _talking(), patient_threads(), _environment(rank.network_settings()):
        # Under a secret prefix, a stranger who reaches the port cannot pose as a rank.
        store = distributed.PrefixStore(rank.secret, open_store(rank))
        distributed.init_process_group(
            _choose_backend(store, rank, gpu),
            store=distributed.PrefixStore("group", store),
            rank=rank.index,
            world_size=rank.world,
            timeout=timedelta(seconds=rank.timeout),
        )
        group = Group(device, rank.index, rank.world, timeout=rank.timeout)
        group.sum(torch.zeros(1, device=device))  # NCCL connects only on first use.
    try:
        yield group
    except RuntimeError as error:
        if _is_lost_peer(error) and not isinstance(error, PeerLost):
            raise PeerLost(f"Lost contact with another rank. {error}") from error
        raise
    finally:
        distributed.destroy_process_group()


def connect_to_itself(device: torch.device) -> None:
    """For a lone rank that uses torch's distributed tensors, in a process of its own."""
    loopback = network.own_addresses()[network.LOOPBACK]
    with _environment({"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}):
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)


def open_store(rank: Rank) -> distributed.Store:
    """Where ranks first meet. Rank 0 serves it."""
    assert rank.listener is not None
    return distributed.TCPStore(
        *rank.addresses[0],
        rank.world,
        is_master=rank.index == 0,
        timeout=timedelta(seconds=rank.timeout),
        wait_for_workers=False,
        # Left to open a socket by itself, the store would listen on every interface.
        master_listen_fd=rank.listener.detach() if rank.index == 0 else None,
    )


def _choose_backend(store: distributed.Store, rank: Rank, gpu: int | None) -> str:
    """NCCL needs every rank to have a GPU of its own."""
    mine = "" if gpu is None else str(torch.cuda.get_device_properties(gpu).uuid)
    store.set(f"gpu/{rank.index}", mine)
    gpus = {store.get(f"gpu/{each}") for each in range(rank.world)} - {b""}
    return "cpu:gloo,cuda:nccl" if len(gpus) == rank.world else "gloo"


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def _is_lost_peer(error: Exception) -> bool:
    """For collectives that torch starts by itself, in the midst of the user's code."""
    return isinstance(error, distributed.DistError) or (
        isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    )


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise PeerLost(f"Lost contact with another rank. {error}") from error
