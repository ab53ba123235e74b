"""PyTorch as a `Framework`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from spark_dl_ml._cluster.rank import Rank
from spark_dl_ml._core.framework import Course, Files, Framework, Learner, Predict
from spark_dl_ml._core.heads import Head
from spark_dl_ml._core.objectives import Objective
from spark_dl_ml._core.onnx import Quantized
from spark_dl_ml._core.recipe import Recipe
from spark_dl_ml._data.columns import Inputs
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._torch import (
    device_errors,
    exporting,
    forward,
    loose_tensors,
    packing,
    process,
    programs,
    rehearsal,
    settings,
    state,
)
from spark_dl_ml._torch.callback import Callback
from spark_dl_ml._torch.group import connect
from spark_dl_ml._torch.learner import TorchLearner
from spark_dl_ml._torch.losses import Loss
from spark_dl_ml._torch.metrics import check_metric
from spark_dl_ml._torch.optimizers import describe_optimizer


class Torch(Framework):
    name = "torch"
    precisions = (*Framework.precisions, "int8")
    packages = ("torch", "safetensors")
    pickler = packing.Pickler

    copy = staticmethod(packing.duplicate)
    pack = staticmethod(packing.pack)
    unpack = staticmethod(packing.unpack)
    restore = staticmethod(packing.restore)
    input_counts = staticmethod(forward.input_counts)
    float_type = staticmethod(forward.float_type)
    probe = staticmethod(forward.probe)
    parameter_names = staticmethod(forward.parameter_names)
    takes_by_name = staticmethod(forward.takes_by_name)
    seeded = staticmethod(process.seeded)
    claim = staticmethod(process.claim)
    explain = staticmethod(device_errors.explain)
    is_out_of_memory = staticmethod(process.is_out_of_memory)
    release = staticmethod(process.release)
    outline = staticmethod(state.outline)
    write_state = staticmethod(state.write)
    read_state = staticmethod(state.read)
    adopt = staticmethod(programs.adopt)
    declared_rows = staticmethod(programs.declared_rows)
    rehearse = staticmethod(rehearsal.rehearse)
    unused_methods = staticmethod(rehearsal.unused_methods)
    settings_of = staticmethod(settings.settings_of)
    network_settings = staticmethod(settings.network_settings)

    def is_network(self, candidate: object) -> bool:
        return isinstance(candidate, nn.Module)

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
            return Quantized(partial(self.export_onnx, network), torch.get_num_threads())
        return forward.predictor(network, precision)

    def export_onnx(self, network: nn.Module, inputs: Inputs, path: str) -> None:
        exporting.export_onnx(network, inputs, path)

    def objective_of(self, loss: Any) -> Objective:
        return Loss(loss).objective

    def prepare(self, recipe: Recipe, model: Any) -> Recipe:
        for index, loss in enumerate(recipe.losses):
            Loss(loss)
            for metric in recipe.metrics_for(index):
                check_metric(metric)
        for callback in recipe.callbacks:
            if not isinstance(callback, Callback):
                raise ConfigError(
                    f"callbacks takes instances of spark_dl_ml.Callback, not {callback!r}."
                )
        return replace(recipe, optimizer=describe_optimizer(recipe, model))

    def objectives(
        self, network: Any, recipe: Recipe, heads: Sequence[Head], inputs: Inputs
    ) -> list[Objective]:
        return [Loss(loss).objective for loss in recipe.losses]

    @contextmanager
    def join(self, rank: Rank, gpu: int | None) -> Iterator[Callable[[Files, Course], Learner]]:
        with connect(rank, gpu) as group:
            yield partial(TorchLearner, group)
