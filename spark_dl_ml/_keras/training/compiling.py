"""Compiles a model from the Params. Where one is unset, the model's own compiled setting holds."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer

from spark_dl_ml._data.collator import Batch, as_one_value
from spark_dl_ml._errors import ConfigError, suggest
from spark_dl_ml._keras import forward, internals, packing
from spark_dl_ml._keras.training import losses, optimizers
from spark_dl_ml._keras.training.losses import RecordingLoss
from spark_dl_ml._keras.training.metrics import HeadMetric
from spark_dl_ml._network.heads import Head
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.metrics import assign_metrics, unique_name
from spark_dl_ml._train.trainer import TrainSetup


class Outputs:
    """Where the labelled heads are among a model's outputs, and which loss each has."""

    def __init__(self, network: keras.Model, inputs: Any, heads: Sequence[Head]) -> None:
        self._network, self._compiled = network, internals.compile_arguments(network)
        outputs = forward.run_once(network, inputs) if heads else []
        self._structure = keras.tree.map_structure(lambda _: "tensor", outputs)
        keys = forward.output_keys(network, self._structure) if heads else []
        self._places = [keys.index(head.key) for head in heads]
        flat = keras.tree.flatten(outputs)
        self.have_logits = [internals.is_probability(flat[place]) for place in self._places]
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
            chosen = self._per_head(chosen[0], "loss")
        elif all(loss is None for loss in chosen):
            chosen = self._per_head(self._compiled.get("loss"), "The compiled loss")
        if all(loss is None for loss in chosen) and has_own_loss(self._network):
            return chosen
        if any(loss is None for loss in chosen):
            raise ConfigError(
                "loss is required for each label: set it, or compile the model with one."
            )
        return [losses.resolve(loss) for loss in chosen]

    def loss_weights(self, config: TrainConfig) -> list[float]:
        compiled = self._compiled.get("loss_weights")
        weights = config.loss_weights or self._per_head(compiled, "The compiled loss_weights")
        return [1.0 if weight is None else float(weight) for weight in weights]

    def _per_head(self, given: Any, what: str) -> list[Any]:
        """Turn any form that `compile` takes into one entry for each labelled output."""
        names = self._names
        if isinstance(given, Mapping):
            known = sorted(set().union(*names))
            for key in set(given).difference(known):
                raise ConfigError(f"{what} has {key!r}, which is no output. {suggest(key, known)}")
            entries = [next((given[key] for key in each if key in given), None) for each in names]
        elif isinstance(given, list | tuple):
            entries = keras.tree.flatten(given)
            if len(entries) != len(names):
                raise ConfigError(f"{what} has {len(entries)} entries for {len(names)} outputs.")
        else:
            return [given] * len(self._places)
        for place, entry in enumerate(entries):
            if entry is not None and place not in self._places:
                raise ConfigError(
                    f"{what} covers output {min(names[place])!r}, which has no label. Add one to "
                    "labelCols, or set loss and lossWeights for the labels that there are."
                )
        return [entries[place] for place in self._places]


class Compiled:
    """Compiles a model for training, and holds its losses, metrics and scheduling callbacks."""

    def __init__(self, network: keras.Model, setup: TrainSetup) -> None:
        if packing.overrides_compile(network):
            raise ConfigError(
                f"{type(network).__name__} overrides compile, whose arguments a copy of the model "
                "does not get. Make its optimizers and losses in its constructor instead."
            )
        self.network, self._setup = network, setup
        config, before = setup.config, internals.compile_arguments(network)
        self._outputs = outputs = Outputs(network, setup.example.inputs, setup.heads)
        chosen = outputs.losses(config)
        spec = optimizers.describe_optimizer(config, before.get("optimizer"))
        # The model keeps this, which has nothing of ours in it, for `save` and `getModel`.
        plain = {"jit_compile": False} | before | {"optimizer": spec.build()}
        if any(loss is not None for loss in chosen):
            plain["loss"] = outputs.arrange(chosen)
            plain["loss_weights"] = outputs.arrange(outputs.loss_weights(config))
        network.compile(**plain)

        spec, self.scheduler_callbacks = optimizers.schedule(setup, spec)
        optimizer = spec.build()
        if config.precision == "fp16" and not isinstance(optimizer, LossScaleOptimizer):
            optimizer = LossScaleOptimizer(optimizer)
        ours = plain | {"optimizer": optimizer, "jit_compile": False}
        pairs = list(zip(chosen, setup.heads, strict=True))
        self.losses = [RecordingLoss(loss, head) for loss, head in pairs if loss is not None]
        if self.losses:
            ours["loss"] = outputs.arrange(self.losses)
        objectives = [losses.objective_of(loss, head.link) for loss, head in pairs]
        self.metrics: dict[str, HeadMetric] = {}
        """The metrics of the `metrics` Param, by their names in `history`."""
        per_head: list[list[HeadMetric]] = [[] for _ in pairs]
        for index, given in assign_metrics(setup, objectives):
            own = packing.copied(given, "metrics")  # Each head needs a copy of its own.
            metric = HeadMetric(own, setup.heads[index], objectives[index], config)
            self.metrics[unique_name(setup, index, metric.title, self.metrics)] = metric
            per_head[index].append(metric)
        if self.metrics:
            ours |= {"metrics": None, "weighted_metrics": None}
            kind = "weighted_metrics" if config.weighs_metrics else "metrics"
            ours[kind] = outputs.arrange([each or None for each in per_head])
        internals.compile_for_fit_only(network, **ours)
        internals.disable_own_ddp(network)

    def data(self, batch: Batch) -> Any:
        """Arrange a batch as `train_step` takes it."""
        batch = batch.ready()
        x, y = forward.arrange_inputs(self.network, batch.inputs), None
        if labels := batch.labels:
            y = self._outputs.arrange(labels) if self._setup.heads else as_one_value(labels)
        if batch.weight is not None:
            return x, y, batch.weight
        return keras.utils.pack_x_y_sample_weight(x, y)


def has_own_step(network: keras.Model) -> bool:
    """Whether it overrides `train_step` or `compute_loss`."""
    cls, stock = type(network), keras.Model
    return cls.train_step is not stock.train_step or cls.compute_loss is not stock.compute_loss


def has_own_loss(network: keras.Model) -> bool:
    """Whether it has its own step, or its latest call used `add_loss`."""
    return has_own_step(network) or (
        bool(network.losses) and not any(each.regularizer for each in network.weights)
    )
