"""How often a series has a row: finds that out, and counts and dates its periods."""

import re
from dataclasses import dataclass, replace
from operator import sub
from typing import Any

import numpy as np
import pandas as pd
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as sql

from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._frames.raw_table import kind_of

_DAY = 86_400_000_000
_EPOCH_DAY = 719_162  # Days count from 1 January of the year 1, which was a Monday.
_MOST_GAPS = 10_000
_DATE_AS_NUMBER = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])?(\.0)?$"
_NAMED = {
    "second|s": ("microsecond", 1_000_000),
    "minute|min": ("microsecond", 60_000_000),
    "hour|hourly|h": ("microsecond", 3_600_000_000),
    "day|daily|d": ("day", 1),
    "business day|b": ("business day", 1),
    "week|weekly|w": ("day", 7),
    "month|monthly|me?": ("month", 1),
    "quarter|quarterly|qe?": ("month", 3),
    "year|yearly|ye?": ("month", 12),
    "": ("number", 1),
}
_DAYS_IN = {"microsecond": 1 / _DAY, "day": 1, "business day": 7 / 5, "month": 365.25 / 12}


def parse(text: str | int) -> tuple[str, int]:
    """Read a value of the Param, such as '15 minutes', as a unit and how many of it."""
    for names, (unit, size) in _NAMED.items():
        if found := re.fullmatch(rf"([1-9]\d*)? ?(?:{names})s?", str(text).strip().lower()):
            return unit, size * int(found[1] or 1)
    raise TypeError(
        "Expected 'second', 'minute', 'hour', 'day', 'business day', 'week', 'month', 'quarter' or "
        "'year', perhaps with a count such as '15 minutes'. Where times are numbers, their step."
    )


