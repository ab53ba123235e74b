"""What torch keeps for the whole process: its threads, random state and GPU memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from spark_dl_ml._torch import internals


def claim(gpu: int | None, cores: int | None) -> None:
    if cores:
        torch.set_num_threads(cores)
    if gpu is not None:
        torch.cuda.set_device(gpu)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def has_bfloat16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


@contextmanager
def multiplying(precision: str) -> Iterator[None]:
    if precision != "tf32":
        yield
        return
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError)


def device_error() -> RuntimeError | None:
    """Return the error that has broken this process's CUDA context, if any, without waiting."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().query()
    except RuntimeError as error:
        return error
    return None


def release() -> None:
    if torch.cuda.is_initialized():
        gc.collect()
        internals.clear_cublas_workspaces()
        torch.cuda.empty_cache()
