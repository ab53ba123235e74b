"""Keras as a `TrainingFramework`."""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._data.columns import Inputs
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._keras import forward, internals, packing
from spark_dl_ml._keras.backend import ON_TENSORFLOW, on_cpu
from spark_dl_ml._keras.framework import Keras
from spark_dl_ml._keras.training import dry_run, fingerprints, losses, metrics
from spark_dl_ml._keras.training.backend import training_backend
from spark_dl_ml._keras.training.callbacks import check_callback
from spark_dl_ml._keras.training.compiling import Outputs
from spark_dl_ml._keras.training.optimizers import describe_optimizer
from spark_dl_ml._keras.training.trainer import KerasTrainer
from spark_dl_ml._network.heads import Head
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.framework import DryRunReport, TrainingFramework
from spark_dl_ml._train.objectives import Objective
from spark_dl_ml._train.trainer import Trainer, TrainSetup
from spark_dl_ml._worker import memory
from spark_dl_ml._worker.rank import Rank


class KerasTraining(Keras, TrainingFramework):
    settings_of = staticmethod(fingerprints.settings_of)
    multiply_adds = staticmethod(dry_run.multiply_adds)

    def prepare(self, config: TrainConfig, model: Any) -> TrainConfig:
        def resolve_loss(given: Any) -> Any:
            if isinstance(given, Mapping):
                return {key: resolve_loss(each) for key, each in given.items()}
            return None if given is None else losses.resolve(given)

        if config.compile not in ("auto", "off"):
            raise ConfigError(
                f"compile is {config.compile!r}, which is for TorchEstimator. Use 'auto' or 'off'. "
                "For XLA, compile the model with jit_compile=True."
            )
        for callback in config.callbacks:
            check_callback(callback)
        with on_cpu():
            if config.optimizer is not None:
                describe_optimizer(config, None).build()
            # Names are looked up here, where the user's own are registered.
            return replace(
                config,
                losses=tuple(map(resolve_loss, config.losses)),
                metrics=keras.tree.map_structure(metrics.resolve, config.metrics),
            )

    def may_compute_loss(self, config: TrainConfig, model: Any) -> bool:
        compiled = self.is_network(model) and internals.compile_arguments(model).get("loss")
        return not compiled and all(loss is None for loss in config.losses)

    def takes_whole_batch(self, network: keras.Model, config: TrainConfig) -> bool:
        return not forward.has_call(network)

    def objective_of(self, loss: Any) -> Objective:
        return losses.objective_of(None if isinstance(loss, Mapping) else loss, None)

    def objectives(
        self, network: Any, config: TrainConfig, heads: Sequence[Head], inputs: Inputs
    ) -> list[Objective]:
        outputs = Outputs(network, inputs, heads)
        # On TensorFlow, Keras goes back to the logits, so from_logits=True suits an activation too.
        return [
            losses.objective_of(loss, "probabilities" if has_logits and ON_TENSORFLOW else None)
            for loss, has_logits in zip(outputs.losses(config), outputs.have_logits, strict=True)
        ]

    def dry_run(self, network: keras.Model, setup: TrainSetup, batch: Batch) -> DryRunReport:
        with memory.releasing_memory():
            return dry_run.dry_run(network, setup, batch)

    @contextmanager
    def join(self, rank: Rank, gpu: int | None) -> Iterator[Callable[[Files, TrainSetup], Trainer]]:
        with training_backend().connect(rank, gpu) as peers:
            yield lambda files, setup: KerasTrainer(peers, *packing.unpack(files)[:2], setup)

    def write_state(self, state: Any, stream: Any) -> None:
        pickle.dump(state, stream, protocol=5)

    def read_state(self, stream: Any) -> Any:
        return pickle.loads(stream.read())

    def outline(self, network: keras.Model) -> list[str]:
        """List the layers without their names, which Keras numbers through the whole process."""

        def name(value: Any) -> str:
            is_plain = value is None or isinstance(value, str | float)
            return str(value) if is_plain else getattr(value, "__name__", type(value).__name__)

        parts = [
            value
            for layer in internals.all_layers(network)
            for value in (layer, getattr(layer, "activation", None), getattr(layer, "rate", None))
        ]
        for optimizer in internals.all_optimizers(network):
            parts += [optimizer, internals.learning_rate(optimizer)]
        parts += keras.tree.flatten(internals.compile_arguments(network).get("loss"))
        return [*map(name, parts), *(f"{list(each.shape)}" for each in network.weights)]

    def trainable_weights(self, network: keras.Model) -> Iterator[np.ndarray]:
        return map(forward.to_numpy, network.trainable_weights)

    def learning_rates(self, value: object) -> list[Any]:
        return (
            [value.get_config().get("learning_rate")] if isinstance(value, keras.Optimizer) else []
        )


FRAMEWORK = KerasTraining()
