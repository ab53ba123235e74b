"""The estimator that learns from a table of clicks, and the Model that recommends."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window, types
from pyspark.sql import functions as sql

from spark_dl_ml._data.preprocessing import Preprocessor
from spark_dl_ml._errors import DataError, warn
from spark_dl_ml._frames.raw_table import kind_of
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._log import log
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam, HasParams
from spark_dl_ml._ml.params.groups import EpochParams, OutputParams, RunParams
from spark_dl_ml._tasks.histories import (
    TIMES,
    Histories,
    HistoryEstimator,
    HistoryModel,
    column_of,
    is_sampled,
)
from spark_dl_ml._torch.stages import TorchEstimator
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml.preprocess import PadSequences

__all__ = ["Recommender", "RecommenderModel"]

_FACTORS = pa.list_(pa.float32())
_RATED_ITEMS = pa.list_(pa.struct({"item": pa.string(), "rating": pa.float32()}))
_USERS_AT_ONCE = 8192
_COUNT = to.whole(1, 2**31 - 1)
_KINDS = {
    "userCol": ("string", "number"),
    "itemCol": ("string", "number"),
    "timeCol": TIMES,
    "ratingCol": ("number", "boolean"),
}

MOST_ITEMS = 10_000_000
_PRIOR_PER_REG_PARAM = 30
# A long history is staged in pieces with so many clicks to predict, with times and without.
_ORDERED_PIECE, _PIECE = 100, 256
_VALIDATED_SHARE, _LEAST_VALIDATED, _MOST_VALIDATED = 0.005, 200, 2000


class ClickParams(stubs.ClickParams, HasParams):
    """Recommender and its Model"""

    userCol = AutoParam("The users' ids: strings or whole numbers.", to.text, "user")
    itemCol = AutoParam("The items' ids: strings or whole numbers.", to.text, "item")
    timeCol = AutoParam("A time or a number. With it, the latest clicks count most.", to.text)
    ratingCol = AutoParam(
        "The confidence in a click, as in implicit ALS. With 0 or less, the item was only seen.",
        to.text,
    )
    excludeSeen = AutoParam("Whether a user's own items are left out.", to.flag, True)
    coldStartStrategy = AutoParam(
        "What transform does with a user or item that the fit never saw: give 'nan', or 'drop'.",
        to.one_of("nan", "drop"),
        "nan",
    )
    predictionCol = OutputParams.predictionCol.with_default("prediction", "A pair's score.")
    device = RunParams.device

    def _column(self, schema: Schema, param: str, like: types.DataType | None = None) -> Column:
        """Find the column of a Param. It must be of the same kind as a type that it is `like`."""
        name = self.getOrDefault(param)
        column = column_of(schema, name, param, [str(kind_of(like))] if like else _KINDS[param])
        is_float = isinstance(schema.type_of(name, param), types.FloatType | types.DoubleType)
        return sql.when(sql.abs(column) < float("inf"), column) if is_float else column


def histories_of(clicks: DataFrame) -> DataFrame:
    """Group (user, index, time, rating) into each user's `items` and `ratings`, the oldest first.

    A repeated click counts once, with its last time and its highest rating.
    """
    pairs = clicks.repartition("user").groupBy("user", "index")
    once = pairs.agg(sql.max("time").alias("time"), sql.max("rating").alias("rating"))
    # Clicks at the same time get an order that says nothing about the items.
    tie = sql.xxhash64(sql.col("user").cast("string"), "index")
    ordered = sql.sort_array(sql.collect_list(sql.struct("time", tie, "index", "rating")))
    grouped = once.groupBy("user").agg(ordered.alias("clicks"))
    return grouped.selectExpr("user", "clicks.index as items", "clicks.rating as ratings")


class _AsBytes(Preprocessor):
    threadSafe = rowWise = True

    def __call__(self, columns: dict[str, Any]) -> tuple[np.ndarray, ...]:
        return tuple(
            np.array([row.astype(dtype).tobytes() for row in columns[name]], object)
            for name, dtype in (("items", np.int64), ("ratings", np.float32))
        )


class RecommenderModel(stubs.RecommenderModel, HistoryModel, ClickParams):
    """What `Recommender.fit` returns. It has the methods of MLlib's `ALSModel`.

    >>> model.recommendForAllUsers(10)
    >>> model.recommendForUserSubset(todays_clicks, 10)
    """

    @property
    def rank(self) -> int:
        """The length of the factors."""
        return self._facts["rank"]

    @property
    def userFactors(self) -> DataFrame:
        """Each user's `id` and `features`. A score is their dot product with an item's."""
        scored = self._run(self._frame("users"), "user_factors", _FACTORS)
        return scored.selectExpr("user as id", "result as features")

    @property
    def itemFactors(self) -> DataFrame:
        """Each item's `id` and `features`."""
        scored = self._run(self._items_as_histories(), "item_factors", _FACTORS)
        return scored.selectExpr("item as id", "result as features")

    def recommendForAllUsers(self, numItems: int) -> DataFrame:
        """Give each user `recommendations`: their best items with a `rating`, the best first."""
        return self._for_users(self._frame("users"), numItems)

    def recommendForUserSubset(self, dataset: DataFrame, numItems: int) -> DataFrame:
        """Recommend for the users in `dataset`. If it has items, they are those users' new clicks.

        So it serves users that the fit never saw. One with no known item gets the popular ones.
        """
        schema, stored = Schema.of(dataset), self._frame("users")
        user = self._column(schema, "userCol", stored.schema["user"].dataType).alias("user")
        users = dataset.select(user).dropna().distinct()
        known = stored.join(users, "user", "semi")
        if schema.has(self.getItemCol()):
            known = self._with_new_clicks(known, dataset, schema, user)
        items, ratings = (
            sql.coalesce(name, sql.array().cast(stored.schema[name].dataType)).alias(name)
            for name in ("items", "ratings")
        )
        found = users.join(known, "user", "left").select("user", items, ratings)
        return self._for_users(found, numItems)

    def recommendForAllItems(self, numUsers: int) -> DataFrame:
        """Give each item `recommendations`: its best users with a `rating`, the best first."""
        return self._for_items(None, numUsers)

    def recommendForItemSubset(self, dataset: DataFrame, numUsers: int) -> DataFrame:
        """Recommend users for the items in `dataset` that the fit saw."""
        item = self._column(Schema.of(dataset), "itemCol", self._item_type).alias("item")
        wanted = self._frame("items").join(dataset.select(item), "item", "semi")
        return self._for_items(np.ravel(wanted.select("index").collect()), numUsers)

    def similarItems(self, numItems: int) -> DataFrame:
        """Give each item `recommendations`: its nearest others, with their cosine as `rating`."""
        k = to.argument("numItems", numItems, _COUNT)
        scored = self._run(self._items_as_histories(), "similar_items", _RATED_ITEMS, k=k)
        return scored.select(sql.col("item").alias(self.getItemCol()), self._recommendations())

    def _transform(self, dataset: DataFrame) -> DataFrame:
        schema, scored, name = Schema.of(dataset), dataset, self.getPredictionCol()
        schema.check_free([name])
        added = [f"{self.uid}_{each}" for each in ("user", "of_user", "item", "of_item")]
        for param, factors, (key, features) in (
            ("userCol", self.userFactors, added[:2]),
            ("itemCol", self.itemFactors, added[2:]),
        ):
            given = self._column(schema, param, factors.schema["id"].dataType)
            scored = scored.join(factors.toDF(key, features), given == sql.col(key), "left")
        products = sql.zip_with(added[1], added[3], lambda one, other: one * other)
        score = sql.aggregate(products, sql.lit(0.0), lambda total, each: total + each)
        if self.getColdStartStrategy() == "drop":
            scored = scored.dropna(subset=[added[1], added[3]])
        score = sql.coalesce(score, sql.lit(float("nan"))).cast("float")
        return scored.select("*", score.alias(name)).drop(*added)

    @property
    def _item_type(self) -> types.DataType:
        return self._frame("items").schema["item"].dataType

    def _run(self, histories: DataFrame, step: str, result: pa.DataType, **given: Any) -> DataFrame:
        from spark_dl_ml.models import _history_encoder  # It imports torch, as no stage may.

        function = partial(getattr(_history_encoder, step), **given)
        size = _USERS_AT_ONCE if step == "best_users" else None
        columns = ["items", "ratings"]
        return self._score(
            histories, columns, _AsBytes(), function, result, inferenceBatchSize=size
        )

    def _items_as_histories(self) -> DataFrame:
        return self._frame("items").selectExpr("item", "array(index) items", "array(1f) ratings")

    def _recommendations(self) -> Column:
        entry = types.StructType().add(self.getItemCol(), self._item_type).add("rating", "float")
        return sql.col("result").cast(types.ArrayType(entry)).alias("recommendations")

    def _for_users(self, histories: DataFrame, count: int) -> DataFrame:
        k, excludes = to.argument("numItems", count, _COUNT), self.getExcludeSeen()
        scored = self._run(histories, "best_items", _RATED_ITEMS, k=k, excludes_seen=excludes)
        return scored.select(sql.col("user").alias(self.getUserCol()), self._recommendations())

    def _for_items(self, among: np.ndarray | None, count: int) -> DataFrame:
        """Each batch of users names its best for every item, and Spark keeps the best of those."""
        k = to.argument("numUsers", count, _COUNT)
        given = {"k": k, "excludes_seen": self.getExcludeSeen(), "among": among}
        scored = self._run(self._frame("users"), "best_users", _RATED_ITEMS, **given)
        best_first = Window.partitionBy("item").orderBy(sql.desc("rating"), "user")
        place = sql.row_number().over(best_first)
        ranked = scored.select("user", sql.inline("result")).withColumn("place", place)
        entry = sql.struct(sql.col("user").alias(self.getUserCol()), "rating").alias("entry")
        best = sql.sort_array(sql.collect_list(sql.struct("place", entry)))["entry"]
        item = sql.col("item").cast(self._item_type).alias(self.getItemCol())
        by_item = ranked.where(sql.col("place") <= count).groupBy("item")
        return by_item.agg(best.alias("recommendations")).select(item, "recommendations")

    def _with_new_clicks(
        self, known: DataFrame, dataset: DataFrame, schema: Schema, user: Column
    ) -> DataFrame:
        """Put the dataset's clicks at the end of their users' histories."""

        def column_or(param: str, usual: float) -> Column:
            is_there = self.getOrDefault(param) and schema.has(self.getOrDefault(param))
            return self._column(schema, param) if is_there else sql.lit(usual)

        usual = self._facts["usualRating"]
        rating = sql.coalesce(column_or("ratingCol", usual).cast("double"), sql.lit(usual))
        item = self._column(schema, "itemCol", self._item_type)
        clicks = dataset.select(user, item, column_or("timeCol", 0), rating.cast("float"))
        clicks = clicks.toDF("user", "item", "time", "rating")
        new = histories_of(clicks.join(self._frame("items"), "item"))
        both = known.withColumn("is_new", sql.lit(0)).union(new.withColumn("is_new", sql.lit(1)))
        flat = both.selectExpr("user", "is_new", "posexplode(arrays_zip(items, ratings))")
        flat = flat.selectExpr("user", "col.items", "struct(is_new, pos)", "col.ratings")
        return histories_of(flat.toDF("user", "index", "time", "rating"))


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
        from spark_dl_ml.models._history_encoder import (
            CONTEXT,
            HistoryEncoder,
            train_step,
            with_ids,
        )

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
