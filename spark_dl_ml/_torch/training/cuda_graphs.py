"""A step whose backward pass and update are CUDA graphs. The sum over ranks is between them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, optim

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._errors import ConfigError, summarize
from spark_dl_ml._torch import internals
from spark_dl_ml._torch.training.criterion import StepOutput
from spark_dl_ml._torch.training.step import Step

T = TypeVar("T")

_WARM_UP_CALLS = 3
# Each shape of batch has graphs, and memory, of its own. Further shapes run eagerly.
_MOST_SHAPES = 4


class _CaptureError(Exception):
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
            with _on_side_stream():
                return work()
        if self._graph is None:
            try:
                self._graph = _capture(work)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                # The end of a broken capture fails too, and hides what broke it.
                raise _CaptureError(summarize(error.__context__ or error)) from error
        replay, result = self._graph
        replay()
        return result


def _capture(work: Callable[[], T]) -> tuple[Callable[[], None], T]:
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
    # Other threads go on copying batches. The outer block restores the stream after a failure.
    with (
        _on_side_stream(),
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
def _on_side_stream() -> Iterator[None]:
    """Run a block on the stream that captures, in order with the default one, which cannot."""
    main, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
    side.wait_stream(main)
    with torch.cuda.stream(side):
        yield
    main.wait_stream(side)


@cache
def _side_stream(gpu: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)


@dataclass
class _Graphs:
    """The graphs and their input tensors, for batches of one shape."""

    batch: Batch
    overall: Tensor | None
    backward: Replay[tuple[list[StepOutput], list[Tensor | None]]]
    update: Replay[None]
    captured: object = None
    """What `update` holds that could change: the gradients' places and the optimizer's settings."""


class ReplayedStep(Step):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._failed = False
        self._by_shape: dict[object, _Graphs] = {}
        self._latest: _Graphs | None = None
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        # Fused Adam can read its learning rate from a tensor. Plain SGD holds it as a constant.
        self._is_fused_adam = type(optimizer) in (optim.Adam, optim.AdamW) and all(
            group["fused"] for group in groups
        )
        is_sgd = type(optimizer) is optim.SGD and not self._scaler.is_enabled()
        hooked = internals.has_step_hooks(optimizer)
        self._replays_update = (
            (self._is_fused_adam or is_sgd) and not hooked and self._gradients.are_dense
        )
        self._rates = [torch.zeros((), device=self._group.device) for _ in groups]

    def _backward(
        self, batch: Batch, overall: Tensor | None, overlap: bool = True
    ) -> list[StepOutput]:
        self._latest = None
        if (graphs := self._load(batch, overall)) is None:
            return super()._backward(batch, overall)

        def work() -> tuple[list[StepOutput], list[Tensor | None]]:
            results = Step._backward(self, graphs.batch, graphs.overall, overlap=False)
            return results, [parameter.grad for parameter in self._parameters]

        replays = graphs.backward.is_warm
        is_first = replays and self.compiled_as == "off"
        if is_first and self._config.compile == "auto" and not _has_room():
            self._failed = True
            return super()._backward(batch, overall)
        try:
            results, gradients = graphs.backward(work)
        except _CaptureError as error:
            self._give_up(error)
            self._forget_gradients()
            return super()._backward(batch, overall)
        if replays:
            self._latest, self.compiled_as = graphs, "cuda_graph"
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                parameter.grad = gradient
        return results

    def _update(self) -> None:
        graphs, groups = self._latest, self._optimizer.param_groups
        if graphs is None or not self._replays_update:
            return super()._update()
        varies = ("params", "lr") if self._is_fused_adam else ("params",)
        current = (
            [None if each.grad is None else each.grad.data_ptr() for each in self._parameters],
            [{key: value for key, value in each.items() if key not in varies} for each in groups],
        )
        if current != graphs.captured:  # If a scheduler always changes it, this stays eager.
            graphs.captured, graphs.update = current, Replay()
            return super()._update()
        reads_rates = self._is_fused_adam and graphs.update.is_warm
        try:
            with self._rates_on_the_device() if reads_rates else nullcontext():
                graphs.update(super()._update)
        except _CaptureError:
            self._replays_update = False
            super()._update()

    def _load(self, batch: Batch, overall: Tensor | None) -> _Graphs | None:
        """Copy a full batch to where its graphs read it."""
        if self._failed or not batch.rows or batch.total_rows != self._config.batch_size:
            return None
        batch = batch.ready()
        shapes = tuple(array.shape for array in batch.arrays)
        if shapes not in self._by_shape:
            if len(self._by_shape) == _MOST_SHAPES:
                return None
            copy = batch.map(lambda array: torch.as_tensor(array).to(self._group.device, copy=True))
            masses = None if overall is None else overall.clone()
            self._by_shape[shapes] = _Graphs(copy, masses, Replay(), Replay())
        graphs = self._by_shape[shapes]
        targets: list[Any] = graphs.batch.arrays
        for target, array in zip(targets, batch.arrays, strict=True):
            target.copy_(torch.as_tensor(array), non_blocking=True)
        if graphs.overall is not None and overall is not None:
            graphs.overall.copy_(overall)
        return graphs

    @contextmanager
    def _rates_on_the_device(self) -> Iterator[None]:
        """Make the learning rates tensors for a block. Schedulers outside it find numbers."""
        groups = self._optimizer.param_groups
        plain = [{"lr": group["lr"], "capturable": group["capturable"]} for group in groups]
        for group, rate in zip(groups, self._rates, strict=True):
            group.update(lr=rate.fill_(group["lr"]), capturable=True)
        try:
            yield
        finally:
            for group, settings in zip(groups, plain, strict=True):
                group.update(settings)

    def _give_up(self, error: _CaptureError) -> None:
        if self._config.compile == "cuda_graph":
            raise ConfigError(
                "compile is 'cuda_graph', but the step cannot be captured. The network and loss "
                "must not read values from the GPU, as `item()`, an `if` on a tensor or a boolean "
                f"index do, nor make tensors on the CPU. Fix that, or turn it 'off'. {error}"
            ) from error
        self._failed = True


def outdated_by_seeding(network: torch.nn.Module) -> bool:
    """Whether a new seed spoils a graph: cuDNN then replaces an RNN's dropout state."""
    return any(isinstance(each, torch.nn.RNNBase) and each.dropout for each in network.modules())


def _has_room() -> bool:
    """Whether memory suffices for a graph, beside which eager steps and validation need as much."""
    return 2 * torch.cuda.memory_reserved() < torch.cuda.mem_get_info()[0]
