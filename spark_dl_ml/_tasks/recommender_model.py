"""The Model that recommends, and the histories that it and its estimator make of clicks."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window, types
from pyspark.sql import functions as sql

from spark_dl_ml._data.preprocessing import Preprocessor
from spark_dl_ml._frames.raw_table import kind_of
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam, HasParams
from spark_dl_ml._ml.params.groups import OutputParams, RunParams
from spark_dl_ml._tasks.histories import TIMES, HistoryModel, column_of

__all__ = ["RecommenderModel"]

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
        from spark_dl_ml.models import _recommendations  # It imports torch, as no stage may.

        function = partial(getattr(_recommendations, step), **given)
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
