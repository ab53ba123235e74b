"""What torch keeps for the whole process: its threads, random state and GPU memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def claim(gpu: int | None, cores: int | None) -> bool:
    if cores:
        torch.set_num_threads(cores)
    return True


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError)


def release() -> None:
    if torch.cuda.is_initialized():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
