"""The Model that forecasts each series from its end."""

from collections.abc import Mapping
from functools import reduce
from operator import and_
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa
from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as sql

from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._ml import plots
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._tasks.frequency import Frequency
from spark_dl_ml._tasks.histories import HistoryModel
from spark_dl_ml._tasks.quantiles import QuantileParams
from spark_dl_ml._tasks.series import COLUMNS, OnTheGrid, SeriesParams

__all__ = ["SeriesForecasterModel"]

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class SeriesForecasterModel(
    stubs.SeriesForecasterModel, HistoryModel, SeriesParams, QuantileParams
):
    """What `SeriesForecaster.fit` returns.

    >>> model.forecast()
    >>> model.transform(next_weeks)
    """

    def forecast(self, history: DataFrame | None = None) -> DataFrame:
        """Return the ids, the time and the prediction for `horizon` periods after each series' end.

        The series are those of the fit, or those in `history`. Rows at a series' end whose label is
        null give the known features of the periods to come.
        """
        series = self._frame("series")
        if history is not None:
            rows = self._rows(history, (self._frequency.kind,))
            self._refuse_problems(series := self._series(rows, self._frequency))
        if self.getFeaturesCols():
            horizon = self.getHorizon()
            lacks = sql.expr(f"size(filter(ahead, x -> x between 1 and {horizon})) < {horizon}")
            problem = (
                f"lacks {self.getFeaturesCols()} for the {horizon} periods to come. Pass those "
                "rows to transform, or add them to its history with a null label"
            )
            self._refuse_problems(series.withColumn("problem", sql.when(lacks, problem)))
        ids = (
            sql.col(own).alias(name) for own, name in zip(self._ids, self.getIdCols(), strict=False)
        )
        forecasts = self._forecasts(series, self._probabilities())
        return forecasts.select(*ids, self._time(series), *self._outputs(sql.col("values")))

    def plot(self, id: Any = (), ax: "Axes | None" = None) -> "Axes":
        """Plot a series with its forecast and 80% range. Several ids are a tuple or a dict."""
        names, series = self.getIdCols(), self._frame("series")
        values = [id.get(name) for name in names] if isinstance(id, Mapping) else id
        values = values if isinstance(values, list | tuple) else [values]
        for own, value in zip(self._ids, values, strict=False):
            series = series.where(
                sql.col(own).cast("string").eqNullSafe(sql.lit(value).cast("string"))
            )
        if len(values) != len(names) or series.isEmpty():
            raise DataError(f"No series has {id!r} as its {names}.")
        past = series.selectExpr("anchor", "end", "inline(arrays_zip(ahead, labels)) (step, label)")
        past = past.where(f"step between {-3 * self._facts['lookBack']} and 0")
        future = self._forecasts(series, [0.1, 0.9]).orderBy("step")
        before = past.orderBy("step").select(self._time(series), "label").collect()
        after = [
            (time, *own) for time, own in future.select(self._time(series), "values").collect()
        ]
        columns = [self.getTimeCol(), self.getLabelCol()]
        return plots.plot_forecast(pd.DataFrame(before, columns=columns), pd.DataFrame(after), ax)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        schema, series, ids = Schema.of(dataset), self._frame("series"), self._ids
        schema.check_free(filter(None, [self.getPredictionCol(), self.getQuantilesCol()]))
        keys = self._columns(schema, (self._frequency.kind,), label=False)
        keys["time"] = self._frequency.index(keys["time"])
        names = [f"{self.uid}_{name}" for name in keys]
        *asked_ids, index, features = map(sql.col, names)
        asked = dataset.select(*keys.values()).toDF(*names).distinct()
        step = (index - sql.col("end")) / self._frequency.size
        asked = asked.join(series.select(*ids, "end"), _equal(asked_ids, ids))
        asked = asked.where(step.between(1, self.getHorizon()) & (step % 1 == 0))
        # Rows for one period with other features go into further copies of their series.
        copy = sql.row_number().over(Window.partitionBy(*ids, index).orderBy(features))
        entry = sql.struct(step.cast("long").alias("step"), features.alias("known"), *names)
        by_series = asked.withColumn("copy", copy).groupBy(*ids, "copy")
        grouped = by_series.agg(sql.collect_list(entry).alias("asked")).toDF(
            *names[:-2], "copy", "asked"
        )
        series = grouped.join(series, _equal(asked_ids, ids)).selectExpr(
            "asked",
            "end",
            "concat(ahead, asked.step) ahead",
            "concat(labels, array_repeat(double('nan'), size(asked))) labels",
            "concat(features, flatten(asked.known)) features",
        )
        scored = self._scored(series, self._probabilities()).select("result", sql.inline("asked"))
        values = sql.element_at("result", sql.col("step").cast("int")).alias(f"{self.uid}_values")
        joined = dataset.join(
            scored.select(*names, values), _equal([*keys.values()], names), "left"
        )
        outputs = self._outputs(sql.col(f"{self.uid}_values"))
        return joined.select("*", *outputs).drop(*names, f"{self.uid}_values")

    @property
    def _frequency(self) -> Frequency:
        return Frequency(**self._facts["frequency"])

    def _probabilities(self) -> list[float]:
        return self._learned_probabilities(self.getModel()) if self.getQuantilesCol() else []

    def _scored(self, series: DataFrame, probabilities: list[float]) -> DataFrame:
        """Add `result`: for each period to come, the median and then these quantiles."""
        facts, horizon = self._facts, self.getHorizon()
        if horizon > facts["horizon"]:
            raise ConfigError(f"This model was fitted for a horizon of {facts['horizon']}.")
        if len(self.getFeaturesCols()) != facts["features"]:
            raise ConfigError(f"This model was fitted with {facts['features']} featuresCols.")
        sizes = facts["span"], facts["lookBack"], facts["horizon"], facts["features"]
        grid = OnTheGrid(self._frequency, *sizes, self.getMissingAs())

        def step(network: Any, inputs: Any) -> Any:
            return network.quantiles.pick(network(*inputs)[:, :horizon], [0.5, *probabilities])

        result, types = pa.list_(pa.list_(pa.float64())), ["float64", "float64"]
        return self._score(
            series, COLUMNS, grid, step, result, handleInvalid="pass", inputTypes=types
        )

    def _forecasts(self, series: DataFrame, probabilities: list[float]) -> DataFrame:
        scored = self._scored(series, probabilities)
        flat = scored.select(*self._ids, "anchor", "end", sql.posexplode("result"))
        return flat.selectExpr(*self._ids, "anchor", "end", "pos + 1 step", "col values")

    def _time(self, series: DataFrame) -> Column:
        index = sql.col("end") + sql.col("step").cast("long") * self._frequency.size
        time = self._frequency.time_at(index, sql.col("anchor"))
        return time.cast(series.schema["anchor"].dataType).alias(self.getTimeCol())

    def _outputs(self, values: Column) -> list[Column]:
        quantiles = array_to_vector(sql.slice(values, 2, len(self.getQuantileProbabilities())))
        outputs = {
            self.getPredictionCol(): values[0],
            self.getQuantilesCol(): sql.when(values.isNotNull(), quantiles),
        }
        return [column.alias(name) for name, column in outputs.items() if name]


def _equal(columns: list[Column], names: list[str]) -> Column:
    return reduce(and_, (c.eqNullSafe(sql.col(n)) for c, n in zip(columns, names, strict=True)))
