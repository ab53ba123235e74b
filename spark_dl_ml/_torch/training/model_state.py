"""A rank's network, strategy, optimizer and schedule, and their part of a checkpoint."""

import zlib
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._torch import packing
from spark_dl_ml._torch.forward import HALF_TYPES
from spark_dl_ml._torch.training import criterion, state, strategies
from spark_dl_ml._torch.training.group import Group
from spark_dl_ml._torch.training.optimizers import Schedule, factors_by_name
from spark_dl_ml._torch.training.strategies import activation_checkpointing
from spark_dl_ml._train.trainer import SavedState, TrainSetup


class TrainedModel:
    def __init__(self, group: Group, files: Files, setup: TrainSetup) -> None:
        self._group, self._config, self._initial = group, setup.config, files
        config, strategy = setup.config, strategies.choose(setup.config.parallelism)
        with strategy.unpacking(files) as self.network:
            self._undo = self._prepare()
            self._frozen = _FrozenWeights(
                None if config.parallelism.splits_weights else self.network
            )
            self.strategy = strategy(self.network, group, setup)
        self.optimizer = self.strategy.make_optimizer()
        self._local_optimizer = self.strategy.local_optimizer(self.optimizer)
        self.schedule = Schedule(config, self.optimizer, config.steps(setup.rows))
        self.scaler = torch.GradScaler(group.device.type, enabled=config.precision == "fp16")
        # This starts the scaler, also on a rank that will have no loss to scale.
        self.scaler.scale(torch.zeros((), device=group.device))
        self._best: dict[str, Any] | None = None
        compression = self.strategy.compression
        self._power_sgd = compression if compression and compression.has_memory else None
        self.is_sharded = self.strategy.is_sharded or bool(self._power_sgd)

    def _prepare(self) -> ExitStack:
        """Change the network before a strategy splits it, and return what undoes the changes."""
        network, undo = self.network, ExitStack()
        undo.callback(criterion.attach_loss_parameters(network, self._config))
        packing.move_loose_tensors(network, self._group.device)
        for name, factor in factors_by_name(self._config.rate_factors, network).items():
            if not factor and (parameter := network.get_parameter(name)).requires_grad:
                parameter.requires_grad_(False)
                undo.callback(lambda name: network.get_parameter(name).requires_grad_(True), name)
        if self._config.parallelism.activation_checkpointing:
            undo.callback(activation_checkpointing.recompute(network))
        return undo

    def keep_weights(self) -> None:
        self._best = None  # Its memory is free for the new one.
        self._best = state.save_weights(self.network, copy=True)

    def restore_weights(self) -> None:
        assert self._best is not None
        state.restore_weights(self.network, self._best, self._group.device)

    def save(self) -> dict[str, Any]:
        """Return this rank's part of a checkpoint. What all ranks have alike is left to rank 0."""
        self.strategy.before_checkpoint()
        saved: dict[str, Any] = {"buffers": dict(self.network.named_buffers())}
        is_first = self._group.rank == 0
        if self._power_sgd:
            saved["compression"] = {(self._group.rank, self._group.world): self._power_sgd.save()}
        if is_first or self.strategy.is_sharded:
            saved["moments"] = state.save_moments(self.network, self._local_optimizer)
        if is_first or self._config.parallelism.splits_weights:
            weights = {"weights": state.save_weights(self.network), "best": self._best}
            saved |= self._frozen.leave_out(weights)
        if is_first:
            saved |= {
                "settings": state.save_settings(self.network),
                "groups": state.save_groups(self.optimizer),
                "scheduler": self.schedule.save(),
                "scaler": self.scaler.state_dict(),
                "epochs": self._config.epochs,
            }
        return saved

    def restore(self, saved: SavedState, steps: int) -> None:
        """Load a checkpoint that was written after so many steps."""
        first, device = saved.first, self._group.device
        _FrozenWeights.check(first, self.network)
        if first["best"]:
            self.keep_weights()
        if saved.own and saved.own is not first:
            _take_pieces(saved.own)  # They come again among the others.
        for part in chain([first], saved.others):
            self._restore_pieces(*_take_pieces(part))
            memory = part.get("compression", {}).get((self._group.rank, self._group.world))
            if self._power_sgd and memory:
                self._power_sgd.restore(memory)
        state.restore_buffers(self.network, (saved.own or first)["buffers"], device)
        state.restore_settings(self.network, first["settings"])
        self.scaler.load_state_dict(first["scaler"])
        self.schedule.restore(first, steps)

    def _restore_pieces(self, weights: Any, best: Any, moments: Any) -> None:
        if weights:
            state.restore_weights(self.network, weights, self._group.device)
        if self._best and best:
            self._best |= {key: best[key] for key in ("buffers", "extra")}
            for name, piece in best["parameters"].items():
                state.fill(self._best["parameters"][name], piece)
        state.restore_moments(self.network, self._local_optimizer, moments or {})

    def pack(self) -> Files:
        """Serialize the network as an ordinary one. Its training state goes first, to make room."""
        self._local_optimizer.state.clear()
        self._best = None
        self._undo.close()
        self.network.eval()
        if unchanged := self._group.rank == 0 and self._frozen.unchanged_in(self.network):
            return packing.pack_changes(self.network, unchanged)
        return self.strategy.pack(self._initial)


def _take_pieces(part: dict[str, Any]) -> list[Any]:
    """Take what is large out of a checkpoint's part, so that a rank holds one part at a time."""
    return [part.pop(key, None) for key in ("weights", "best", "moments")]


class _FrozenWeights:
    """Keeps them out of checkpoints and the result, unless a step has changed one after all."""

    def __init__(self, network: nn.Module | None) -> None:
        named = () if network is None else network.named_parameters()
        self._checksums = {name: _checksum(each) for name, each in named if not each.requires_grad}

    def unchanged_in(self, network: nn.Module) -> list[str]:
        named = (pair for pair in network.named_parameters() if pair[0] in self._checksums)
        return [name for name, each in named if _checksum(each) == self._checksums[name]]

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
        """Refuse to resume with other values than those that were left out."""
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
