"""The base of the tasks that group a long table into histories: one for each user or series."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os import PathLike, fspath
from typing import Any, Generic, TypeVar

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql

from spark_dl_ml._cluster import context, internals
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._frames.raw_table import kind_of
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._frames.spark_types import by_name
from spark_dl_ml._ml.fit.fit import Fit
from spark_dl_ml._ml.fit.sources import FrameSource, Source
from spark_dl_ml._ml.persistence import SavedStage
from spark_dl_ml._network.heads import typed_heads
from spark_dl_ml._tasks.base import FittedTask, TaskEstimator
from spark_dl_ml._torch.model import TorchModel
from spark_dl_ml._torch.stages import TorchEstimator

TIMES = ("date", "timestamp", "timestamp_ntz", "number")


def column_of(schema: Schema, name: str, param: str, kinds: Sequence[str]) -> Column:
    """Find a column, whose type must be of one of these kinds."""
    if kind_of((field := schema.field(name, param)).dataType) not in kinds:
        raise DataError(
            f"{param} names column {name!r}, of type {field.dataType.simpleString()}, but it "
            f"must be a {' or '.join(kinds)}. Cast it."
        )
    return by_name(field.name)


def is_sampled(share: float, *ids: str) -> Column:
    """Choose a share of the histories, the same ones in any order and for any seed."""
    digest = sql.xxhash64(*(sql.col(each).cast("string") for each in ids))
    return sql.pmod(digest, sql.lit(10**9)) < float(share) * 1e9


class HistoryModel(FittedTask):
    """Owns a copy of the histories, as DataFrames."""

    _frames: dict[str, DataFrame]
    _facts: dict[str, Any]

    def _frame(self, name: str) -> DataFrame:
        if not hasattr(self, "_frames"):
            raise ConfigError(f"{type(self).__name__} has no network. Fit an estimator for one.")
        return self._frames[name]

    def _keep(self, frames: dict[str, DataFrame], facts: dict[str, Any]) -> None:
        self._frames = {name: _materialized(each) for name, each in frames.items()}
        self._facts = facts

    def _score(
        self,
        rows: DataFrame,
        columns: Sequence[str],
        preprocess: Any,
        step: Callable[[Any, Any], Any],
        result: pa.DataType,
        **params: Any,
    ) -> DataFrame:
        """Add the column `result`, which a step makes of the network and these columns."""
        scorer = self._model.copy().setDevice(self.getOrDefault("device"))
        scorer.setParams(featuresCols=columns, preprocess=preprocess, predictStep=step, **params)
        scorer._step_heads = typed_heads([("result", result)])
        return scorer.transform(rows)

    def _contents(self) -> SavedStage:
        return replace(super()._contents(), facts=self._facts, frames=self._frames)

    def _restore(self, contents: SavedStage) -> None:
        super()._restore(contents)
        self._keep(contents.frames, contents.facts)


def _materialized(frame: DataFrame) -> DataFrame:
    """Cut a frame from its source. A cached one would be computed anew when that is overwritten."""
    spark = frame.sparkSession
    if classic := internals.spark_context(spark):
        is_set = classic.getCheckpointDir()
    else:
        is_set = context.setting(spark, "spark.checkpoint.dir")
    return frame.checkpoint() if is_set else frame.localCheckpoint()


@dataclass(eq=False, kw_only=True)
class Histories(FrameSource):
    """The rows that train, their trainer, and what the Model keeps."""

    rows: DataFrame
    made_from: object
    """Fits in which this is equal share one staging."""
    trainer: TorchEstimator
    frames: dict[str, DataFrame]
    facts: dict[str, Any]
    finish: Callable[[Any], Any] = lambda network: network
    """Turns the trained network into the one that the Model holds."""

    def __post_init__(self) -> None:
        super().__init__(self.rows)

    @property
    def identity(self) -> object:
        return self.made_from

    @property
    def is_costly(self) -> bool:
        return True


M = TypeVar("M", bound=HistoryModel)


class HistoryEstimator(TaskEstimator[M], Generic[M]):
    def fitOnParquet(self, path: str | PathLike[str]) -> M:
        """Fit on Parquet files. Spark reads them, as it has to group their rows."""
        return self.fit(SparkSession.active().read.parquet(fspath(path)))

    def _histories(self, dataset: DataFrame, schema: Schema) -> Histories:
        raise NotImplementedError

    def _source(self, dataset: DataFrame) -> Source:
        schema = FrameSource(dataset).schema  # It refuses what no fit can read.
        if self.getDataBackend() != "arrow":
            raise ConfigError(f"{type(self).__name__} needs dataBackend 'arrow'.")
        schema.check_free(filter(None, [self.getOrDefault("predictionCol")]))
        return self._histories(dataset, schema)

    def _trainer_with(self, **params: Any) -> Any:
        usual = {"labelCol": "", "predictionCol": "", "lrScheduler": "linear", "warmup": 0.1}
        return self._new_trainer().setParams(**usual, **params)

    def _fit_params(self, source: Source) -> TorchEstimator:
        assert isinstance(source, Histories)
        return source.trainer

    def _make_model(self, fit: Fit) -> M:
        assert isinstance(fit.source, Histories)
        model = super()._make_model(fit)
        # A new one, so that what only training needed is not saved.
        model._model = TorchModel(model=fit.source.finish(model.getModel()))
        model._model.history = fit.history
        # Only now, so that an executor that is lost in training takes none of the frames along.
        model._keep(fit.source.frames, fit.source.facts)
        return model
