"""Compiles a model from the Params, and from what it was compiled with where they are silent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from spark_dl_ml._data.collator import Batch, as_one_value
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._keras import forward, internals, packing
from spark_dl_ml._keras.training import losses, optimizers
from spark_dl_ml._keras.training.losses import RecordingLoss
from spark_dl_ml._keras.training.metrics import HeadMetric
from spark_dl_ml._network.heads import Head
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.metrics import assign_metrics, unique_name
from spark_dl_ml._train.trainer import TrainSetup


class Outputs:
    """Where the labelled heads are among a model's outputs."""

    def __init__(self, network: keras.Model, inputs: Any, heads: Sequence[Head]) -> None:
        self._network = network
        outputs = forward.run_once(network, inputs) if heads else []
        self._structure = keras.tree.map_structure(lambda _: "tensor", outputs)
        keys = forward.output_keys(network, self._structure) if heads else []
        self._places = [keys.index(head.key) for head in heads]
        flat = keras.tree.flatten(outputs)
        self.have_logits = [internals.has_logits_behind_it(flat[place]) for place in self._places]
        layers = (heads and getattr(network, "output_names", None)) or keys
        self._names = [{key, layer} for key, layer in zip(keys, layers, strict=True)]

    def arrange(self, per_head: Sequence[Any]) -> Any:
        """Put values into the structure of the outputs, with None for those that have no label."""
        by_place = dict(zip(self._places, per_head, strict=True))
        flat = [by_place.get(place) for place in range(len(self._names))]
        return keras.tree.pack_sequence_as(self._structure, flat)

    def losses(self, config: TrainConfig) -> list[Any]:
        """Choose each head's loss. All are None if the model computes its loss by itself."""
        if not self._places:
            return []
        chosen = list(config.losses)
        if isinstance(chosen[0], Mapping):
            chosen = losses.for_heads(chosen[0], "loss", self._names, self._places)
        elif all(loss is None for loss in chosen):
            compiled = internals.compile_arguments(self._network).get("loss")
            chosen = losses.for_heads(compiled, "The compiled loss", self._names, self._places)
        if all(loss is None for loss in chosen) and has_own_loss(self._network):
            return chosen
        if any(loss is None for loss in chosen):
            raise ConfigError(
                "loss is required for each label: set it, or compile the model with one."
            )
        return [losses.resolve(loss) for loss in chosen]

    def loss_weights(self, config: TrainConfig) -> list[float]:
        compiled = internals.compile_arguments(self._network).get("loss_weights")
        weights = config.loss_weights or losses.for_heads(
            compiled, "The compiled loss_weights", self._names, self._places
        )
        return [1.0 if weight is None else float(weight) for weight in weights]


@dataclass(frozen=True, kw_only=True)
class Compiled:
    """A model that is compiled for training, with handles on its losses and metrics."""

    network: keras.Model
    outputs: Outputs
    has_heads: bool
    losses: list[RecordingLoss]
    metrics: dict[str, HeadMetric]
    """The metrics of the `metrics` Param, by their names in `history`."""
    callbacks: list[keras.callbacks.Callback]
    """The callbacks that make up `lrScheduler`."""

    def data(self, batch: Batch) -> Any:
        """Arrange a batch as `train_step` takes it."""
        batch = batch.ready()
        x = forward.as_given(self.network, batch.inputs)
        y = self.outputs.arrange(batch.labels) if self.has_heads else as_one_value(batch.labels)
        if batch.weight is not None:
            return x, y if batch.labels else None, batch.weight
        return keras.utils.pack_x_y_sample_weight(x, y if batch.labels else None)


def compile_for(network: keras.Model, setup: TrainSetup) -> Compiled:
    if packing.overrides_compile(network):
        raise ConfigError(
            f"{type(network).__name__} overrides compile, whose arguments a copy of the model does "
            "not get. Make its optimizers and losses in its constructor instead."
        )
    config, before = setup.config, internals.compile_arguments(network)
    outputs = Outputs(network, setup.example.inputs, setup.heads)
    chosen = outputs.losses(config)
    spec = optimizers.describe_optimizer(config, before.get("optimizer"))
    # The model keeps this, which has nothing of ours in it, for `save` and `getModel`.
    plain = {"jit_compile": False} | before | {"optimizer": spec.build()}
    if any(loss is not None for loss in chosen):
        plain["loss"] = outputs.arrange(chosen)
        plain["loss_weights"] = outputs.arrange(outputs.loss_weights(config))
    network.compile(**plain)

    steps = config.steps(setup.rows)
    spec, callbacks = optimizers.schedule(config, spec, steps, setup.validates)
    ours = plain | {"optimizer": spec.build(), "jit_compile": False}
    if config.precision == "fp16" and not isinstance(
        ours["optimizer"], keras.optimizers.LossScaleOptimizer
    ):
        ours["optimizer"] = keras.optimizers.LossScaleOptimizer(ours["optimizer"])
    pairs = list(zip(chosen, setup.heads, strict=True))
    watched = [RecordingLoss(loss, head) for loss, head in pairs if loss is not None]
    if watched:
        ours["loss"] = outputs.arrange(watched)
    objectives = [losses.objective_of(loss, head.link) for loss, head in pairs]
    named: dict[str, HeadMetric] = {}
    per_head: list[list[HeadMetric]] = [[] for _ in pairs]
    for index, given in assign_metrics(setup, objectives):
        # Each head gets a copy of its own.
        own = packing.KerasUnpickler.loads(packing.KerasPickler.dumps(given, "metrics"))
        metric = HeadMetric(own, setup.heads[index], objectives[index], config)
        named[unique_name(setup, index, metric.title, named)] = metric
        per_head[index].append(metric)
    if named:
        ours |= {"metrics": None, "weighted_metrics": None}
        kind = "weighted_metrics" if config.weighs_metrics else "metrics"
        ours[kind] = outputs.arrange([each or None for each in per_head])
    internals.compile_unseen(network, **ours)
    internals.keep_to_this_rank(network)
    return Compiled(
        network=network,
        outputs=outputs,
        has_heads=bool(setup.heads),
        losses=watched,
        metrics=named,
        callbacks=callbacks,
    )


def has_own_loss(network: keras.Model) -> bool:
    cls = type(network)
    custom = (
        cls.train_step is not keras.Model.train_step
        or cls.compute_loss is not keras.Model.compute_loss
    )
    return custom or (bool(network.losses) and not any(v.regularizer for v in network.weights))
