"""What a framework keeps for the whole process: its GPU, its threads and its random numbers."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np


class Accelerator(Protocol):
    """A device with memory of its own."""

    def free_bytes(self) -> int: ...

    def put(self, array: np.ndarray) -> Any:
        """Copy an array to the device. Any thread may call this."""


class Device(Protocol):
    """A framework's hold on the CPU and the GPUs. A module with these functions will do."""

    def gpu_count(self) -> int: ...

    def claim(self, gpu: int | None, cores: int | None) -> None:
        """Use this GPU and so many threads from now on. Without `cores`, the threads stay."""

    def release(self) -> None:
        """Give back the GPU memory of networks that are gone."""

    def warn_if_gpu_memory_is_taken(self) -> None:
        """Warn a driver that holds all memory of the GPUs which its tasks are to use."""

    def accelerator(self, gpu: int) -> Accelerator | None:
        """Return what copies arrays to a GPU, unless the framework does all that by itself."""

    def has_bfloat16(self) -> bool:
        """Whether the GPU that this process has claimed computes in bfloat16."""

    def multiplying(self, precision: str) -> AbstractContextManager[None]:
        """Let a GPU multiply in TensorFloat-32 for a block, if that is the precision."""

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """Seed the framework's random numbers for a block, and put them back afterwards."""

    def is_out_of_memory(self, error: Exception) -> bool: ...

    def explain(self, error: Exception) -> str | None:
        """Give the cause and the remedy of an error that only a GPU gives. Else None."""
