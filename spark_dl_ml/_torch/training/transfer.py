"""Copies batches to a GPU."""

from functools import cache

import numpy as np
import torch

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
