"""A fit that is ready to train: at once, or a few epochs at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pyspark.sql import SparkSession

from spark_dl_ml._cluster.channel import Message
from spark_dl_ml._cluster.launch import launch
from spark_dl_ml._core.framework import PackedNetwork, Record
from spark_dl_ml._core.heads import Head
from spark_dl_ml._core.training import Job, train_rank
from spark_dl_ml._data.columns import TensorSpec
from spark_dl_ml._data.manifest import count_rows
from spark_dl_ml._tracking.log import Log


@dataclass(frozen=True, kw_only=True)
class Fitted:
    network: PackedNetwork
    inputs: tuple[TensorSpec, ...]
    feature_keys: list[str]
    """The feature columns in the order that the Params gave."""
    fields: list[dict[str, Any]]
    heads: tuple[Head, ...]
    history: list[Record]


@dataclass(kw_only=True)
class Trial:
    """Its weights are in the store, so the driver can hold many."""

    spark: SparkSession
    job: Job
    workers: int
    directions: dict[str, bool]
    """As `Plan.directions`."""
    float_type: str
    describe: Callable[..., Fitted]
    """Takes the `network` and the `history`."""
    log: Log

    @property
    def rows(self) -> int:
        return count_rows(self.job.manifest.train)

    @property
    def history(self) -> list[Record]:
        return list(self.job.state.history)

    @property
    def has_ended(self) -> bool:
        return self.job.state.has_ended

    def train(
        self, until: int | None = None, show: Callable[[Message], None] | None = None
    ) -> None:
        """To the end, or to the end of that epoch."""

        def receive(message: Message) -> None:
            self.log.receive(message)
            if show:
                show(message)

        self.log.begin()
        main, before = partial(train_rank, replace(self.job, pause_after=until)), self.job.state
        try:
            state = launch(self.spark, self.workers, main, receive)[0]
        except BaseException as error:
            self.log.end("FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        assert state is not None
        self.job = replace(self.job, state=state)
        self.log.catch_up(self.history)
        if self.has_ended:
            self.log.end("FINISHED")
        for receipt in (before.network, before.paused or {}):
            self.job.store.discard(receipt)

    def collect(self) -> Fitted:
        """Takes the weights out of the store."""
        store, receipt = self.job.store, self.job.state.network
        network = PackedNetwork(self.job.framework, store.get(receipt), self.float_type)
        store.discard(receipt)
        return self.describe(network=network, history=self.history)
