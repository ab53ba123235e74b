"""PyTorch as a `Framework`."""

from functools import partial

import torch
from torch import nn

from spark_dl_ml._network.framework import Framework, Predict
from spark_dl_ml._network.ignored import own_methods
from spark_dl_ml._network.pickling import CODE_FILE
from spark_dl_ml._predict.onnx import Int8Predictor
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._torch import channels_last, forward, packing, process
from spark_dl_ml._torch.scoring import exporting, layers, lightning_hooks


class Torch(Framework):
    name = "torch"
    precisions = (*Framework.precisions, "auto", "int8")
    packages: tuple[str, ...] = ("torch", "safetensors")
    device = process
    pickler = packing.TorchPickler

    copy = staticmethod(packing.duplicate)
    pack = staticmethod(packing.pack)
    unpack = staticmethod(packing.unpack)
    restore = staticmethod(packing.restore)
    input_counts = staticmethod(forward.input_counts)
    float_type = staticmethod(forward.float_type)
    step_predictor = staticmethod(forward.step_predictor)
    cut_at = staticmethod(layers.cut_at)
    as_scored = staticmethod(lightning_hooks.as_scored)
    probe = staticmethod(forward.probe)
    parameter_names = staticmethod(forward.parameter_names)
    takes_by_name = staticmethod(forward.takes_by_name)
    export_onnx = staticmethod(exporting.export_onnx)
    adopt = staticmethod(packing.adopt)
    declared_rows = staticmethod(packing.declared_rows)

    def is_network(self, candidate: object) -> bool:
        return isinstance(candidate, nn.Module)

    def unused_methods(self, network: nn.Module) -> list[str]:
        has_step = "predict_step" in own_methods(network, lightning_hooks.LIBRARIES)
        return ["predict_step"] if has_step and not lightning_hooks.package_of(network) else []

    def class_names(self, files: Files) -> tuple[str, ...]:
        if b"id2label" not in bytes(files[CODE_FILE]):  # So most networks need not be loaded.
            return ()
        names = getattr(getattr(self.unpack(files)[0], "config", None), "id2label", None) or {}
        return tuple(str(names[index]) for index in sorted(names))

    def load(self, files: Files, gpu: int | None) -> nn.Module:
        device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        network, _ = packing.unpack(files)
        assert network is not None
        packing.move_loose_tensors(network, device)
        if gpu is not None and not [*network.parameters(), *network.buffers()]:
            # Inputs go where the network's first tensor is.
            network.register_buffer("_on_device", torch.empty(0), persistent=False)
        return network.to(device)

    def predictor(self, network: nn.Module, precision: str) -> Predict:
        if precision == "int8":
            return Int8Predictor(partial(self.export_onnx, network), torch.get_num_threads())
        return channels_last.scoring(network, forward.predictor(network, precision))


def load(variant: str | None) -> Framework:
    return Torch()
