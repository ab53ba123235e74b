"""PyTorch as a `Framework`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from spark_dl_ml._data.columns import Inputs
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._network.framework import Framework, Predict
from spark_dl_ml._network.heads import Head
from spark_dl_ml._network.pickling import CODE_FILE
from spark_dl_ml._predict.onnx import Int8Predictor
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._torch import (
    captured,
    channels_last,
    forward,
    half_precision,
    loose_tensors,
    packing,
    process,
)
from spark_dl_ml._torch.callback import Callback
from spark_dl_ml._torch.scoring import exporting, layers, lightning_hooks
from spark_dl_ml._torch.training import dry_run, fingerprints, inspection, spilling, state, transfer
from spark_dl_ml._torch.training.group import connect
from spark_dl_ml._torch.training.losses import HeadLoss, check_apart
from spark_dl_ml._torch.training.metrics import check_metric
from spark_dl_ml._torch.training.optimizers import describe_optimizer
from spark_dl_ml._torch.training.trainer import TorchTrainer
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.objectives import Objective
from spark_dl_ml._train.trainer import Trainer, TrainSetup
from spark_dl_ml._worker.rank import Rank


class Torch(Framework):
    name = "torch"
    precisions = (*Framework.precisions, "int8")
    packages: tuple[str, ...] = ("torch", "safetensors")
    pickler = packing.TorchPickler

    copy = staticmethod(packing.duplicate)
    spilling = staticmethod(spilling.spilling)
    pack = staticmethod(packing.pack)
    unpack = staticmethod(packing.unpack)
    restore = staticmethod(packing.restore)
    input_counts = staticmethod(forward.input_counts)
    float_type = staticmethod(forward.float_type)
    widen = staticmethod(half_precision.widen)
    step_predictor = staticmethod(forward.step_predictor)
    cut_at = staticmethod(layers.cut_at)
    as_scored = staticmethod(lightning_hooks.as_scored)
    probe = staticmethod(forward.probe)
    parameter_names = staticmethod(forward.parameter_names)
    takes_by_name = staticmethod(forward.takes_by_name)
    seeded = staticmethod(process.seeded)
    claim = staticmethod(process.claim)
    has_bfloat16 = staticmethod(process.has_bfloat16)
    multiplying = staticmethod(process.multiplying)
    accelerator = staticmethod(transfer.accelerator)
    explain = staticmethod(process.explain)
    is_out_of_memory = staticmethod(process.is_out_of_memory)
    release = staticmethod(process.release)
    outline = staticmethod(state.outline)
    multiply_adds = staticmethod(inspection.multiply_adds)
    write_state = staticmethod(state.write)
    read_state = staticmethod(state.read)
    adopt = staticmethod(captured.adopt)
    declared_rows = staticmethod(captured.declared_rows)
    unused_methods = staticmethod(dry_run.unused_methods)
    dry_run = staticmethod(dry_run.dry_run)
    settings_of = staticmethod(fingerprints.settings_of)
    network_settings = staticmethod(fingerprints.network_settings)
    trainable_weights = staticmethod(fingerprints.trainable_weights)

    def is_network(self, candidate: object) -> bool:
        return isinstance(candidate, nn.Module)

    def learning_rates(self, value: object) -> list[Any]:
        return [float(group["lr"]) for group in getattr(value, "param_groups", ())]

    def class_names(self, files: Files) -> tuple[str, ...]:
        if b"id2label" not in bytes(files[CODE_FILE]):  # So most networks need not be loaded.
            return ()
        names = getattr(getattr(self.unpack(files)[0], "config", None), "id2label", None) or {}
        return tuple(str(names[index]) for index in sorted(names))

    def gpu_count(self) -> int:
        return torch.cuda.device_count()

    def load(self, files: Files, gpu: int | None) -> nn.Module:
        device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        network, _ = packing.unpack(files)
        assert network is not None
        loose_tensors.move(network, device)
        if gpu is not None and not [*network.parameters(), *network.buffers()]:
            # Inputs go where the network's first tensor is.
            network.register_buffer("_on_device", torch.empty(0), persistent=False)
        return network.to(device)

    def predictor(self, network: nn.Module, precision: str) -> Predict:
        if precision == "int8":
            return Int8Predictor(partial(self.export_onnx, network), torch.get_num_threads())
        return channels_last.scoring(network, forward.predictor(network, precision))

    def export_onnx(self, network: nn.Module, inputs: Inputs, path: str) -> None:
        exporting.export_onnx(network, inputs, path)

    def objective_of(self, loss: Any) -> Objective:
        return (
            Objective(name="trainStep", family="unknown")
            if loss is None
            else HeadLoss(loss).objective
        )

    def prepare(self, config: TrainConfig, model: Any) -> TrainConfig:
        with process.seeded(config.seed):  # A loss's class may draw parameters.
            losses = tuple(each() if isinstance(each, type) else each for each in config.losses)
        check_apart(losses, model)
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


def load(variant: str | None) -> Framework:
    return Torch()
