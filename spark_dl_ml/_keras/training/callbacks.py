"""Runs Keras callbacks on every rank, so that they act together and write once."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import keras
from keras import callbacks

from spark_dl_ml._errors import ConfigError, suggest
from spark_dl_ml._keras.training.backend import Peers
from spark_dl_ml._train.trainer import EpochRecord, quality_metrics

_WRITERS = (
    callbacks.CSVLogger,
    callbacks.ModelCheckpoint,
    callbacks.ProgbarLogger,
    callbacks.RemoteMonitor,
    callbacks.TensorBoard,
)
_MONITORS = (callbacks.EarlyStopping, callbacks.ModelCheckpoint, callbacks.ReduceLROnPlateau)
_MEMORY = ("best", "best_epoch", "best_weights", "cooldown_counter", "wait")
_BATCH_HOOKS = [
    f"on_{phase}batch_{edge}" for phase in ("", "train_", "test_") for edge in ("begin", "end")
]


def check_callback(given: Any) -> None:
    if not isinstance(given, callbacks.Callback):
        raise ConfigError(f"callbacks takes instances of keras.callbacks.Callback, not {given!r}.")
    if isinstance(given, callbacks.BackupAndRestore):
        raise ConfigError(
            "callbacks has BackupAndRestore, which works only within Keras's own fit. Set "
            "checkpointPath instead."
        )


def check_monitor(callback: Any, directions: Mapping[str, bool | None]) -> list[str]:
    """Check the metric that a callback monitors. Returns warnings, as Keras's stay on workers."""
    name, monitor = type(callback).__name__, getattr(callback, "monitor", "")
    if not isinstance(callback, _MONITORS) or not getattr(callback, "save_best_only", True):
        return []
    if monitor not in directions:
        return [
            f"{name} monitors {monitor!r}, which this fit does not compute, so it does nothing "
            f"unless another callback logs that. {suggest(monitor, directions)}"
        ]
    if callback.mode == "auto" and directions[monitor] is None:
        raise ConfigError(
            f"{name} monitors {monitor!r}, which does not say whether greater is better. Give it "
            "mode='max' or mode='min'."
        )
    return []


class Callbacks:
    def __init__(self, given: list[Any], network: keras.Model, peers: Peers, **params: Any) -> None:
        self._given, self._network, self._peers = given, network, peers
        mine = [each for each in given if peers.rank == 0 or not isinstance(each, _WRITERS)]
        self.all = callbacks.CallbackList(
            mine, add_history=True, model=network, verbose=0, rank=peers.rank, **params
        )
        # Reading a step's figures waits for the device, so it is done only for those who ask.
        self.watch_batches = any(map(_watches_batches, mine))
        self._may_stop_midway = any(
            _watches_batches(e) for e in given if not isinstance(e, _WRITERS)
        )

    def begin(self, saved: list[dict[str, Any]] | None) -> None:
        for each in self._given:
            if saved and isinstance(each, callbacks.CSVLogger):
                each.append = True
        self.all.on_train_begin()
        for each, memory in zip(self._given, saved or (), strict=False):
            vars(each).update(memory)

    def save(self) -> list[dict[str, Any]]:
        """Return what Keras's own callbacks remember from one epoch to the next."""
        return [
            {name: vars(each)[name] for name in _MEMORY if name in vars(each)}
            if isinstance(each, _MONITORS)
            else {}
            for each in self._given
        ]

    def kept_epoch(self) -> int | None:
        stoppers = (each for each in self._given[::-1] if isinstance(each, callbacks.EarlyStopping))
        return next(
            (each.best_epoch + 1 for each in stoppers if each.best_weights is not None), None
        )

    def stop_midway(self) -> bool:
        return self._may_stop_midway and self._stop()

    def end_epoch(self, record: EpochRecord, is_upward: Callable[[str], bool | None]) -> bool:
        """Run the callbacks, and return whether to stop. Numbers that they log go into `record`."""
        logs = quality_metrics(record)
        for each in self.all.callbacks:
            # Keras would look for the direction among its metrics, under other names than ours.
            if getattr(each, "mode", None) == "auto" and getattr(each, "monitor", None) in logs:
                upward = is_upward(each.monitor.removeprefix("val_"))
                each.mode = "auto" if upward is None else "max" if upward else "min"
            each.on_epoch_end(record["epoch"] - 1, logs)
        for name in logs.keys() - record.keys():
            with suppress(TypeError, ValueError):
                record[name] = float(logs[name])
        return bool(self._given) and self._stop()

    def _stop(self) -> bool:
        self._network.stop_training = bool(self._peers.total([self._network.stop_training])[0])
        return self._network.stop_training


def _watches_batches(callback: Any) -> bool:
    hooks = ((getattr(callback, name), getattr(callbacks.Callback, name)) for name in _BATCH_HOOKS)
    return any(getattr(hook, "__func__", None) is not default for hook, default in hooks)
