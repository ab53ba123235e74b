"""What a worker knows of its place in the cluster, with no reference to Spark."""

import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from spark_dl_ml._cluster import network
from spark_dl_ml._cluster.channel import Message
from spark_dl_ml._errors import ConfigError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What Spark gave to one task."""

    cores: int
    gpu_address: str | None
    local: bool

    def choose_gpu(self, device: str, count_gpus: Callable[[], int], turn: int) -> int | None:
        """The index among the visible GPUs, or None for the CPU. Tasks share them by `turn`."""
        if device == "cpu" or (device == "auto" and not (self.local or self.gpu_address)):
            return None
        count = count_gpus()
        if count == 0:
            if device == "cuda":
                raise ConfigError(
                    "device is 'cuda', but the framework finds no GPU. Use device='auto' or 'cpu', "
                    "or run on GPU machines with a CUDA build of the framework."
                )
            return None
        if self.gpu_address is None:
            return turn % count
        # A discovery script gives the machine's own numbers, or positions among the visible GPUs.
        address, visible = self.gpu_address, visible_gpus() or []
        if address in visible:
            return visible.index(address)
        if not address.isdigit() or int(address) >= count:
            raise ConfigError(
                f"Spark assigned GPU {address!r}, but this executor sees {visible or count} GPUs. "
                "Make the GPU discovery script agree with CUDA_VISIBLE_DEVICES."
            )
        return int(address)

    def default_memory_limit(self) -> int:
        """A quarter of this task's part of the memory: Spark and the model need the rest."""
        memory = psutil.virtual_memory().total * self.cores // max(self.cores, os.cpu_count() or 1)
        for path in _CONTAINER_LIMITS:
            with suppress(OSError, ValueError):
                memory = min(memory, int(Path(path).read_text()) // 2)
        return memory // 4


def visible_gpus() -> list[str] | None:
    """None if all are."""
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    if given is None:
        return None
    return [each for each in given.replace(" ", "").split(",") if each not in ("", "-1")]


def nothing(*_: object) -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class Rank:
    index: int
    world: int
    resources: Resources
    turn: int
    """Tasks that start one after another have consecutive turns, even those of different fits."""
    timeout: float
    """The longest wait for a silent peer."""
    secret: str = field(repr=False)
    """Known only to the ranks of this stage."""
    chosen_interface: str | None = None
    send: Callable[[Message], object]
    inbox: Iterable[Any] = ()
    """The task's input, in Arrow batches."""
    addresses: tuple[tuple[str, int], ...] = ()
    """Every rank's host and port. Empty if this is the only rank."""
    listener: socket.socket | None = None
    """Bound to this rank's entry in `addresses`."""
    wait_for_all: Callable[[], None] = nothing

    def choose_gpu(self, device: str, count_gpus: Callable[[], int]) -> int | None:
        return self.resources.choose_gpu(device, count_gpus, self.turn)

    def network_settings(self) -> dict[str, str]:
        """Environment variables. The cluster's own interface gives way only to a chosen one."""
        interface = network.own_addresses()[self.addresses[self.index][0]]
        names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
        settings = {n: interface for n in names if self.chosen_interface or n not in os.environ}
        # gRPC would otherwise reach for the other ranks through the machine's web proxy.
        return settings | {"no_grpc_proxy": ",".join(host for host, _ in self.addresses)}


@contextmanager
def patient_threads() -> Iterator[None]:
    """Threads that start in this block do not push others off a core when they wake.

    With a rank on every core, a framework's polling thread otherwise displaces the very thread
    that it waits for, and a small all-reduce takes several times as long.
    """
    changed = False
    with suppress(AttributeError, OSError):  # Only Linux has this, and a sandbox may forbid it.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
