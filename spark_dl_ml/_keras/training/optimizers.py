"""Makes the optimizer and its learning-rate schedule from the Params."""

from typing import Any

import keras
from keras import ops
from keras.optimizers.schedules import CosineDecay, LearningRateSchedule, PolynomialDecay

from spark_dl_ml._errors import ConfigError, summarize
from spark_dl_ml._keras import internals
from spark_dl_ml._keras.packing import KerasOptimizerSpec
from spark_dl_ml._network.builder import check_keywords
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.trainer import TrainSetup


def describe_optimizer(config: TrainConfig, compiled: Any) -> KerasOptimizerSpec:
    """Describe the Params' optimizer, or else the compiled one, before any schedule."""
    spec = KerasOptimizerSpec.of(config.optimizer or compiled or "adam").changed(
        **config.optimizer_params
    )
    if config.learning_rate is not None:
        spec = spec.changed(learning_rate=config.learning_rate)
    if config.max_grad_norm is not None:
        spec = spec.changed(global_clipnorm=config.max_grad_norm)
    return spec


def schedule(
    setup: TrainSetup, spec: KerasOptimizerSpec
) -> tuple[KerasOptimizerSpec, list[keras.callbacks.Callback]]:
    """Turn `warmup` and `lrScheduler` into a part of the optimizer, or into callbacks."""
    config, callbacks = setup.config, []
    steps = config.steps(setup.rows)
    warmup = config.warmup_steps(steps)
    if config.scheduler is not None:
        scheduler = _make_scheduler(config, spec, max(1, steps - warmup), setup.validates)
        if isinstance(scheduler, LearningRateSchedule):
            spec = spec.changed(learning_rate=scheduler)
        elif isinstance(scheduler, keras.callbacks.Callback):
            callbacks = [scheduler]
        else:
            raise ConfigError(
                "lrScheduler must return a Keras LearningRateSchedule or callback, but returned "
                f"{scheduler!r}."
            )
    if not warmup:
        return spec, callbacks
    rate = internals.learning_rate(internals.inner_optimizer(spec.build()))
    if callbacks or (config.callbacks and not callable(rate)):  # They may set the rate.
        return spec, [WarmUpCallback(rate, warmup), *callbacks]
    return spec.changed(learning_rate=WarmUp(rate, warmup)), []


def latest_rate(optimizer: keras.Optimizer) -> float:
    inner = internals.inner_optimizer(optimizer)
    rate = internals.learning_rate(inner)
    return float(rate(max(0, int(inner.iterations) - 1))) if callable(rate) else rate


def _make_scheduler(
    config: TrainConfig, spec: KerasOptimizerSpec, steps: int, validates: bool
) -> Any:
    make: Any = config.scheduler
    if isinstance(make, LearningRateSchedule):
        if config.scheduler_params:
            raise ConfigError(
                "lrSchedulerParams is set, but lrScheduler is already built. Unset it."
            )
        return make
    rate = internals.learning_rate(internals.inner_optimizer(optimizer := spec.build()))
    if callable(rate):
        raise ConfigError(
            "lrScheduler is set, but the optimizer has a schedule already. Set learningRate to "
            "replace that one, or unset lrScheduler."
        )
    arguments, settings = [], dict[str, Any]()
    if make == "cosine":
        make, settings = CosineDecay, {"initial_learning_rate": rate, "decay_steps": steps}
    elif make == "linear":
        make = PolynomialDecay
        settings = {"initial_learning_rate": rate, "decay_steps": steps, "end_learning_rate": 0.0}
    elif make == "one_cycle":
        rise = max(0, round(0.3 * steps) - 1)  # The peak is where torch has it.
        make, settings = CosineDecay, {"initial_learning_rate": rate / 25, "warmup_target": rate}
        settings |= {"warmup_steps": rise, "decay_steps": steps - rise}
    elif make == "plateau":
        make = keras.callbacks.ReduceLROnPlateau
        settings = {"monitor": "val_loss" if validates else "loss"}
    else:
        arguments = [optimizer]
    check_keywords("lrSchedulerParams", config.scheduler_params, make, strict=not arguments)
    try:
        return make(*arguments, **(settings | config.scheduler_arguments(make, steps)))
    except Exception as error:
        raise ConfigError(f"Cannot make the lrScheduler. {summarize(error)}") from error


class WarmUp(LearningRateSchedule):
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
    """The warm-up beside other callbacks, which can set a rate only if it is no schedule."""

    def __init__(self, rate: float, steps: int) -> None:
        super().__init__()
        self._rate, self._steps, self._is_over = rate, steps, False

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        optimizer = internals.inner_optimizer(self.model.optimizer)
        self._is_over = self._is_over or int(optimizer.iterations) > self._steps
        if not self._is_over:
            optimizer.learning_rate = self._rate * int(optimizer.iterations) / self._steps
