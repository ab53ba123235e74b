"""Finds what a Keras model or its Params hold that a fit will not use."""

from collections.abc import Iterator
from typing import Any

import keras

from spark_dl_ml._core.config import TrainConfig
from spark_dl_ml._core.trainer import TrainSetup
from spark_dl_ml._keras.compiling import Compiled
from spark_dl_ml._network import ignored

_HOOKS = [
    name
    for name in vars(keras.callbacks.Callback)
    if name.startswith("on_") and "predict" not in name
]
_OF_FIT = ("fit", "evaluate", "train_on_batch", "make_train_function", "make_test_function")
_OF_PREDICT = ("predict", "predict_on_batch", "make_predict_function")


def unused_methods(network: keras.Model, trains: bool) -> list[str]:
    names = _OF_FIT + _OF_PREDICT if trains else _OF_PREDICT
    return [name for name in ignored.own_methods(network, ("keras.",)) if name in names]


def in_the_params(network: keras.Model, config: TrainConfig) -> Iterator[str]:
    yield from ignored.of_methods(network, unused_methods(network, trains=True), trains=True)
    for callback in config.callbacks:
        yield from ignored.of_hooks(callback, ignored.own_methods(callback, ("keras.",)), _HOOKS)
    for key, param, value in (
        ("learning_rate", "learningRate", config.learning_rate),
        ("global_clipnorm", "maxGradNorm", config.max_grad_norm),
    ):
        if value is not None and key in config.optimizer_params:
            yield ignored.of_shadowed(f"optimizerParams[{key!r}]", f"{param} is set")


def in_a_step(
    compiled: Compiled, setup: TrainSetup, weighted: bool, applied: bool
) -> Iterator[str]:
    """Warn of Params that `train_step` passed over. `applied` says if it used the optimizer."""
    config = setup.config
    computed = [loss for loss in compiled.losses if loss.value is not None]
    tuning: dict[str, Any] = {
        "optimizer": config.optimizer,
        "optimizerParams": config.optimizer_params,
        "learningRate": config.learning_rate,
        "lrScheduler": config.scheduler,
        "maxGradNorm": config.max_grad_norm,
    }
    passed_over = {
        "loss": any(each is not None for each in config.losses) and not computed,
        "lossWeights": config.loss_weights and not computed,
        "weightCol": weighted and computed and not any(loss.was_weighted for loss in computed),
        "metrics": not all(metric.was_updated for metric in compiled.metrics.values()),
        **{param: value and not applied for param, value in tuning.items()},
    }
    for param in filter(passed_over.get, passed_over):
        yield f"{param} does nothing, since the model's train_step or compute_loss passes it over."
