"""Takes one step with a copy of the model on the driver, and refuses what ranks cannot honour."""

from unittest.mock import Mock

import keras
from keras import ops

from spark_dl_ml._core.framework import Course
from spark_dl_ml._data.feed import Batch
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._keras import forward, internals, packing
from spark_dl_ml._keras.backend import Peers
from spark_dl_ml._keras.compiling import Compiled
from spark_dl_ml._keras.learner import KerasLearner


def rehearse(network: keras.Model, course: Course, batch: Batch) -> dict[str, bool]:
    if not network.trainable_weights:
        raise ConfigError("model has no trainable weights. To score it, use KerasModel.")
    course = packing.Unpickler.loads(packing.Pickler.dumps(course, "A Param"))
    learner = KerasLearner(Peers(), packing.pack(network, {}), course, eager=True)
    _check_outputs(learner.compiled, course, batch)
    optimizer = learner.compiled.network.optimizer
    vars(optimizer)["scale_loss"] = scale_loss = Mock(wraps=optimizer.scale_loss)
    learner.learn(batch)
    if course.recipe.precision == "fp16" and not scale_loss.called:
        raise ConfigError(
            "precision is 'fp16', but the model's train_step does not scale its loss. Take the "
            "gradient of self.optimizer.scale_loss(loss), or use 'bf16'."
        )
    _check_divisible(learner.compiled, course)
    names = learner.scores.finish()
    if course.validates:
        learner.test(batch)
    return {name: learner.scores.is_upward(name) for name in names}


def _check_outputs(compiled: Compiled, course: Course, batch: Batch) -> None:
    outputs = forward.by_key(compiled.network, forward.run_once(compiled.network, batch.inputs))
    for loss, head, label in zip(compiled.losses, course.heads, batch.labels, strict=False):
        output, name = outputs[head.key], loss.objective.name
        values = forward.to_numpy(output)
        if loss.objective.link == "probabilities" and ((values < 0) | (values > 1)).any():
            raise ConfigError(
                f"Loss {name} takes probabilities, but the model returns values from "
                f"{values.min():.3g} to {values.max():.3g}. End it with a softmax or sigmoid, or "
                "give the loss from_logits=True."
            )
        if batch.weight is not None:
            pair = loss.aligned(ops.convert_to_tensor(label), output)
            if not len(loss.call(*(ops.cast(each, loss.dtype) for each in pair)).shape):
                raise ConfigError(
                    f"weightCol needs a loss for each row, but {name} returns one number for the "
                    "batch. Return a value per row."
                )


def _check_divisible(compiled: Compiled, course: Course) -> None:
    """Whether a batch in parts gives the gradient of the whole."""
    recipe = course.recipe
    if recipe.workers == 1 and recipe.accumulation_steps == 1:
        return
    remedy = "or set numWorkers and accumulationSteps to 1"
    for layer in internals.all_layers(compiled.network):
        if recipe.workers > 1 and getattr(layer, "synchronized", False):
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
