"""Finds a machine's GPUs and deals them to tasks, without importing a framework.

A GPU goes by the name that makes it a process's only one in `CUDA_VISIBLE_DEVICES`.
"""

import errno
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count
from shutil import which

from spark_dl_ml._errors import ConfigError

VISIBLE = "CUDA_VISIBLE_DEVICES"
_LIST_SECONDS = 60
_SLICE = "MIG-"


@dataclass(frozen=True)
class Slot:
    """A rank's place on a GPU, or on the CPU. No two ranks on a machine hold the same one."""

    gpu: str | None = None
    number: int = 0


def visible() -> list[str]:
    """List the GPUs that this process may use."""
    if sys.platform != "linux":
        return []
    if VISIBLE not in os.environ:
        return list(_installed())
    names = os.environ[VISIBLE].replace(" ", "").split(",")
    return [name for name in names if name not in ("", "-1", "NoDevFiles")]


@cache
def _installed() -> tuple[str, ...]:
    """List the UUIDs of all GPUs, in the order of the machine's own numbers."""
    if not which("nvidia-smi"):
        return ()
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, check=True, timeout=_LIST_SECONDS)
    except subprocess.SubprocessError:  # Machines without a GPU often have the program too.
        return ()
    return tuple(listed.stdout.decode().split())


def identity(gpu: str) -> str:
    """Name a GPU across the cluster, whether this process knows it by number or by UUID."""
    if not gpu.isdigit():
        return gpu
    known = _installed()
    return known[int(gpu)] if int(gpu) < len(known) else f"{socket.gethostname()}:{gpu}"


def whole_card(gpu: str) -> str | None:
    """Return a GPU's identity, or None for a MIG slice, between which NCCL does not work."""
    return None if gpu.startswith(_SLICE) else identity(gpu)


def from_address(address: str) -> str:
    """Name the GPU that Spark assigned under this address."""
    names = visible()
    if not names:
        return os.environ.get(VISIBLE, address)
    # The machine lists its cards, and not their slices.
    if address in names or (address.startswith(_SLICE) and _SLICE not in "".join(names)):
        return address
    # A discovery script gives the machine's own numbers, or positions among the visible GPUs, and
    # a task cannot tell which. Positions that name no GPU get those that no position names, so
    # under either convention two addresses never mean one GPU.
    positions = [str(position) for position in range(len(names))]
    if address not in positions:
        raise ConfigError(
            f"Spark assigned GPU {address!r}, but this executor sees {names}. Make the GPU "
            "discovery script agree with CUDA_VISIBLE_DEVICES."
        )
    unnamed = [name for name in names if name not in positions]
    return unnamed[[each for each in positions if each not in names].index(address)]


@contextmanager
def take_slot(gpus: Sequence[str], local_rank: int = 0, local_world: int = 1) -> Iterator[Slot]:
    """Hold a slot on the least busy of this rank's share of `gpus`, or with none on the CPU.

    `local_world` ranks of one fit are on this machine. Their shares overlap only if they must.
    """
    if not gpus and not visible():
        yield Slot()
        return
    share: Sequence[str | None] = gpus[local_rank % len(gpus) :: local_world] if gpus else [None]
    # A name in Linux's abstract namespace has one holder, and is free once that process ends.
    with socket.socket(socket.AF_UNIX) as lock:
        for slot in (Slot(gpu, number) for number in count() for gpu in share):
            try:
                lock.bind(f"\0spark-dl-ml-{identity(slot.gpu or 'cpu')[-60:]}-{slot.number}")
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                break
        yield slot


def confirm(found: bool, device: str, framework: str, warn: Callable[[str], object]) -> bool:
    """Whether to use the GPU that a task was given, which the framework may not have `found`."""
    if found:
        return True
    problem = f"the framework finds no GPU on {socket.gethostname()}"
    package = "'tensorflow[and-cuda]'" if framework == "tensorflow" else framework
    remedy = f"Install a CUDA build there: pip install {package}"
    if device == "cuda":
        raise ConfigError(f"device is 'cuda', but {problem}. Use 'auto' or 'cpu'. {remedy}")
    warn(f"A task has a GPU, but {problem}, so it runs on the CPU. {remedy}")
    return False
