"""Keeps frozen weights out of checkpoints. A rank that resumes has them from the driver."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._torch import state
from spark_dl_ml._torch.half_precision import HALF_TYPES


class FrozenWeights:
    """Knows them by their checksums, since a step may change one without a gradient."""

    def __init__(self, network: nn.Module | None) -> None:
        named = () if network is None else network.named_parameters()
        self._checksums = {name: _checksum(each) for name, each in named if not each.requires_grad}

    def leave_out(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Drop the unchanged ones from each set of weights, and add their checksums."""
        result, unchanged = dict(saved), dict[str, int]()
        for key, weights in saved.items():
            pieces = weights["parameters"] if weights else {}
            same = {
                name: checksum
                for name, checksum in self._checksums.items()
                if name in pieces and _checksum(pieces[name]["values"]) == checksum
            }
            if same:
                kept = {name: piece for name, piece in pieces.items() if name not in same}
                result[key], unchanged = weights | {"parameters": kept}, unchanged | same
        return result | {"unchanged": unchanged}

    @staticmethod
    def check(saved: dict[str, Any], network: nn.Module) -> None:
        for name, checksum in saved.get("unchanged", {}).items():
            parameter = network.get_parameter(name)
            piece = state.piece_of(parameter)["values"]
            is_whole = piece.numel() and piece.shape == parameter.shape
            # An earlier release trained a network in the half precision that it came in.
            types = piece.dtype, *HALF_TYPES.values()
            if is_whole and checksum not in (_checksum(piece.to(each)) for each in types):
                raise ConfigError(
                    f"The checkpoint leaves out the frozen weight {name!r}, which has other values "
                    "in this model. Pass the network that it began with, or choose another "
                    "checkpointPath."
                )


def _checksum(tensor: Tensor) -> int:
    values = tensor.detach().to_dense().cpu().contiguous()
    return zlib.crc32(values.view(-1).view(torch.uint8).numpy().data)
