"""A learning rate that rises from 0. Keras lets callbacks set a rate only if it is no schedule."""

from typing import Any

import keras
from keras import ops


class WarmUp(keras.optimizers.schedules.LearningRateSchedule):
    """Rises to where `rate`, a number or a schedule, begins."""

    def __init__(self, rate: Any, steps: int) -> None:
        self._rate, self._steps = rate, steps

    def __call__(self, step: Any) -> Any:
        step = ops.cast(ops.convert_to_tensor(step), "float32")
        rate = (
            self._rate(ops.maximum(step - self._steps, 0)) if callable(self._rate) else self._rate
        )
        return ops.minimum(step / self._steps, 1) * ops.cast(ops.convert_to_tensor(rate), "float32")

    def get_config(self) -> dict[str, Any]:
        return {"rate": self._rate, "steps": self._steps}


class WarmUpCallback(keras.callbacks.Callback):
    def __init__(self, rate: float, steps: int) -> None:
        super().__init__()
        self._rate, self._steps, self._is_over = rate, steps, False

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        self._is_over = self._is_over or int(optimizer.iterations) > self._steps
        if not self._is_over:
            optimizer.learning_rate = self._rate * int(optimizer.iterations) / self._steps
