"""What a worker knows of its place in the cluster, with no reference to Spark."""

import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from spark_dl_ml._errors import ConfigError, suggest
from spark_dl_ml._worker import gpus
from spark_dl_ml._worker.channel import Message

LOOPBACK = "127.0.0.1"
IDLE_SECONDS = 60.0

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def own_addresses() -> dict[str, str]:
    """Map this machine's IPv4 addresses to the names of their interfaces."""
    everything = psutil.net_if_addrs().items()
    return {a.address: name for name, own in everything for a in own if a.family == socket.AF_INET}


def address_of(interface: str) -> str:
    by_name = {name: address for address, name in reversed(own_addresses().items())}
    if interface not in by_name:
        listed = ", ".join(f"{name!r} ({address})" for name, address in sorted(by_name.items()))
        advice = suggest(interface, by_name)
        raise ConfigError(
            f"networkInterface is {interface!r}, but {socket.gethostname()} has {listed}. "
            + (advice if advice.endswith("?") else "Choose one of these.")
        )
    return by_name[interface]


def interface_settings(interface: str) -> dict[str, str]:
    """Make the environment for an interface. Without "=", NCCL's "eth1" would match "eth10" too."""
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}


def choose_address(interface: str | None, executor: str, driver: str | None) -> str:
    """Choose this machine's address, from Spark's names for it and for the driver's machine.

    In local mode `driver` is None.
    """
    if interface:
        return address_of(interface)
    if driver is None:
        return LOOPBACK
    own = own_addresses()
    for given in (executor, os.environ.get("SPARK_LOCAL_IP")):
        if given in own:
            return given
    # A machine's own name is often a loopback address to it, or not known at all.
    likely = _likely_addresses(executor, driver, list(own))
    return next((each for each in likely if each in own and not each.startswith("127.")), LOOPBACK)


def _likely_addresses(executor: str, driver: str, own: list[str]) -> Iterator[str]:
    with suppress(OSError):
        yield socket.gethostbyname(executor)
    # The route to the driver, or else the default one. Connecting this way sends nothing.
    for other in (driver, "192.0.2.1"):
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((other, 9))
            yield probe.getsockname()[0]
    yield from own


def nothing(*_: object) -> None:
    pass


def physical_cores() -> int:
    """Count the cores that this process may use. A core's second thread adds no arithmetic."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(psutil.cpu_count(logical=False) or allowed or 1, allowed or 1)


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What Spark gave to one task."""

    cores: int
    core_amount: float = 0
    """What Spark counts for it, if that is less than `cores`."""
    gpu_address: str | None
    gpu_cores: int = 0
    """The executor's cores that go with its part of a GPU, which no other task can use."""
    local: bool
    owner: int = field(default_factory=os.getpid)
    """The id of a process. Tasks with the same one share their warm processes."""
    idle_seconds: float = IDLE_SECONDS
    """How long a warm process waits for the next task."""
    adopt_files: Callable[[], None] = nothing
    """Makes the files of `addFile` available in another process that works for the task."""
    has_fresh_process: bool = False
    """Whether the task's process is new and ends with it. Spark's workers serve many tasks."""
    executor_cores: int = 0
    """0 where that is unknown."""
    python_memory: int | None = None
    """The bytes that Spark allows all Python workers of the executor."""

    def usable_gpus(self, device: str) -> list[str]:
        """List the GPUs that this task may choose from. With none it runs on the CPU."""
        if device == "cpu" or (device == "auto" and not (self.local or self.gpu_address)):
            return []
        if self.gpu_address is not None:
            return [gpus.from_address(self.gpu_address)]
        if not (names := gpus.visible()) and device == "cuda":
            raise ConfigError(
                f"device is 'cuda', but {socket.gethostname()} has no GPU in CUDA_VISIBLE_DEVICES "
                "or, where that is unset, in nvidia-smi. Use 'auto' or 'cpu', or GPU machines."
            )
        return names

    def default_memory_limit(self) -> int:
        """Return a quarter of this task's part of the memory: Spark and the model need the rest."""
        own = self.core_amount or self.cores
        memory = psutil.virtual_memory().total * own / max(self.cores, os.cpu_count() or 1)
        of_executor = [self.python_memory] if self.python_memory else []
        for path in _CONTAINER_LIMITS:
            with suppress(OSError, ValueError):
                of_executor.append(int(Path(path).read_text()) // 2)
        cores = max(self.cores, self.executor_cores)
        return int(min([memory, *(each * own / cores for each in of_executor)])) // 4


@dataclass(frozen=True, kw_only=True)
class Rank:
    """One of the `world` processes that train together, and what it knows of the others."""

    index: int
    world: int
    resources: Resources
    threads: int = 1
    loader_threads: int = 1
    """The threads for `preprocess`, which may be more than the network gains from."""
    slot: gpus.Slot = field(default_factory=gpus.Slot)
    own_gpus: bool = False
    """Whether every rank has a GPU that no other has, as NCCL requires."""
    timeout: float
    """The longest wait for a silent peer."""
    secret: str = field(repr=False)
    """A token that only the ranks of this stage know."""
    chosen_interface: str | None = None
    send: Callable[[Message], object]
    inbox: Iterable[Any] = ()
    """The task's input, in Arrow batches."""
    addresses: tuple[tuple[str, int], ...] = ()
    """Every rank's host and port. Empty if this is the only rank."""
    listener: socket.socket | None = None
    """The socket that is bound to this rank's entry in `addresses`."""
    wait_for_all: Callable[[], object] = nothing

    def warn(self, text: str) -> None:
        """Have the driver raise a warning."""
        self.send({"warning": text})

    def log(self, text: str) -> None:
        """Have the driver log a sentence that has this rank as its subject."""
        self.send({"log": f"Rank {self.index} {text}"})

    def network_settings(self) -> dict[str, str]:
        """Make the frameworks' environment. `networkInterface` overrules the cluster's own."""
        interface = own_addresses()[self.addresses[self.index][0]]
        wanted = interface_settings(interface).items()
        settings = {n: value for n, value in wanted if self.chosen_interface or n not in os.environ}
        # gRPC would otherwise reach for the other ranks through the machine's web proxy.
        return settings | {"no_grpc_proxy": ",".join(host for host, _ in self.addresses)}


@contextmanager
def batch_scheduling() -> Iterator[None]:
    """Keep the threads that start in this block from pushing others off a core when they wake.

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
