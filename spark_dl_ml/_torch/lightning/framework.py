"""Lightning as a `TrainingFramework`. Scoring is PyTorch's."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import lightning.pytorch

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._network.builder import check_keywords
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._torch import packing
from spark_dl_ml._torch.lightning import dry_run
from spark_dl_ml._torch.lightning.assembly import SET_BY_PARAMS
from spark_dl_ml._torch.lightning.trainer import LightningTrainer
from spark_dl_ml._torch.training.framework import TorchTraining
from spark_dl_ml._torch.training.group import connect
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.trainer import Trainer, TrainSetup
from spark_dl_ml._worker.rank import Rank


class Lightning(TorchTraining):
    name = "lightning"
    engine = "torch"
    packages = (*TorchTraining.packages, "lightning")
    owns_loop = True

    dry_run = staticmethod(dry_run.dry_run)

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
