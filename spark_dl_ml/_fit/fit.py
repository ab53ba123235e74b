"""A fit that is ready to train: at once, or a few epochs at a time."""

import uuid
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from spark_dl_ml._cluster import context
from spark_dl_ml._cluster.launch import launch
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._core.framework import EpochRecord, PackedNetwork
from spark_dl_ml._core.heads import Head
from spark_dl_ml._data.columns import TensorSpec
from spark_dl_ml._data.manifest import count_rows
from spark_dl_ml._errors import ConfigError, SlotsLost, TrainingError, WorkerLost
from spark_dl_ml._mlflow.fit_logger import FitLogger
from spark_dl_ml._train.rank_main import TrainJob, TrainResult, train_rank, train_rank_apart
from spark_dl_ml._worker.channel import Message


@dataclass(frozen=True, kw_only=True)
class Fitted:
    network: PackedNetwork
    inputs: tuple[TensorSpec, ...]
    feature_keys: list[str]
    """The feature columns in the order that the Params gave."""
    fields: list[dict[str, Any]]
    heads: tuple[Head, ...]
    history: list[EpochRecord]
    fixed_rows: int | None


@dataclass(kw_only=True)
class Fit:
    """Its weights are in the store, so the driver can hold many."""

    spark: SparkSession
    job: TrainJob
    placement: Placement
    epochs: int
    restarts: int
    shares_store: bool
    """Whether the workers reach the job's store."""
    deliver: Callable[[int], DataFrame] | None
    """The rows for so many workers, if they cannot read them."""
    directions: dict[str, bool | None]
    """As `TrainPlan.directions`."""
    float_type: str
    describe: Callable[..., Fitted]
    """Takes the `network` and the `history`."""
    log: FitLogger
    outcome: TrainResult = field(default_factory=TrainResult)

    @property
    def workers(self) -> int:
        return self.placement.workers

    @property
    def rows(self) -> int:
        return count_rows(self.job.manifest.train)

    @property
    def history(self) -> list[EpochRecord]:
        return list(self.outcome.history)

    @property
    def has_ended(self) -> bool:
        return self.outcome.network is not None

    def train(
        self, until: int | None = None, show: Callable[[Message], None] | None = None
    ) -> None:
        """To the end, or to the end of that epoch."""

        def receive(message: Message) -> None:
            self.log.receive(message)
            if show:
                show(message)

        self.log.begin()
        try:
            self.outcome = self._with_restarts(until, receive)
        except BaseException as error:
            self.log.end("FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        self.log.catch_up(self.history)
        if self.has_ended:
            self.log.end("FINISHED")

    def collect(self) -> Fitted:
        """Takes the weights out of the store, and empties it."""
        store = self.job.store
        files = store.get(self.outcome.network or {})
        store.discard(store.names())
        network = PackedNetwork(self.job.framework, files, self.float_type)
        return self.describe(network=network, history=self.history)

    def _with_restarts(self, until: int | None, receive: Callable[[Message], None]) -> TrainResult:
        restarts = 0
        while True:
            try:
                return self._launch(self._job_from_checkpoint(until), receive)
            except WorkerLost as lost:
                restarts += not isinstance(lost, SlotsLost)
                if restarts > self.restarts:
                    problem = (
                        f"{lost.args[0]} Gave up after {self.restarts} restarts (maxRestarts)."
                    )
                    raise TrainingError(problem, lost.rank, lost.traceback) from lost.__cause__
                self.placement = self.placement.shrink_to_free_slots(self.spark)
                warnings.warn(
                    f"Training restarts on {self.workers} worker(s). {lost.args[0][:300]}",
                    stacklevel=2,
                )

    def _job_from_checkpoint(self, until: int | None) -> TrainJob:
        layout = self.job.checkpoints.layout | {"workers": self.workers}
        checkpoints = replace(self.job.checkpoints, layout=layout)
        resume = checkpoints.latest()
        if resume and resume.position > (self.epochs, 0):
            raise ConfigError(
                f"epochs is {self.epochs}, but checkpointPath holds a checkpoint from after "
                f"{resume.epoch} epochs. Raise epochs, or choose another folder."
            )
        if resume and resume.epoch == self.epochs and self.job.checkpoints_for == "new drivers":
            warnings.warn(
                f"checkpointPath holds all {self.epochs} epochs already, so this fit trains none "
                "and returns those weights.",
                stacklevel=2,
            )
        # From now on, what any other fit writes there is neither resumed nor deleted.
        attempt = uuid.uuid4().hex[:12]
        attempts = (checkpoints.attempts or checkpoints.attempts_present()) | {attempt}
        checkpoints = replace(checkpoints, attempts=attempts)
        self.job = replace(self.job, checkpoints=checkpoints)
        return replace(self.job, resume=resume, attempt=attempt, pause_after=until)

    def _launch(self, job: TrainJob, receive: Callable[[Message], None]) -> TrainResult:
        if self.shares_store:
            outcome = launch(self.spark, self.placement, partial(train_rank, job), receive)[0]
            assert outcome is not None
            return outcome
        names = list(job.network.values())
        if job.resume and job.checkpoints.store == job.store:
            names += job.resume.names
        with closing(context.share(self.spark, job.store.get({n: n for n in names}))) as shared:
            main = partial(train_rank_apart, job, shared.fetch)
            inbox = self.deliver(self.workers) if self.deliver else None
            results = launch(self.spark, self.placement, main, receive, inbox)
        for _, files in results:
            job.store.write(files)
        return results[0][0]
