"""Copies batches to a GPU while it computes."""

from functools import cache

import numpy as np
import torch

# torch keeps pinned memory for reuse, so it is not spent on a whole shard, which travels once.
_MOST_PINNED_BYTES = 1 << 27


class Gpu:
    """The `Accelerator` for one GPU."""

    def __init__(self, index: int) -> None:
        self._device = torch.device("cuda", index)
        self._stream = torch.cuda.Stream(self._device)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0]

    def put(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            if array.nbytes <= _MOST_PINNED_BYTES:
                tensor = tensor.pin_memory()
            tensor = tensor.to(self._device, non_blocking=True)
        self._stream.record_event().synchronize()  # Only this thread waits, and only for the copy.
        tensor.record_stream(torch.cuda.default_stream(self._device))
        return tensor


@cache
def accelerator(gpu: int) -> Gpu:
    return Gpu(gpu)
