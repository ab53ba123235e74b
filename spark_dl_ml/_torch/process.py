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


def release() -> None:
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
