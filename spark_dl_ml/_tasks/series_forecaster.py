"""The estimator that learns to forecast all the series of a long table."""

import math
from dataclasses import asdict
from functools import partial

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._frames.raw_table import kind_of
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._log import log
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam
from spark_dl_ml._ml.params.groups import EpochParams
from spark_dl_ml._tasks.frequency import Frequency, parse
from spark_dl_ml._tasks.histories import Histories, HistoryEstimator
from spark_dl_ml._tasks.quantiles import QuantileParams
from spark_dl_ml._tasks.series import COLUMNS, TIMES, OnTheGrid, SeriesParams
from spark_dl_ml._tasks.series_forecaster_model import SeriesForecasterModel

__all__ = ["SeriesForecaster"]

_VALIDATED_SHARE, _LEAST_VALIDATED, _MOST_VALIDATED = 0.2, 200, 2000
# Windows are drawn from a series' last horizons, or from more where they would be too few.
_RECENT_HORIZONS, _ENOUGH_WINDOWS, _MOST_RECENT = 5, 30_000, 20_000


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
    stepsPerEpoch = AutoParam("If unset, 60, or more for a large table.", to.whole(1))
    batchSize = EpochParams.batchSize.with_default(256, "Windows per step, over all workers.")
    learningRate = AutoParam("The rate at the schedule's peak.", to.number(0), 0.003)
    seed = EpochParams.seed

    def _histories(self, dataset: DataFrame, schema: Schema) -> Histories:
        from spark_dl_ml.models._series_ensemble import SeriesEnsemble, train_step

        if (horizon := self.getHorizon()) is None:
            raise ConfigError("horizon is required: the number of periods to forecast.")
        rows = dataset.select(
            *(each.alias(name) for name, each in self._columns(schema, TIMES, label=True).items())
        )
        frequency, feature_scale = self._survey(rows)
        series = self._series(rows, frequency)
        span = 1 - sql.col("ahead")[0]
        is_long = span >= 2 * horizon
        found = self._checked(
            series,
            series=sql.count("*"),
            long=sql.count_if(is_long),
            span=sql.max(span),
            labels=sql.sum(sql.size("labels")),
        )
        series = series.drop("problem")

        unit = max(horizon, min(frequency.season, 64), 12 if frequency.unit == "number" else 4)
        look_back = self.getLookBack() or 4 * unit
        # Of a table with two years, training sees each day of the year.
        year = 365 / frequency.days * (found.span * frequency.days >= 2 * 365)
        recent = max(
            _RECENT_HORIZONS * unit, min(max(_ENOUGH_WINDOWS / found.series, year), _MOST_RECENT)
        )
        width = look_back + max(min(round(recent), found.span), horizon)
        steps_per_pass = math.ceil(found.series / self.getBatchSize())
        rows_per_step = max(math.ceil(found.series / steps_per_pass), self.getNumWorkers())
        network = partial(
            SeriesEnsemble,
            horizon=horizon,
            look_back=look_back,
            season=min(frequency.season, look_back // 2),
            probabilities=self.getQuantileProbabilities(),
            feature_scale=feature_scale,
            draws=max(1, round(self.getBatchSize() / min(rows_per_step, found.series))),
        )
        features = len(feature_scale)
        grid = OnTheGrid(frequency, found.span, width, horizon, features, self.getMissingAs())
        steps = self.getStepsPerEpoch() or round(60 * max(1, math.sqrt(found.labels / 1e6)))
        log.info(
            "A period is %s, and a forecast looks back %d (frequency, lookBack)",
            frequency,
            look_back,
        )

        validated = np.clip(_VALIDATED_SHARE * found.long, _LEAST_VALIDATED, _MOST_VALIDATED)
        draw = sql.pmod(sql.xxhash64(*self._ids), sql.lit(10**9)) / 1e9
        is_validated = is_long & (draw < float(validated / max(1, found.long)))
        sides = sql.when(is_validated, sql.array(sql.lit(False), sql.lit(True)))
        staged = series.withColumn("validated", is_validated).withColumn(
            "held_out", sql.explode(sides.otherwise(sql.array(sql.lit(False))))
        )
        hidden = (sql.col("validated") & ~sql.col("held_out")).cast("int") * horizon
        names = [
            *self.getIdCols(),
            "",
            self.getTimeCol(),
            self.getLabelCol(),
            *self.getFeaturesCols(),
        ]
        return Histories(
            staged.select(*COLUMNS, "held_out", hidden.alias("hidden")),
            made_from=(dataset, *names, frequency, horizon, self.getMissingAs()),
            params={
                "model": network,
                "trainStep": train_step,
                "featuresCols": [*COLUMNS, "hidden"],
                "preprocess": grid,
                "inputTypes": ["float64", "float64"],
                "handleInvalid": "pass",
                "validationIndicatorCol": "held_out" if found.long else None,
                "optimizer": "adamw",
                "learningRateFactors": dict.fromkeys(("calendar", "features", "effect"), 4),
                "maxGradNorm": 1,
                "batchSize": rows_per_step,
                "stepsPerEpoch": steps,
            },
            frames={"series": series},
            facts={
                "frequency": asdict(frequency),
                "span": found.span,
                "lookBack": look_back,
                "horizon": horizon,
                "features": features,
            },
        )

    def _survey(self, rows: DataFrame) -> tuple[Frequency, list[list[float]]]:
        """Return the frequency, and each known feature's mean and spread."""
        kind, time = str(kind_of(rows.schema["time"].dataType)), sql.col("time")
        at_utc_midnight = (
            sql.unix_micros(time) % 86_400_000_000 == 0 if kind == "timestamp" else sql.lit(False)
        )
        day = sql.lit(None).cast("date") if kind == "number" else time.cast("date")
        if kind == "timestamp":
            day = sql.when(
                at_utc_midnight,
                sql.date_from_unix_date((sql.unix_seconds(time) / 86_400).cast("int")),
            ).otherwise(day)
        features = (sql.col("features")[i] for i in range(len(self.getFeaturesCols())))
        known = [sql.when(sql.abs(each) < float("inf"), each) for each in features]
        count, zone, is_utc, at_month_end, *moments = rows.agg(
            sql.count("*"),
            sql.current_timezone(),
            sql.every(at_utc_midnight),
            sql.every(day == sql.last_day(day)),
            *(sql.array(sql.avg(each), sql.stddev_pop(each)) for each in known),
        ).head(1)[0]
        if not count:
            raise DataError("There is nothing to train on: the data has no rows.")
        # Midnights in UTC are dates, whatever the session's zone.
        times = Frequency(
            kind=kind, zone="UTC" if is_utc else zone, at_month_end=bool(at_month_end)
        )
        given = self.getFrequency()
        # Rounded, so that the order of the rows cannot change them.
        scale = [
            [float(np.float32(mean or 0)), float(np.float32(std or 1))] for mean, std in moments
        ]
        return times.with_period(given) if given else times.inferred(rows, self._ids), scale
