"""The estimator that learns to recommend from a table of clicks."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from spark_dl_ml._errors import DataError, warn
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._log import log
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam
from spark_dl_ml._ml.params.groups import EpochParams
from spark_dl_ml._tasks.histories import Histories, HistoryEstimator, is_sampled
from spark_dl_ml._tasks.recommender_model import ClickParams, RecommenderModel, histories_of
from spark_dl_ml._torch.stages import TorchEstimator
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml.preprocess import PadSequences

__all__ = ["Recommender"]

MOST_ITEMS = 10_000_000
_PRIOR_PER_REG_PARAM = 30
# A long history is staged in pieces with so many clicks to predict, with times and without.
_ORDERED_PIECE, _PIECE = 100, 256
_VALIDATED_SHARE, _LEAST_VALIDATED, _MOST_VALIDATED = 0.005, 200, 2000


class _ClickTrainer(TorchEstimator):
    """Turns the clicks of a step into rows, which are pieces of histories."""

    clicks: int

    def _sized_for(self, config: TrainConfig, rows: int) -> TrainConfig:
        size = round(config.batch_size * rows / self.clicks)
        return replace(config, batch_size=max(size, config.workers))


class Recommender(stubs.Recommender, HistoryEstimator[RecommenderModel], ClickParams):
    """Learns from a table of clicks, plays or purchases which items to recommend to each user.

    It needs no indexer and no tuning. `explainParams()` lists the Params.

    >>> model = Recommender(userCol="user", itemCol="item", timeCol="at").fit(clicks)
    >>> model.recommendForAllUsers(10)
    """

    _model_class = RecommenderModel
    _trainer_class = _ClickTrainer

    rank = AutoParam("The length of a user's and an item's factors.", to.whole(2), 64)
    regParam = AutoParam(
        "How strongly an item's factors are pulled to 0.", to.number(0, closed=True), 0.1
    )
    epochs = AutoParam("Passes over the clicks. It follows their number if unset.", to.whole(1))
    batchSize = AutoParam(
        "Clicks per step, over all workers. It follows their number if unset.", to.whole(1)
    )
    learningRate = AutoParam("The rate at the schedule's peak.", to.number(0), 0.008)
    handleInvalid = AutoParam(
        "For a click with a null, NaN or infinity: 'error' stops the fit, and 'skip' drops it.",
        to.one_of("error", "skip"),
        "error",
    )
    seed = EpochParams.seed

    def _histories(self, dataset: DataFrame, schema: Schema) -> Histories:
        from spark_dl_ml.models._history_encoder import CONTEXT, HistoryEncoder, train_step
        from spark_dl_ml.models._recommendations import with_ids

        clicks, users, usual_rating = self._valid_clicks(dataset, schema)
        catalogue = self._catalogue(clicks)
        total, is_ordered = int(catalogue["count"].sum()), bool(self.getTimeCol())
        indices = catalogue[["item"]].assign(index=np.arange(len(catalogue), dtype=np.int32))
        items = dataset.sparkSession.createDataFrame(indices, "item string, index int")
        items = items.withColumn("item", sql.col("item").cast(clicks.schema["item"].dataType))
        indexed = clicks.join(items, "item")

        validated = np.clip(total * _VALIDATED_SHARE, _LEAST_VALIDATED, _MOST_VALIDATED)
        liked = histories_of(indexed.where("rating > 0"))
        pieces = _pieces(liked, CONTEXT * is_ordered, validated / users)
        is_sparse = total < 4 * users  # Otherwise some users are sure to have several items.
        if is_sparse and pieces.isEmpty():
            raise DataError(
                "No user has clicked two different items, so there is nothing to learn."
            )
        validates = not (is_sparse and pieces.where("held_out").isEmpty())
        prior = _PRIOR_PER_REG_PARAM * self.getRegParam()
        sizes = self.getRank(), is_ordered, usual_rating, prior
        passes = (16 if is_ordered else 24) * math.sqrt(1e5 / total)
        epochs = self.getEpochs() or round(np.clip(passes, 2, 40))
        batch_size = self.getBatchSize() or int(np.clip(4 * math.sqrt(total), 128, 16384))
        log.info("%d epochs, %d clicks a step (epochs, batchSize)", epochs, batch_size)
        trainer = self._trainer_with(
            model=partial(HistoryEncoder, catalogue["count"].to_numpy(), *sizes),
            trainStep=train_step,
            featuresCols=["items", "ratings", "first"],
            preprocess=_padded,
            validationIndicatorCol="held_out" if validates else None,
            optimizer="sparse_adam",
            handleInvalid="error",
            epochs=epochs,
            batchSize=batch_size,
        )
        trainer.clicks = total
        names = self.getUserCol(), self.getItemCol(), self.getTimeCol(), self.getRatingCol()
        return Histories(
            rows=pieces,
            made_from=(dataset, names),
            trainer=trainer,
            frames={"users": histories_of(indexed), "items": items},
            facts={"rank": self.getRank(), "usualRating": usual_rating},
            finish=partial(with_ids, ids=pa.array(catalogue["item"].to_numpy(), pa.large_string())),
        )

    def _valid_clicks(self, dataset: DataFrame, schema: Schema) -> tuple[DataFrame, int, float]:
        """Return (user, item, time, rating), about how many users there are, and a usual rating."""
        if taken := {self.getUserCol(), self.getItemCol()} & {"rating", "recommendations"}:
            raise DataError(f"The results have a {taken.pop()!r} of their own. Rename that column.")
        params = {"user": "userCol", "item": "itemCol", "time": "timeCol", "rating": "ratingCol"}
        columns = {
            name: self._column(schema, param) if self.getOrDefault(param) else sql.lit(1)
            for name, param in params.items()
        }
        columns["rating"] = columns["rating"].cast("float")
        clicks = dataset.select(*(column.alias(name) for name, column in columns.items()))
        nulls = (sql.count_if(sql.isnull(name)) for name in params)
        liked = sql.avg(sql.when(sql.col("rating") > 0, sql.col("rating")))
        totals = clicks.agg(sql.approx_count_distinct("user"), liked, *nulls)
        users, rating, *counts = totals.collect()[0]
        for name, count in zip(map(self.getOrDefault, params.values()), counts, strict=True):
            problem = f"Column {name!r} is null, NaN or infinite in {count} rows"
            if count and self.getHandleInvalid() == "error":
                raise DataError(f"{problem}. Filter them out, or set handleInvalid to 'skip'.")
            if count:
                warn(f"{problem}, which are dropped.")
        # Rounded, so that the order of the rows cannot change it.
        return clicks.dropna(), users, float(f"{rating or 1:.2g}")

    def _catalogue(self, clicks: DataFrame) -> pd.DataFrame:
        """Return each `item` as text, and the `count` of its users, the most popular first."""
        liking = sql.count_distinct(sql.when(sql.col("rating") > 0, sql.col("user")))
        counts = clicks.groupBy(sql.col("item").cast("string").alias("item"))
        catalogue: Any = counts.agg(liking.alias("count")).limit(MOST_ITEMS + 1).toPandas()
        if not 2 <= (catalogue["count"] > 0).sum() <= len(catalogue) <= MOST_ITEMS:
            found = "more" if len(catalogue) > MOST_ITEMS else (catalogue["count"] > 0).sum()
            raise DataError(
                f"Recommender takes from 2 to {MOST_ITEMS:,} items that someone has clicked, but "
                f"column {self.getItemCol()!r} has {found}. Check itemCol, and any ratingCol."
            )
        return catalogue.sort_values(["count", "item"], ascending=[False, True], ignore_index=True)


def _pieces(histories: DataFrame, overlap: int, validated_share: float) -> DataFrame:
    """Cut histories into pieces, each with the `overlap` before it. `first` is where that ends.

    Some users' last click is in no such piece, but ends one that is `held_out`.
    """
    size = sql.size("items")
    is_validated = (size > 2) & is_sampled(validated_share, "user")
    length = size - is_validated.cast("int")
    stride = sql.ceil(length / sql.ceil(length / (_ORDERED_PIECE if overlap else _PIECE)))

    def piece(start: Column, stop: Column, first: Column, held_out: bool) -> Column:
        start, stop = sql.greatest(start, sql.lit(0)).cast("int"), stop.cast("int")
        parts = (
            sql.slice(each, start + 1, stop - start).alias(each) for each in ("items", "ratings")
        )
        return sql.struct(
            *parts, first.cast("int").alias("first"), sql.lit(held_out).alias("held_out")
        )

    def for_training(start: Column) -> Column:
        first = sql.least(sql.greatest(start, sql.lit(1)), sql.lit(overlap))
        return piece(start - overlap, sql.least(start + stride, length), first, False)

    pieces = sql.transform(sql.sequence(sql.lit(0), length - 1, stride), for_training)
    last = piece(size - 4 * _PIECE, size, sql.lit(0), True)
    pieces = sql.when(is_validated, sql.array_append(pieces, last)).otherwise(pieces)
    return histories.where(size > 1).select(sql.inline(pieces))


def _padded(columns: dict[str, Any]) -> tuple[np.ndarray, ...]:
    items, _ = PadSequences(value=-1)(columns["items"])
    ratings, _ = PadSequences()(columns["ratings"])
    return items, ratings, columns["first"]
