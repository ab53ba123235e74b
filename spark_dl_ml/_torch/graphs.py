"""Captures work as a CUDA graph, and notices a GPU that would gain from one."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Generic, TypeVar

import torch

from spark_dl_ml._errors import summarize

T = TypeVar("T")

_WARM_UP_CALLS = 3


class CaptureError(Exception):
    """The work cannot be a graph. None of it was done."""


class Replay(Generic[T]):
    """Does the same work on the same tensors at each call, and soon without running its Python.

    A capture needs a warm-up and computes nothing itself. So the first calls serve as the warm-up:
    they are ordinary steps, and there is nothing to undo.
    """

    def __init__(self) -> None:
        self._calls = 0
        self._graph: tuple[Callable[[], None], T] | None = None

    @property
    def is_warm(self) -> bool:
        """Whether the next call is a replay."""
        return self._calls >= _WARM_UP_CALLS

    def __call__(self, work: Callable[[], T]) -> T:
        if not self.is_warm:
            self._calls += 1
            with on_side_stream():
                return work()
        if self._graph is None:
            try:
                self._graph = capture(work)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                # The end of a broken capture fails too, and hides what broke it.
                raise CaptureError(summarize(error.__context__ or error)) from error
        replay, result = self._graph
        replay()
        return result


def capture(work: Callable[[], T]) -> tuple[Callable[[], None], T]:
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
    # Other threads go on copying batches. The outer block restores the stream after a failure.
    with (
        on_side_stream(),
        torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
    ):
        # A read must fail before it reaches CUDA: a capture that breaks there leaves this process's
        # allocator and random numbers unusable.
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = work()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return graph.replay, result


@contextmanager
def on_side_stream() -> Iterator[None]:
    """Run a block on the stream that captures, in order with the default one, which cannot."""
    main, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
    side.wait_stream(main)
    with torch.cuda.stream(side):
        yield
    main.wait_stream(side)


@cache
def _side_stream(gpu: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)


def outdated_by_seeding(network: torch.nn.Module) -> bool:
    """Whether a new seed spoils a graph: cuDNN then replaces an RNN's dropout state."""
    return any(isinstance(each, torch.nn.RNNBase) and each.dropout for each in network.modules())


def has_room() -> bool:
    """Whether memory suffices for a graph, beside which eager steps and validation need as much."""
    return 2 * torch.cuda.memory_reserved() < torch.cuda.mem_get_info()[0]


class IdleDetector:
    """Tells whether the GPU waits for Python, in which case it has no backlog."""

    def __init__(self) -> None:
        self._since, self._idle = time.perf_counter(), list[bool]()

    def sample(self, steps: int) -> None:
        """Take a sample, so many steps after the last."""
        asked = time.perf_counter()
        torch.cuda.current_stream().synchronize()
        per_step, self._since = (asked - self._since) / steps, time.perf_counter()
        self._idle.append(self._since - asked < per_step / 4)

    @property
    def mostly_idle(self) -> bool:
        return sum(self._idle) > len(self._idle) / 2
