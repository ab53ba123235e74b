"""A DataFrame as a source: it selects the columns, and the transport stages them."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial

from pyspark.sql import DataFrame

from spark_dl_ml._cluster import internals, jobs
from spark_dl_ml._data.cleaning import CleanedRows, clean
from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._errors import DataError
from spark_dl_ml._network.inputs import SAMPLE_ROWS
from spark_dl_ml._schema.expressions import expressions
from spark_dl_ml._schema.lookup import Schema
from spark_dl_ml._sources.source import Source
from spark_dl_ml._transport.transport import Rows, Transport

# Operators that read all their input before they give a row, or that run the user's Python.
_COSTLY = re.compile(r"Exchange|Aggregate|Sort|TakeOrdered|Window|Join|Python|InPandas|InArrow")


class FrameSource(Source):
    def __init__(self, dataset: DataFrame) -> None:
        self.schema = Schema.of(dataset)
        if dataset.isStreaming:
            raise DataError("fit cannot read a streaming DataFrame. Write it to a table first.")
        self._dataset, self.spark = dataset, dataset.sparkSession

    @property
    def identity(self) -> object:
        return type(self), self._dataset

    @cached_property
    def is_costly(self) -> bool:
        # What lies below a cache is computed once, however often the cache is read.
        plan = internals.physical_plan(self._dataset).partition("InMemoryRelation")[0]
        return bool(_COSTLY.search(plan))

    def first_rows(self, selection: Selection) -> CleanedRows | None:
        return first_rows(self._dataset, selection.columns)

    def open(self, selection: Selection, transport: Transport) -> AbstractContextManager[Rows]:
        return transport.stage(self._select(selection), selection)

    def _select(self, selection: Selection) -> DataFrame:
        return _select(self._dataset, selection.columns)


def first_rows(dataset: DataFrame, columns: Sequence[Column]) -> CleanedRows | None:
    frame = _select(dataset, columns).limit(SAMPLE_ROWS)
    return next(filter(None, jobs.run(frame, partial(_sample_task, columns))), None)


def _select(dataset: DataFrame, columns: Sequence[Column]) -> DataFrame:
    wanted = expressions(dataset, columns)
    return dataset.select(*(expression.alias(key) for key, expression in wanted.items()))


def _sample_task(columns: Sequence[Column], task: jobs.Task) -> CleanedRows | None:
    cleaned = (clean(batch, columns, drop_invalid=True) for batch in task.batches)
    return next((each for each in cleaned if len(each.table)), None)
