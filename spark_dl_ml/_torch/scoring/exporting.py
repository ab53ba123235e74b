"""Exports a module as an ONNX file."""

import warnings
from typing import Any

import torch
from torch import nn

from spark_dl_ml._data.columns import Inputs
from spark_dl_ml._dependencies import require
from spark_dl_ml._errors import ConfigError, summarize
from spark_dl_ml._log import muted_logging
from spark_dl_ml._torch.forward import by_key

_LARGEST_SINGLE_FILE = 2_000_000_000


class _Plain(nn.Module):
    """Takes tensors in order, and returns tensors in order."""

    def __init__(self, network: nn.Module, call: Any, keywords: list[str] | None) -> None:
        super().__init__()
        self.network, self.call, self.keywords = network, call or network.__call__, keywords

    def outputs(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.keywords:
            return by_key(self.call(**dict(zip(self.keywords, tensors, strict=True))))
        return by_key(self.call(*tensors))

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.outputs(*tensors).values())


def export_onnx(network: nn.Module, inputs: Inputs, path: str, call: Any = None) -> None:
    """Export with every axis open that the network leaves open. `call` stands in for calling it."""
    require("onnxscript", "Exporting to ONNX")
    keywords = list(inputs) if isinstance(inputs, dict) else None
    tensors = tuple(map(torch.tensor, inputs.values() if isinstance(inputs, dict) else inputs))
    plain = _Plain(network, call, keywords).eval()
    axes: Any = tuple(dict.fromkeys(range(each.ndim), torch.export.Dim.AUTO) for each in tensors)
    with torch.no_grad(), warnings.catch_warnings(), muted_logging():
        warnings.simplefilter("ignore")
        names = [f"output_{key}" for key in plain.outputs(*tensors)]
        try:
            torch.onnx.export(
                plain,
                tensors,
                path,
                input_names=keywords or [f"input_{index}" for index in range(len(tensors))],
                output_names=names,
                dynamic_shapes=(axes,),
                dynamo=True,
                external_data=sum(p.nbytes for p in network.parameters()) > _LARGEST_SINGLE_FILE,
                verbose=False,
            )
        except Exception as error:
            raise ConfigError(
                "The network cannot be exported to ONNX, which exportOnnx and precision 'int8' "
                "need. It must not branch on a tensor's value. "
                + summarize(error.__cause__ or error)
            ) from error