@dataclass(frozen=True, kw_only=True)
class Frequency:
    """A period is `size` of the `unit`. A time's index counts units."""

    unit: str = "number"
    size: int = 1
    kind: str
    """The time column's: "number", "date", "timestamp" or "timestamp_ntz"."""
    zone: str
    """Where a timestamp's days begin."""
    at_month_end: bool

    @classmethod
    def of_times(cls, rows: DataFrame) -> "Frequency":
        """Describe the column `time`, as yet without its period."""
        kind, time = str(kind_of(rows.schema["time"].dataType)), sql.col("time")
        if kind == "number":
            return cls(kind=kind, zone="UTC", at_month_end=False)
        in_utc = cls(kind=kind, zone="UTC", at_month_end=False)._local(time)
        facts = _micros(in_utc) % _DAY == 0, _ends_month(in_utc), _ends_month(time)
        zone, is_utc, *ends = rows.agg(sql.current_timezone(), *map(sql.every, facts)).collect()[0]
        # Midnights in UTC are dates, whatever the session's zone.
        return cls(kind=kind, zone="UTC" if is_utc else zone, at_month_end=bool(ends[not is_utc]))

    def __str__(self) -> str:
        if self.unit == "microsecond":
            return str(pd.Timedelta(microseconds=self.size)).removeprefix("0 days ")
        return f"{self.size} {self.unit}(s)".removesuffix(" number(s)")

    def with_period(self, given: str | int) -> "Frequency":
        unit, size = parse(given)
        is_too_fine = unit == "microsecond" and self.kind == "date"
        if is_too_fine or (unit == "number") != (self.kind == "number"):
            raise ConfigError(
                f"frequency is {given!r}, which does not suit times that are a {self.kind}."
            )
        return replace(self, unit=unit, size=size)

    def inferred(self, rows: DataFrame, ids: list[str]) -> "Frequency":
        """Find the period from the gaps between each series' times."""
        earlier = sql.lag("time").over(Window.partitionBy(*ids).orderBy("time"))
        pairs = rows.select("time", earlier.alias("earlier")).where("time > earlier")
        times = sql.col("time"), sql.col("earlier")
        units = ["number"] if self.kind == "number" else ["microsecond", "day", "month"]
        facts = {unit: sub(*map(replace(self, unit=unit).index, times)) for unit in units}
        if self.kind == "number":
            facts["is_date"] = times[0].cast("string").rlike(_DATE_AS_NUMBER)
        else:
            now, then = map(self._local, times)
            later = sql.dayofmonth(now) - sql.dayofmonth(then)
            facts["same_time"] = (_micros(now) - _micros(then)) % _DAY == 0
            # A short month's last day stands for any later one.
            is_moved = sql.when(later < 0, _ends_month(now)).otherwise(_ends_month(then))
            facts["same_day"] = (later == 0) | is_moved
            facts["on_weekend"] = (sql.weekday(now) > 4) | (sql.weekday(then) > 4)
        counted = pairs.groupBy(*(each.alias(name) for name, each in facts.items())).count()
        gaps = pd.DataFrame(map(tuple, counted.head(_MOST_GAPS)), columns=[*facts, "rows"])
        if gaps.empty:
            raise DataError("No series has two different times, so there is nothing to learn.")
        if self.kind == "number" and gaps.is_date.all():
            raise DataError(
                "The times look like dates, as 202312 does, whose next would be 202313. Convert "
                "them with to_date, or if they are counts set frequency to 1."
            )
        unit = units[0]
        if self.kind != "number" and gaps.same_time.all() and gaps.day.min() > 0:
            unit = "month" if gaps.same_day.all() and gaps.month.min() > 0 else "day"
        by_gap = gaps.groupby(unit).rows.sum()
        found = replace(self, unit=unit, size=int(by_gap.index[0]))
        if any(by_gap.index % found.size) or by_gap.iloc[0] < by_gap.max() / 2:
            usual = replace(found, size=int(by_gap.idxmax()))
            raise DataError(
                f"The frequency is in doubt: times are at least {found} apart, and {usual} most "
                "often. Set frequency, or correct the times that are off."
            )
        skips_weekends = unit == "day" and not gaps.on_weekend.any() and 3 in by_gap
        return replace(found, unit="business day") if skips_weekends and found.size == 1 else found

    def index(self, time: Column) -> Column:
        """Count the units up to a time. It is null for a weekend among business days."""
        if self.unit == "number":
            return sql.when(time == time.cast("long"), time.cast("long"))
        if self.unit == "microsecond":
            return sql.unix_micros(time) if self.kind == "timestamp" else _micros(self._local(time))
        local = self._local(time)
        if self.unit == "month":
            return (sql.year(local) * 12 + sql.month(local) - 1).cast("long")
        days = (sql.unix_date(local.cast("date")) + _EPOCH_DAY).cast("long")
        if self.unit == "day":
            return days
        return sql.when(days % 7 < 5, sql.floor(days / 7) * 5 + days % 7)

    def time_at(self, index: Column, anchor: Column) -> Column:
        """Return the time of an index, at the time of day and on the day of month of `anchor`."""
        if self.unit == "number":
            return index
        if (self.unit, self.kind) == ("microsecond", "timestamp"):
            return sql.timestamp_micros(index)
        local, later = self._local(anchor), index - self.index(anchor)
        if self.unit == "microsecond":
            zero = sql.lit(0)
            return local + sql.make_dt_interval(zero, zero, zero, later.cast("decimal(24)") / 10**6)
        if self.unit == "month":
            day = sql.add_months(local.cast("date"), later.cast("int"))
            later = sql.datediff(
                sql.last_day(day) if self.at_month_end else day, local.cast("date")
            )
        elif self.unit == "business day":
            later = sql.floor(index / 5) * 7 + index % 5 - replace(self, unit="day").index(anchor)
        local = local + sql.make_dt_interval(later.cast("int"))
        if self.kind == "timestamp":
            local = sql.convert_timezone(sql.lit(self.zone), sql.current_timezone(), local)
        return local.cast(self.kind)

    def anchor(self, time: Column) -> Column:
        """Choose a series' latest time. Of months, one whose day no short month has moved."""
        day = sql.dayofmonth(self._local(time)) if self.unit == "month" else sql.lit(0)
        return sql.max(sql.struct(day.alias("day"), time.alias("time")))["time"]

    @property
    def days(self) -> float:
        """A period's length. Numbers have no calendar, as if they were years."""
        return self.size * _DAYS_IN.get(self.unit, 366)

    @property
    def season(self) -> int:
        """Count the periods in the shortest of a day, a week and a year that has several."""
        cycles = (cycle / self.days for cycle in (1, 7, 365.25))
        return next((round(each) for each in cycles if each > 1.5), 1)

    def calendar(self, indices: np.ndarray, span: float) -> np.ndarray:
        """Give the hour, weekday, day of the month and month, from 0.

        Each stays 0 unless its cycle has several periods, and a series of `span` periods has two.
        """
        if self.unit == "number":
            return np.zeros((*indices.shape, 4))
        flat: Any = indices.ravel()
        if self.unit == "business day":
            flat = flat // 5 * 7 + flat % 5
        if self.unit == "microsecond":
            times = pd.to_datetime(flat, unit="us", utc=True)
            times = times.tz_convert(self.zone) if self.kind == "timestamp" else times
            flat = times.tz_localize(None).to_numpy()
        else:
            code, epoch = ("M", 1970 * 12) if self.unit == "month" else ("D", _EPOCH_DAY)
            flat = (flat - epoch).astype(f"datetime64[{code}]")
        hours, days, months = (flat.astype(f"datetime64[{code}]") for code in "hDM")
        parts = (
            hours.view(int) % 24,
            (days.view(int) + 3) % 7,
            (days - months).view(int),
            months.view(int) % 12,
        )
        used = [1.5 * self.days < cycle <= span * self.days / 2 for cycle in (1, 7, 30, 365)]
        return (np.stack(parts, 1) * used).reshape(*indices.shape, 4)

    def _local(self, time: Column) -> Column:
        local = time.cast("timestamp_ntz")
        is_zoned = self.kind == "timestamp"
        return sql.convert_timezone(None, sql.lit(self.zone), local) if is_zoned else local


def _ends_month(time: Column) -> Column:
    return sql.last_day(time.cast("date")) == time.cast("date")


def _micros(local: Column) -> Column:
    since = local - sql.lit("1970-01-01").cast("timestamp_ntz")
    return (since.cast("decimal(20, 6)") * 10**6).cast("long")
