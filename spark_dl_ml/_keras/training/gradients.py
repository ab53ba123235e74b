"""Has each optimizer apply the gradient of the whole batch, whatever `train_step` computes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

import keras
from keras import ops

from spark_dl_ml._keras import internals
from spark_dl_ml._keras.training.backend import Peers, training_backend
from spark_dl_ml._train.config import TrainConfig


class GradientMean:
    """Averages gradients before `optimizer.apply`, so that clipping and loss scaling come after.

    Each micro-batch on each rank gives a mean. Those are averaged by their mass, in one flat buffer
    and with one all-reduce for each call of `apply`.
    """

    def __init__(self, network: keras.Model, peers: Peers, config: TrainConfig) -> None:
        self._peers, self._batch_size = peers, config.batch_size
        self._halves = config.parallelism.compression == "fp16" and peers.world > 1
        for optimizer in internals.all_optimizers(network):
            vars(optimizer)["apply"] = partial(self._apply, optimizer, optimizer.apply)
        self._inside = False
        self.expect(lambda: 1.0, [], last=True)

    def expect(self, mass: Callable[[], Any], earlier: list[Any], last: bool) -> list[Any]:
        """Announce a micro-batch, with the gradient sums of the `earlier` ones of its step.

        Unless it is the `last`, the step appends the new sums to the list that this returns.
        """
        self._mass, self._earlier, self._last = mass, list(earlier), last
        self._sums: list[Any] = []
        return self._sums

    def _apply(
        self, optimizer: Any, apply: Any, grads: Sequence[Any], trainable_variables: Any = None
    ) -> None:
        if self._inside:  # A loss-scaling optimizer calls the one that it holds.
            return apply(grads, trainable_variables)
        variables = list(trainable_variables or internals.trained_by(optimizer))
        if not optimizer.built:
            optimizer.build(variables)  # TensorFlow makes variables only in the first trace.
        buffer = self._flatten(grads, variables)
        if self._earlier:
            buffer += self._earlier.pop(0)
        if not self._last:
            return self._sums.append(buffer)
        self._inside = True
        try:
            apply(_unflatten(self._sum(buffer), grads, variables), variables)
        finally:
            self._inside = False

    def _sum(self, buffer: Any) -> Any:
        if not self._halves:
            return self._peers.sum(buffer)
        half = ops.cast(buffer / self._batch_size, "float16")  # Only its ratios count.
        return ops.cast(self._peers.sum(half), buffer.dtype)

    def _flatten(self, grads: Sequence[Any], variables: Sequence[Any]) -> Any:
        """Join the gradients, a flag for each that says it exists, and a 1: all times the mass."""
        dtype = "float64" if any(v.dtype == "float64" for v in variables) else "float32"
        parts = [
            ops.zeros(prod(variable.shape), dtype)
            if gradient is None
            else ops.cast(
                ops.reshape(training_backend().dense(gradient), (prod(variable.shape),)), dtype
            )
            for gradient, variable in zip(grads, variables, strict=True)
        ]
        tally = ops.convert_to_tensor([float(each is not None) for each in grads] + [1.0], dtype)
        mass = ops.cast(self._mass(), dtype)
        # A stand-in row has no mass, and may give a gradient that is not finite.
        return ops.where(mass > 0, ops.concatenate([*parts, tally]) * mass, ops.zeros((), dtype))


def _unflatten(buffer: Any, own: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
    ends = list(accumulate(prod(variable.shape) for variable in variables))
    *flat, used = ops.split(ops.divide_no_nan(buffer, buffer[-1]), ends)
    # Only in eager code can a variable be used on one rank and not on another.
    return [
        None
        if own[index] is None and (training_backend().is_tracing() or not used[index])
        else ops.cast(ops.reshape(flat[index], variable.shape), variable.dtype)
        for index, variable in enumerate(variables)
    ]
