"""A rank's network with all that training adds to it, and its way into a checkpoint and back."""

from itertools import chain
from typing import Any

import torch

from spark_dl_ml._core.trainer import SavedState, TrainSetup
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._torch import loose_tensors, loss_parameters, state, strategies
from spark_dl_ml._torch.frozen_weights import FrozenWeights
from spark_dl_ml._torch.group import Group
from spark_dl_ml._torch.optimizers import factors_by_name
from spark_dl_ml._torch.schedule import Schedule
from spark_dl_ml._torch.strategies import activation_checkpointing


class ModelState:
    def __init__(self, group: Group, files: Files, setup: TrainSetup) -> None:
        self._group, self._config, self._initial = group, setup.config, files
        config, strategy = setup.config, strategies.choose(setup.config.parallelism)
        with strategy.unpacking(files) as network:
            self.network = network
            self._prepare()
            self.strategy = strategy(network, group, setup)
        self.optimizer = self.strategy.make_optimizer()
        self.schedule = Schedule(config, self.optimizer, config.steps(setup.rows))
        self.scaler = torch.GradScaler(group.device.type, enabled=config.precision == "fp16")
        # This starts the scaler, also on a rank that will have no loss to scale.
        self.scaler.scale(torch.zeros((), device=group.device))
        self._best: dict[str, Any] | None = None

    def _prepare(self) -> None:
        """Make the changes to the network that must come before a strategy splits it."""
        network, parallelism = self.network, self._config.parallelism
        self._take_back = loss_parameters.lend(network, self._config)
        loose_tensors.move(network, self._group.device)
        factors = factors_by_name(self._config.rate_factors, network)
        named = network.named_parameters()
        self._held = [name for name, each in named if each.requires_grad and not factors[name]]
        for name in self._held:
            network.get_parameter(name).requires_grad_(False)
        self._frozen = FrozenWeights(None if parallelism.splits_weights else network)
        self._undo = (
            activation_checkpointing.recompute(network)
            if parallelism.activation_checkpointing
            else None
        )

    @property
    def is_sharded(self) -> bool:
        compression = self.strategy.compression
        return self.strategy.is_sharded or bool(compression and compression.has_memory)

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
        is_first, compression = self._group.rank == 0, self.strategy.compression
        if compression and compression.has_memory:
            saved["compression"] = {(self._group.rank, self._group.world): compression.save()}
        if is_first or self.strategy.is_sharded:
            stateful = self.strategy.stateful(self.optimizer)
            saved["moments"] = state.save_moments(self.network, stateful)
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
        first, device, compression = saved.first, self._group.device, self.strategy.compression
        FrozenWeights.check(first, self.network)
        if first["best"]:
            self.keep_weights()
        if saved.own and saved.own is not first:
            _take_pieces(saved.own)  # They come again among the others.
        for part in chain([first], saved.others):
            self._restore_pieces(*_take_pieces(part))
            memory = part.get("compression", {}).get((self._group.rank, self._group.world))
            if compression and memory:
                compression.restore(memory)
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
        state.restore_moments(self.network, self.strategy.stateful(self.optimizer), moments or {})

    def pack(self) -> Files:
        """Serialize the network as an ordinary one. Its training state goes first, to make room."""
        self.strategy.stateful(self.optimizer).state.clear()
        self._best = None
        if self._undo:
            self._undo()
        for name in self._held:
            self.network.get_parameter(name).requires_grad_(True)
        self._take_back()
        self.network.eval()
        return self.strategy.pack(self._initial)


def _take_pieces(part: dict[str, Any]) -> list[Any]:
    """Take what is large out of a checkpoint's part, so that a rank holds one part at a time."""
    return [part.pop(key, None) for key in ("weights", "best", "moments")]
