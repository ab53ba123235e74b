"""A long table as one row for each series, and such rows as the arrays that the network takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as sql

from spark_dl_ml._data.preprocessing import Preprocessor
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam, HasParams
from spark_dl_ml._ml.params.groups import OutputParams, RunParams
from spark_dl_ml._tasks.frequency import Frequency
from spark_dl_ml._tasks.histories import TIMES, column_of

COLUMNS = ("end", "ahead", "labels", "features")
"""A series' last index with a label. For each row: the periods after that, and its values."""
_NUMBERS = ("number", "boolean")


class SeriesParams(stubs.SeriesParams, HasParams):
    """SeriesForecaster and its Model"""

    idCols = AutoParam(
        "The columns that tell the series apart. With none, the table is one series.",
        to.list_of(to.text, empty=True),
        [],
    )
    timeCol = AutoParam("Dates, timestamps or whole numbers.", to.text, "time")
    labelCol = AutoParam("The number to forecast. A null is a missing period.", to.text, "label")
    horizon = AutoParam(
        "How many periods to forecast. A Model takes up to its fit's.", to.whole(1, 10_000)
    )
    featuresCols = AutoParam(
        "Numbers or booleans that are known in advance, such as a price.",
        to.list_of(to.text, empty=True),
        [],
    )
    missingAs = AutoParam(
        "The label of a missing period, such as 0 for sales. If unset, it is unknown.",
        to.number(-float("inf")),
    )
    predictionCol = OutputParams.predictionCol.with_default("prediction", "The median forecast.")
    device = RunParams.device

    @property
    def _ids(self) -> list[str]:
        return [f"id{index}" for index in range(len(self.getIdCols()) or 1)]

    def _columns(self, schema: Schema, times: tuple[str, ...], label: bool) -> dict[str, Column]:
        """Find the ids, the `time`, the `features` as an array, and perhaps the `label`."""
        names = [*self.getIdCols(), self.getTimeCol(), self.getLabelCol(), *self.getFeaturesCols()]
        if len({*map(schema.fold, names)}) < len(names):
            raise ConfigError(f"idCols, timeCol, labelCol and featuresCols overlap: {names}.")

        def number(name: str, param: str) -> Column:
            return sql.coalesce(
                column_of(schema, name, param, _NUMBERS).cast("double"), sql.lit(np.nan)
            )

        ids = [
            column_of(schema, name, "idCols", ("string", "boolean", *TIMES))
            for name in self.getIdCols()
        ]
        features = [number(name, "featuresCols") for name in self.getFeaturesCols()]
        return dict(zip(self._ids, ids or [sql.lit(0)], strict=True)) | {
            "time": column_of(schema, self.getTimeCol(), "timeCol", times),
            "features": sql.array(*features).cast("array<double>"),
            **({"label": number(self.getLabelCol(), "labelCol")} if label else {}),
        }

    def _rows(self, dataset: DataFrame, times: tuple[str, ...]) -> DataFrame:
        columns = self._columns(Schema.of(dataset), times, label=True)
        return dataset.select(*columns.values()).toDF(*columns)

    def _series(self, rows: DataFrame, frequency: Frequency) -> DataFrame:
        """Group rows into the ids, `COLUMNS`, an `anchor` for times, and any `problem`."""
        rows = rows.withColumn("index", frequency.index(sql.col("time")))
        end = sql.max(sql.when(~sql.isnan("label"), sql.col("index")))
        periods = sql.sort_array(sql.collect_list(sql.struct("index", "label", "features", "time")))
        anchor = frequency.anchor(sql.col("time")).alias("anchor")
        series = rows.groupBy(*self._ids).agg(periods.alias("rows"), end.alias("end"), anchor)
        size = frequency.size
        if self.getMissingAs() is not None:  # The periods up to the table's end are missing too.
            series = series.crossJoin(sql.broadcast(rows.agg(end.alias("latest"))))
            series = series.withColumn("end", sql.expr(f"latest - (latest - end) % {size}"))
        infinite = "exists(array_append(row.features, row.label), x -> abs(x) = double('inf'))"
        problems = {
            "row.time is null": "'has a row without a time'",
            f"row.index is null or (row.index - end) % {size} != 0": (
                f"concat('has the time ', row.time, ', which is off its frequency of {frequency}')"
            ),
            "i > 0 and row.index = rows[i - 1].index": (
                "concat('has several rows for the period of ', row.time, '. Add them up, '"
                "'or check idCols')"
            ),
            infinite: "concat('has an infinite value at ', row.time)",
            "end is null": "'has no label'",
        }
        cases = " ".join(f"when {test} then {text}" for test, text in problems.items())
        return series.selectExpr(
            *self._ids,
            "anchor",
            "end",
            f"transform(rows.index, index -> (index - end) div {size}) ahead",
            "rows.label labels",
            "flatten(rows.features) features",
            f"array_min(transform(rows, (row, i) -> case {cases} end)) problem",
        )

    def _refuse_problems(self, series: DataFrame, /, **totals: Column) -> Row:
        """Refuse the first series with a problem. Returns the `totals` over the series."""
        problem = sql.min(
            sql.when(sql.col("problem").isNotNull(), sql.struct(*self._ids, "problem"))
        )
        (found,) = series.agg(problem, *(each.alias(n) for n, each in totals.items())).collect()
        if found[0]:
            named = ", ".join(
                f"{n}={v!r:.60}" for n, v in zip(self.getIdCols(), found[0], strict=False)
            )
            raise DataError(f"The series {named}".rstrip() + f" {found[0].problem}.")
        return found


@dataclass
class OnTheGrid(Preprocessor):
    """Lays out each series' last `width` periods and its horizon, with NaN for what is unknown.

    It also gives the least that each may be forecast. A column `hidden` counts labels to leave out.
    """

    frequency: Frequency
    span: int
    width: int
    horizon: int
    features: int
    missing_as: float | None

    threadSafe = rowWise = True

    def __call__(self, columns: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        periods = np.arange(1 - self.width, self.horizon + 1)
        lengths = np.fromiter(map(len, columns["ahead"]), int)
        ahead, labels, features = (np.concatenate(columns[name]) for name in COLUMNS[1:])
        rows, starts = np.arange(len(lengths)).repeat(lengths), lengths.cumsum() - lengths
        values = np.column_stack([labels, features.reshape(len(labels), self.features)])
        grid = np.full((len(lengths), len(periods), values.shape[1]), np.nan)
        fits = (ahead >= periods[0]) & (ahead <= periods[-1])
        grid[rows[fits], ahead[fits] - periods[0]] = values[fits]
        least = np.fmin.reduceat(labels, starts)
        if self.missing_as is not None:
            is_within = (periods >= ahead[starts, None]) & (periods <= 0)
            grid[is_within & np.isnan(grid[:, :, 0]), 0] = self.missing_as
            least = least.clip(max=self.missing_as)
        if "hidden" in columns:
            grid[periods > -columns["hidden"][:, None], 0] = np.nan
        ends, as_end = np.unique(columns["end"], return_inverse=True)
        calendar = self.frequency.calendar(ends[:, None] + periods * self.frequency.size, self.span)
        return np.concatenate([grid, calendar[as_end]], 2), np.where(least < 0, -np.inf, 0.0)
