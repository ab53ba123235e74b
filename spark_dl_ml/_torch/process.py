"""PyTorch's `Device`: the threads, random state and GPU that it keeps for the whole process."""

import gc
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch

from spark_dl_ml._errors import summarize
from spark_dl_ml._torch import internals


def gpu_count() -> int:
    return torch.cuda.device_count()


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


# torch keeps pinned memory for reuse, so it is not spent on a whole shard, which travels once.
_MOST_PINNED_BYTES = 1 << 27


class Gpu:
    """The `Accelerator` for one GPU."""

    def __init__(self, index: int, overlaps: bool) -> None:
        """One that `overlaps` copies on a side stream, while the GPU computes."""
        self._device = torch.device("cuda", index)
        self._stream = torch.cuda.Stream(self._device) if overlaps else None

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0]

    def put(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            if array.nbytes <= _MOST_PINNED_BYTES:
                tensor = tensor.pin_memory()
            tensor = tensor.to(self._device, non_blocking=True)
        if self._stream is not None:
            self._stream.record_event().synchronize()  # Only this thread waits, and only for this.
            tensor.record_stream(torch.cuda.default_stream(self._device))
        return tensor


@cache
def accelerator(gpu: int, overlaps: bool = False) -> Gpu:
    return Gpu(gpu, overlaps)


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


def warn_if_gpu_memory_is_taken() -> None:
    """Do nothing, as torch takes only the memory that it uses."""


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


_LIBRARIES = ("torch", "torchmetrics", "keras", "spark_dl_ml")


def explain(error: Exception) -> str | None:
    if "device-side assert" in str(device_error() or error):
        return (
            "A device-side assert was triggered on the GPU. Usually an id is beyond an embedding, "
            "or a label beyond the classes. With device='cpu' the error names the line."
        )
    if "busy or unavailable" in str(error):
        return (
            "The GPU takes one process at a time, and another has it. If that is a warm one from "
            "an earlier fit or transform, set spark.dlml.gpuIdleSeconds to 0."
        )
    cause: BaseException = error
    while "same device" not in str(cause) or cause.__cause__:
        if cause.__cause__ is None:
            return None
        cause = cause.__cause__
    in_users_code = (
        (frame, line)
        for frame, line in traceback.walk_tb(cause.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES
    )
    return (
        "A tensor is on the CPU, but the batch is on a GPU. Make it with device=x.device, or move "
        f"it with .to(x.device), where x is an input. {summarize(cause)}\n"
        + "".join(traceback.StackSummary.extract(in_users_code).format()[-2:])
    )
