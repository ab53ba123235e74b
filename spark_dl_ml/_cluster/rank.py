"""What a worker knows of its place in the cluster, with no reference to Spark."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from spark_dl_ml._cluster.channel import Message
from spark_dl_ml._errors import ConfigError

PEER_TIMEOUT_SECONDS = 600
"""The longest that a rank waits for a silent peer."""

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
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(",")
        if self.gpu_address in visible:
            return visible.index(self.gpu_address)
        return int(self.gpu_address)

    def default_memory_limit(self) -> int:
        """A quarter of this task's part of the memory: Spark and the model need the rest."""
        memory = psutil.virtual_memory().total * self.cores // max(self.cores, os.cpu_count() or 1)
        for path in _CONTAINER_LIMITS:
            with suppress(OSError, ValueError):
                memory = min(memory, int(Path(path).read_text()) // 2)
        return memory // 4


@dataclass(frozen=True, kw_only=True)
class Rank:
    index: int
    world: int
    resources: Resources
    send: Callable[[Message], None]
    addresses: tuple[tuple[str, int], ...]
    """Every rank's host and port. Empty if this is the only rank."""
    listener: socket.socket | None
    """Bound to this rank's entry in `addresses`."""

    def interface(self) -> str | None:
        """The name of the network interface that has this rank's address."""
        host = self.addresses[self.index][0]
        wanted = "127.0.0.1" if host.startswith("127.") else host
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == wanted for address in addresses):
                return name
        return None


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
