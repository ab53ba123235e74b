"""PyTorch as a `TrainingFramework`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from spark_dl_ml._data.columns import Inputs
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._network.heads import Head
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._torch import packing, process
from spark_dl_ml._torch.callback import Callback
from spark_dl_ml._torch.framework import Torch
from spark_dl_ml._torch.training import (
    dry_run,
    fingerprints,
    half_precision,
    inspection,
    spilling,
    state,
)
from spark_dl_ml._torch.training.criterion import HeadLoss, refuse_model_parameters
from spark_dl_ml._torch.training.group import connect
from spark_dl_ml._torch.training.metrics import check_metric
from spark_dl_ml._torch.training.optimizers import describe_optimizer
from spark_dl_ml._torch.training.trainer import TorchTrainer
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.framework import TrainingFramework
from spark_dl_ml._train.objectives import Objective
from spark_dl_ml._train.trainer import Trainer, TrainSetup
from spark_dl_ml._worker.rank import Rank


class TorchTraining(Torch, TrainingFramework):
    spilling = staticmethod(spilling.spilling)
    widen = staticmethod(half_precision.widen)
    completed = staticmethod(packing.completed)
    outline = staticmethod(fingerprints.outline)
    multiply_adds = staticmethod(inspection.multiply_adds)
    write_state = staticmethod(state.write)
    read_state = staticmethod(state.read)
    dry_run = staticmethod(dry_run.dry_run)
    settings_of = staticmethod(fingerprints.settings_of)
    network_settings = staticmethod(fingerprints.network_settings)
    trainable_weights = staticmethod(fingerprints.trainable_weights)

    def prepare(self, config: TrainConfig, model: Any) -> TrainConfig:
        with process.seeded(config.seed):  # A loss's class may draw parameters.
            losses = tuple(each() if isinstance(each, type) else each for each in config.losses)
        refuse_model_parameters(losses, model)
        config = _with_own_step(replace(config, losses=losses))
        for index, loss in enumerate(config.losses):
            if config.step is None:
                HeadLoss(loss)
            for metric in config.metrics_for(index):
                check_metric(metric)
        for callback in config.callbacks:
            if not isinstance(callback, Callback):
                raise ConfigError(
                    f"callbacks takes instances of spark_dl_ml.Callback, not {callback!r}."
                )
        return replace(config, optimizer=describe_optimizer(config, model))

    def objective_of(self, loss: Any) -> Objective:
        return (
            Objective(name="trainStep", family="unknown")
            if loss is None
            else HeadLoss(loss).objective
        )

    def objectives(
        self, network: Any, config: TrainConfig, heads: Sequence[Head], inputs: Inputs
    ) -> list[Objective]:
        objectives = list(map(self.objective_of, config.losses))
        if config.step == "model" and _is_classifier(network, heads):
            return [replace(each, usual_task="classification") for each in objectives]
        return objectives

    @contextmanager
    def join(self, rank: Rank, gpu: int | None) -> Iterator[Callable[[Files, TrainSetup], Trainer]]:
        with connect(rank, gpu) as group:
            yield partial(TorchTrainer, group)

    def learning_rates(self, value: object) -> list[Any]:
        return [float(group["lr"]) for group in getattr(value, "param_groups", ())]


def _with_own_step(config: TrainConfig) -> TrainConfig:
    """Make `loss="model"` a step, and refuse the Params that a step leaves without effect."""
    if config.step is not None and any(loss is not None for loss in config.losses):
        raise ConfigError("Both loss and trainStep are set. Set one of them to None.")
    if all(isinstance(loss, str) and loss == "model" for loss in config.losses):
        config = replace(config, step="model", losses=(None,) * len(config.losses))
    if config.step is not None and config.loss_weights:
        raise ConfigError("lossWeights weighs each label's loss, but a step returns one. Unset it.")
    return config


def _is_classifier(network: nn.Module, heads: Sequence[Head]) -> bool:
    """Whether it is one of Hugging Face's, which say so in their names, with one class a row."""
    kind = getattr(getattr(network, "config", None), "problem_type", None)
    is_named = type(network).__name__.endswith("Classification")
    return is_named and kind in (None, "single_label_classification") and heads[0].size > 1


FRAMEWORK = TorchTraining()
