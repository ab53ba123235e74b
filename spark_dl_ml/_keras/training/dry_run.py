"""Takes one step with a copy of the model on the driver, and refuses what ranks cannot honour."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import keras
from keras import ops

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._data.columns import Inputs
from spark_dl_ml._errors import ConfigError, WrongResult
from spark_dl_ml._keras import forward, internals, packing
from spark_dl_ml._keras.training.backend import Peers
from spark_dl_ml._keras.training.callbacks import check_monitor
from spark_dl_ml._keras.training.compiling import Compiled, has_own_loss, has_own_step
from spark_dl_ml._keras.training.trainer import KerasTrainer
from spark_dl_ml._network import ignored
from spark_dl_ml._train.augmenting import try_augment
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.framework import DryRunReport
from spark_dl_ml._train.trainer import TrainSetup

_HOOKS = [
    name
    for name in vars(keras.callbacks.Callback)
    if name.startswith("on_") and "predict" not in name
]
_FIT_METHODS = ("fit", "evaluate", "train_on_batch", "make_train_function", "make_test_function")
# For more weights than this the optimizer is not tried, as its state would fill the driver.
_MOST_WEIGHTS_TO_UPDATE = 1 << 21


def dry_run(network: keras.Model, setup: TrainSetup, batch: Batch) -> DryRunReport:
    if not network.trainable_weights:
        raise ConfigError("model has no trainable weights. To score it, use KerasModel.")
    _check_weights_and_state(network, setup)
    setup = packing.copied(setup, "A Param")
    config = setup.config
    if not setup.heads:
        _check_own_loss(network, setup, batch)
    trainer = KerasTrainer(Peers(), *packing.duplicate(network), setup, eager=True)
    compiled = trainer.compiled
    keys = _check_outputs(compiled, setup, batch) if setup.heads else []
    if config.augment:
        try_augment(partial(trainer.augment, seed=0), batch)
    updates = _Updates(compiled.network)
    trainer.learn(batch)
    if config.precision == "fp16" and not updates.scales_loss:
        raise ConfigError(
            "precision is 'fp16', but the model's train_step does not scale its loss. Take the "
            "gradient of self.optimizer.scale_loss(loss), or use 'bf16'."
        )
    _check_divisible(compiled, setup)
    applied = any(each is compiled.network.optimizer for each in updates.by)
    found = [*_unused_by_step(compiled, setup, batch.weight is not None, applied)]
    found += _unused_in_params(network, config)
    spare = [key for key in keys if key not in {head.key for head in setup.heads}]
    if spare and updates.without_gradient:
        raise ignored.untrained_output(", ".join(spare), sorted(updates.without_gradient))
    directions = {name: trainer.tracker.is_upward(name) for name in trainer.tracker.finish()}
    held_out = {f"val_{name}": up for name, up in directions.items() if setup.validates}
    for callback in config.callbacks + compiled.scheduler_callbacks:
        found += check_monitor(callback, directions | held_out)
    if setup.validates:
        trainer.test(batch)
    return DryRunReport(directions, found)


class _Updates:
    """Notes which optimizers a step calls, and which weights it gives them no gradient for."""

    def __init__(self, network: keras.Model) -> None:
        self.by: list[keras.Optimizer] = []
        self.without_gradient: set[str] = set()
        self.scales_loss = False
        vars(network.optimizer)["scale_loss"] = partial(self._scale, network.optimizer.scale_loss)
        self._is_small = forward.count_weights(network) <= _MOST_WEIGHTS_TO_UPDATE
        for optimizer in internals.all_optimizers(network):
            vars(optimizer)["apply"] = partial(self._apply, optimizer, optimizer.apply)

    def _scale(self, scale_loss: Any, loss: Any) -> Any:
        self.scales_loss = True
        return scale_loss(loss)

    def _apply(
        self, optimizer: Any, apply: Any, grads: Sequence[Any], trainable_variables: Any = None
    ) -> None:
        self.by.append(optimizer)
        pairs = zip(grads, trainable_variables or internals.trained_by(optimizer), strict=False)
        self.without_gradient |= {variable.path for gradient, variable in pairs if gradient is None}
        if self._is_small or all(gradient is None for gradient in grads):
            apply(grads, trainable_variables)


def _check_weights_and_state(network: keras.Model, setup: TrainSetup) -> None:
    for each in network.trainable_weights:
        if each.dtype in ("bfloat16", "float16"):
            raise WrongResult(
                f"Weight {each.path!r} is {each.dtype}, which rounds most updates away. Build the "
                f"model with the dtype 'mixed_{each.dtype}', and copy the weights with "
                "set_weights. Frozen ones may stay as they are."
            )
    if setup.config.shuffle and forward.stateful_layers(network):
        raise WrongResult(
            "The model is stateful, but shuffle would mix the rows that it remembers. Set "
            "shuffle=False."
        )


def _check_own_loss(network: keras.Model, setup: TrainSetup, batch: Batch) -> None:
    """Check a fit in which no output has a label."""
    if forward.has_call(network) and not has_own_loss(network):
        forward.run_once(network, batch.inputs)  # It may call add_loss.
    if not has_own_loss(network):
        raise WrongResult(
            "There is no label, as labelCol is '' or its column does not exist, and the model has "
            "no loss of its own from train_step, compute_loss or add_loss. Set labelCol and loss."
        )
    config = setup.config
    unused = {
        "metrics": config.metrics,
        "loss": any(config.losses),
        "lossWeights": config.loss_weights,
    }
    for param in filter(unused.get, unused):
        raise WrongResult(f"{param} is for an output with a label, but there is none. Unset it.")
    if batch.weight is not None and not has_own_step(network):
        raise WrongResult("weightCol weighs a label's loss, but there is no label. Unset it.")


def _check_outputs(compiled: Compiled, setup: TrainSetup, batch: Batch) -> list[str]:
    """Check the outputs against their losses, and return the keys of all outputs."""
    outputs = forward.by_key(compiled.network, forward.run_once(compiled.network, batch.inputs))
    for loss, head, label in zip(compiled.losses, setup.heads, batch.labels, strict=False):
        output, name = outputs[head.key], loss.objective.name
        if batch.weight is not None:
            pair = loss.aligned(ops.convert_to_tensor(label), output)
            if not len(loss.call(*(ops.cast(each, loss.dtype) for each in pair)).shape):
                raise ConfigError(
                    f"weightCol needs a loss for each row, but {name} returns one number for the "
                    "batch. Return a value per row."
                )
    return list(outputs)


def _check_divisible(compiled: Compiled, setup: TrainSetup) -> None:
    """Refuse a model for which a batch in parts would not give the gradient of the whole."""
    config = setup.config
    if config.workers == 1 and config.accumulation_steps == 1:
        return
    remedy = "or set numWorkers and accumulationSteps to 1"
    for layer in internals.all_layers(compiled.network):
        if config.workers > 1 and getattr(layer, "synchronized", False):
            raise ConfigError(
                f"Layer {layer.name!r} is a synchronized BatchNormalization, but each worker "
                "normalizes with its own rows. Pass synchronized=False, or set numWorkers to 1."
            )
    for loss in compiled.losses:
        if loss.reduction in ("sum", "none", None):
            raise ConfigError(
                f"Loss {loss.objective.name} has reduction={loss.reduction!r}, but the parts of a "
                f"batch are averaged. Use the default reduction, {remedy}."
            )
        if loss.mass is not None and len(compiled.losses) > 1:
            raise ConfigError(
                f"Loss {loss.objective.name} leaves positions out or divides by weights (a mask, "
                "ignore_class or mean_with_sample_weight), which beside other labels cannot be "
                f"averaged over the parts of a batch. Train on one label, {remedy}."
            )


def _unused_in_params(network: keras.Model, config: TrainConfig) -> Iterator[str]:
    own = ignored.own_methods(network, ("keras.",))
    unused = [name for name in own if name in _FIT_METHODS + forward.PREDICT_METHODS]
    yield from ignored.unused_method_warnings(network, unused, trains=True)
    for callback in config.callbacks:
        yield from ignored.unused_hook_warnings(
            callback, ignored.own_methods(callback, ("keras.",)), _HOOKS
        )
    for key, param, value in (
        ("learning_rate", "learningRate", config.learning_rate),
        ("global_clipnorm", "maxGradNorm", config.max_grad_norm),
    ):
        if value is not None and key in config.optimizer_params:
            yield ignored.overruled_warning(f"optimizerParams[{key!r}]", f"{param} is set")
    is_built = isinstance(config.scheduler, keras.optimizers.schedules.LearningRateSchedule)
    if is_built and config.learning_rate is not None:
        yield ignored.overruled_warning("learningRate", "lrScheduler sets rates of its own")


def _unused_by_step(
    compiled: Compiled, setup: TrainSetup, weighted: bool, applied: bool
) -> Iterator[str]:
    """Warn of Params that `train_step` ignores. `applied` says if it used the optimizer."""
    config = setup.config
    computed = [loss for loss in compiled.losses if loss.value is not None]
    tuning: dict[str, Any] = {
        "optimizer": config.optimizer,
        "optimizerParams": config.optimizer_params,
        "learningRate": config.learning_rate,
        "lrScheduler": config.scheduler,
        "maxGradNorm": config.max_grad_norm,
    }
    unused = {
        "loss": any(each is not None for each in config.losses) and not computed,
        "lossWeights": config.loss_weights and not computed,
        "weightCol": weighted and computed and not any(loss.was_weighted for loss in computed),
        "metrics": not all(metric.was_updated for metric in compiled.metrics.values()),
        **{param: value and not applied for param, value in tuning.items()},
    }
    for param in filter(unused.get, unused):
        yield f"{param} does nothing, since the model's train_step or compute_loss ignores it."


def multiply_adds(network: keras.Model, inputs: Inputs) -> list[int]:
    """Take each weight matrix once for each position of the input that its layer was built for."""
    first: Any = next(iter(keras.tree.flatten(inputs)), None)
    rows, length = (*getattr(first, "shape", ()), 1, 1)[:2]
    counts = []
    for layer in internals.all_layers(network):
        if len(internals.all_layers(layer)) > 1 or isinstance(layer, keras.layers.Embedding):
            continue
        shape = (layer.get_build_config() or {}).get("input_shape") or ()
        axes = [size or length for size in shape[1:-1] if isinstance(size, int | None)]
        matrices = [math.prod(each.shape) for each in layer.weights if len(each.shape) > 1]
        counts += [rows * math.prod(axes) * size for size in matrices]
    return counts
