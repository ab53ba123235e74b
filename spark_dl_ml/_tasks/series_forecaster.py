"""The estimator that learns all the series of a long table, and the Model that forecasts them."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial, reduce
from operator import and_
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column, DataFrame, Row, Window
from pyspark.sql import functions as sql

from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._log import log
from spark_dl_ml._ml import plots
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam
from spark_dl_ml._ml.params.groups import EpochParams
from spark_dl_ml._tasks.frequency import Frequency, parse
from spark_dl_ml._tasks.histories import (
    TIMES,
    Histories,
    HistoryEstimator,
    HistoryModel,
    is_sampled,
)
from spark_dl_ml._tasks.quantiles import QuantileParams
from spark_dl_ml._tasks.series import COLUMNS, OnTheGrid, SeriesParams
from spark_dl_ml._torch.stages import TorchEstimator

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["SeriesForecaster", "SeriesForecasterModel"]

_VALIDATED_SHARE, _LEAST_VALIDATED, _MOST_VALIDATED = 0.2, 200, 2000
# Windows are drawn from a series' last horizons, or from more where they would be too few.
_RECENT_HORIZONS, _ENOUGH_WINDOWS, _MOST_RECENT = 5, 30_000, 20_000
_STEPS_PER_EPOCH, _LARGE_TABLE = 100, 1e6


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


def _frequency(value: str | int) -> str | int:
    parse(value)
    return value


class SeriesForecaster(
    stubs.SeriesForecaster, HistoryEstimator[SeriesForecasterModel], SeriesParams, QuantileParams
):
    """Learns one network that forecasts every series of a long table.

    It needs no windows, no scaling and no tuning. `explainParams()` lists the Params.

    >>> forecaster = SeriesForecaster(idCols=["store"], timeCol="day", labelCol="sales", horizon=14)
    >>> forecaster.fit(sales).forecast()
    """

    _model_class = SeriesForecasterModel

    frequency = AutoParam(
        "Such as 'day', 'business day', 'month' or '15 minutes'. If unset, it follows the times.",
        _frequency,
    )
    lookBack = AutoParam(
        "The periods that a forecast is made from. If unset, four horizons or four seasons.",
        to.whole(2, 100_000),
    )
    epochs = EpochParams.epochs.with_default(10, "Rounds of training, each with a validation.")
    stepsPerEpoch = AutoParam("If unset, 100, or more for a large table.", to.whole(1))
    batchSize = EpochParams.batchSize.with_default(256, "Windows per step, over all workers.")
    learningRate = AutoParam("The rate at the schedule's peak.", to.number(0), 0.003)
    seed = EpochParams.seed

    def _histories(self, dataset: DataFrame, schema: Schema) -> Histories:
        if (horizon := self.getHorizon()) is None:
            raise ConfigError("horizon is required: the number of periods to forecast.")
        rows = self._rows(dataset, TIMES)
        frequency, feature_scale = self._survey(rows)
        series, span = self._series(rows, frequency), 1 - sql.col("ahead")[0]
        is_long = span >= 2 * horizon
        sizes = self._refuse_problems(
            series,
            series=sql.count("*"),
            long=sql.count_if(is_long),
            span=sql.max(span),
            labels=sql.sum(sql.size("labels")),
        )
        validated = np.clip(_VALIDATED_SHARE * sizes.long, _LEAST_VALIDATED, _MOST_VALIDATED)
        is_validated = is_long & is_sampled(validated / max(1, sizes.long), *self._ids)
        # A validated series is staged once more as held out, and trains with its end hidden.
        sides = sql.explode(sql.sequence(sql.lit(0), is_validated.cast("int"))).alias("held_out")
        hidden = (is_validated.cast("int") - sql.col("held_out")) * horizon
        staged = series.select("*", sides).select(*COLUMNS, "held_out", hidden.alias("hidden"))

        look_back, width = self._lengths(frequency, sizes)
        log.info("Periods of %s, of which a forecast sees %d (lookBack)", frequency, look_back)
        names = self.getIdCols(), [self.getTimeCol(), self.getLabelCol()], self.getFeaturesCols()
        facts = {"span": sizes.span, "lookBack": look_back, "horizon": horizon}
        return Histories(
            rows=staged,
            made_from=(dataset, *map(tuple, names), frequency, horizon, self.getMissingAs()),
            trainer=self._trainer_for(frequency, feature_scale, sizes, look_back, width),
            frames={"series": series.drop("problem")},
            facts=facts | {"frequency": asdict(frequency), "features": len(feature_scale)},
        )

    def _survey(self, rows: DataFrame) -> tuple[Frequency, list[list[float]]]:
        """Return the frequency, and each known feature's mean and spread."""
        frequency, given = Frequency.of_times(rows), self.getFrequency()
        frequency = frequency.with_period(given) if given else frequency.inferred(rows, self._ids)
        features = (sql.col("features")[i] for i in range(len(self.getFeaturesCols())))
        finite = [sql.when(sql.abs(each) < math.inf, each) for each in features]
        moments = [sql.array(sql.avg(each), sql.stddev_pop(each)) for each in finite]
        found = rows.agg(*moments).collect()[0] if moments else []
        # Rounded, so that the order of the rows cannot change them.
        scale = np.array([[mean or 0, std or 1] for mean, std in found], np.float32)
        return frequency, scale.tolist()

    def _lengths(self, frequency: Frequency, sizes: Row) -> tuple[int, int]:
        """Choose the look-back, and how many of a series' last periods training draws from."""
        horizon = self.getHorizon()
        unit = max(horizon, min(frequency.season, 64), 12 if frequency.unit == "number" else 4)
        look_back = self.getLookBack() or 4 * unit
        # Of a table with two years, training sees each day of the year.
        year = 365 / frequency.days * (sizes.span * frequency.days >= 2 * 365)
        wanted = min(max(_ENOUGH_WINDOWS / sizes.series, year), _MOST_RECENT)
        recent = min(max(_RECENT_HORIZONS * unit, round(wanted)), sizes.span)
        return look_back, look_back + max(recent, horizon)

    def _trainer_for(
        self, frequency: Frequency, scale: list[Any], sizes: Row, look_back: int, width: int
    ) -> TorchEstimator:
        """The trainer's rows are series, and a step draws windows from each."""
        from spark_dl_ml.models._series_ensemble import SeriesEnsemble, train_step

        windows, horizon = self.getBatchSize(), self.getHorizon()
        rows = math.ceil(sizes.series / math.ceil(sizes.series / windows))
        network = partial(
            SeriesEnsemble,
            horizon=horizon,
            look_back=look_back,
            season=min(frequency.season, look_back // 2),
            probabilities=self.getQuantileProbabilities(),
            feature_scale=scale,
            draws=round(windows / rows),
        )
        grid = OnTheGrid(frequency, sizes.span, width, horizon, len(scale), self.getMissingAs())
        steps = _STEPS_PER_EPOCH * max(1, math.sqrt(sizes.labels / _LARGE_TABLE))
        return self._trainer_with(
            model=network,
            trainStep=train_step,
            featuresCols=[*COLUMNS, "hidden"],
            preprocess=grid,
            inputTypes=["float64", "float64"],
            handleInvalid="pass",
            validationIndicatorCol="held_out" if sizes.long else None,
            optimizer="adamw",
            learningRateFactors={"features": 4},
            maxGradNorm=1,
            batchSize=max(rows, self.getNumWorkers()),
            stepsPerEpoch=self.getStepsPerEpoch() or round(steps),
        )
