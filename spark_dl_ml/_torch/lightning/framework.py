"""Lightning as a `TrainingFramework`, with its trial step on the driver. Scoring is PyTorch's."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from tempfile import TemporaryDirectory
from typing import Any

import lightning.pytorch
import torch

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._errors import ConfigError, WrongResult
from spark_dl_ml._log import muted_logging
from spark_dl_ml._network import ignored
from spark_dl_ml._network.builder import check_keywords
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._torch import packing
from spark_dl_ml._torch.lightning import assembly, old_hooks
from spark_dl_ml._torch.lightning.assembly import SET_BY_PARAMS
from spark_dl_ml._torch.lightning.trainer import LightningTrainer
from spark_dl_ml._torch.scoring.lightning_hooks import LIBRARIES
from spark_dl_ml._torch.training.framework import TorchTraining
from spark_dl_ml._torch.training.group import Group, connect
from spark_dl_ml._train.augmenting import try_augment
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.framework import DryRunReport
from spark_dl_ml._train.trainer import EpochRecord, Trainer, TrainSetup
from spark_dl_ml._worker.rank import Rank

_UNUSED = ("train_dataloader", "val_dataloader")
# A trial must write no file and change no setting of the driver's.
_FOR_REAL_ONLY = (
    *("logger", "profiler", "deterministic", "benchmark", "plugins", "sync_batchnorm"),
    *(
        "val_check_interval",
        "check_val_every_n_epoch",
        "enable_progress_bar",
        "enable_model_summary",
    ),
)


def dry_run(network: Any, setup: TrainSetup, batch: Batch) -> DryRunReport:
    package, config = assembly.package_of(network), setup.config
    own, found = ignored.own_methods(network, LIBRARIES), list[str]()
    if setup.validates and "validation_step" not in own:
        raise WrongResult(
            "Rows are held out for validation, but the module has no validation_step."
        )
    if not setup.validates and "validation_step" in own:
        found.append(
            "validation_step is not called, as no rows are held out. Set validationFraction."
        )
    if unused := [name for name in _UNUSED if name in own]:
        found.append(
            f"{type(network).__name__} defines {', '.join(unused)}, which fit does not call."
        )
    if {"predict_step", "forward"} <= {*own} and any(head.task != "raw" for head in setup.heads):
        found.append("predict_step does nothing beside task, whose columns come from forward.")
    hooks = [name for name in vars(package.Callback) if name.startswith("on_")]
    hooks += old_hooks.OF_CALLBACKS
    for callback in config.callbacks:
        if not isinstance(callback, package.Callback):
            raise WrongResult(
                f"callbacks takes instances of {package.__name__}.Callback, not {callback!r}."
            )
        found += ignored.unused_hook_warnings(
            callback, ignored.own_methods(callback, LIBRARIES), hooks
        )

    params = {k: v for k, v in config.trainer_params.items() if k not in _FOR_REAL_ONLY}
    trial = replace(config, callbacks=[], trainer_params=params, precision="fp32")
    setup = packing.copy_on_cpu(replace(setup, config=trial), "A Param")
    trainer = LightningTrainer(Group(torch.device("cpu")), packing.duplicate(network), setup)
    if config.augment:
        try_augment(lambda inputs: trainer.augment(inputs, 0), batch)
    epochs = _OneStep(batch, config.steps_per_epoch(setup.rows), int(setup.validates))
    trainer.begin(epochs.history, None)
    with TemporaryDirectory() as folder, warnings.catch_warnings(), muted_logging():
        warnings.simplefilter("ignore")
        trainer.fit(epochs, default_root_dir=folder, val_check_interval=1)
    directions = {name: False if name.endswith("loss") else None for name in epochs.history[0]}
    return DryRunReport(directions, found)


@dataclass
class _OneStep:
    """`Epochs` that have their real length, for a schedule, but run dry after one batch."""

    batch: Batch
    steps: int
    validation_steps: int
    history: list[EpochRecord] = field(default_factory=list)

    def begin(self) -> int:
        return 1

    def training_batches(self) -> Iterator[Batch]:
        yield self.batch.map(lambda array: array.copy())

    validation_batches = training_batches

    def end(self, scores: dict[str, float]) -> bool:
        self.history.append(scores)
        return False


class Lightning(TorchTraining):
    name = "lightning"
    engine = "torch"
    packages = (*TorchTraining.packages, "lightning")
    owns_loop = True

    dry_run = staticmethod(dry_run)

    def prepare(self, config: TrainConfig, model: Any) -> TrainConfig:
        check_keywords("trainerParams", config.trainer_params, lightning.pytorch.Trainer)
        for name in config.trainer_params.keys() & SET_BY_PARAMS.keys():
            raise ConfigError(f"trainerParams cannot have {name!r}. {SET_BY_PARAMS[name]}")
        if config.batch_size < config.workers:
            raise ConfigError(
                f"batchSize is {config.batch_size}, but under Lightning each of the "
                f"{config.workers} workers needs a row in every step. Raise it."
            )
        return replace(config, step="training_step")

    @contextmanager
    def join(self, rank: Rank, gpu: int | None) -> Iterator[Callable[[Files, TrainSetup], Trainer]]:
        for name in ("lightning.pytorch", "pytorch_lightning"):  # Each rank would give its tips.
            logging.getLogger(f"{name}.utilities.rank_zero").setLevel(logging.WARNING)
        with connect(rank, gpu) as group:
            yield lambda files, setup: LightningTrainer(group, packing.unpack(files)[0], setup)


FRAMEWORK = Lightning()
