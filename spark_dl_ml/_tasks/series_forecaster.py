"""The estimator that learns to forecast all the series of a long table."""

import math
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from pyspark.sql import DataFrame, Row
from pyspark.sql import functions as sql

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._log import log
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam
from spark_dl_ml._ml.params.groups import EpochParams
from spark_dl_ml._tasks.frequency import Frequency, parse
from spark_dl_ml._tasks.histories import TIMES, Histories, HistoryEstimator, is_sampled
from spark_dl_ml._tasks.quantiles import QuantileParams
from spark_dl_ml._tasks.series import COLUMNS, OnTheGrid, SeriesParams
from spark_dl_ml._tasks.series_forecaster_model import SeriesForecasterModel
from spark_dl_ml._torch.stages import TorchEstimator

__all__ = ["SeriesForecaster"]

_VALIDATED_SHARE, _LEAST_VALIDATED, _MOST_VALIDATED = 0.2, 200, 2000
# Windows are drawn from a series' last horizons, or from more where they would be too few.
_RECENT_HORIZONS, _ENOUGH_WINDOWS, _MOST_RECENT = 5, 30_000, 20_000
_STEPS_PER_EPOCH, _LARGE_TABLE = 100, 1e6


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
