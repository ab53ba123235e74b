"""Forecasting made-up series whose future is known, and dating it as pandas does."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.sql import functions

from spark_dl_ml import (
    ConfigError,
    DataError,
    HalvingSearch,
    SeriesForecaster,
    SeriesForecasterModel,
)
from spark_dl_ml._tasks.frequency import Frequency, parse
from spark_dl_ml._tasks.series import OnTheGrid
from spark_dl_ml.models import SeriesEnsemble

ZONE = "spark.sql.session.timeZone"
DAYS, HORIZON = pd.date_range("2024-01-01", "2024-05-04"), 7
CUT = DAYS[-HORIZON].date()
QUICK = {"epochs": 2, "stepsPerEpoch": 5, "verbose": 0, "device": "cpu"}
heavy, slow = pytest.mark.heavy, pytest.mark.slow


def sales():
    """Weekends, promotions and the first of a month raise the sales, at levels from 1 to 10,000."""
    random = np.random.default_rng(1)
    rows = pd.MultiIndex.from_product([["a", None], range(20), DAYS], names=["store", "sku", "day"])
    rows = rows.to_frame(index=False)
    rows["promo"] = random.random(len(rows)) < 0.15
    lift = 1 + 0.3 * (rows.day.dt.weekday > 4) + 0.5 * rows.promo + 0.6 * (rows.day.dt.day == 1)
    rows["expected"] = 10 ** (rows.sku / 5) * lift
    rows["sales"] = rows.expected * random.normal(1, 0.03, len(rows))
    rows["store"] = rows.store.astype(object).where(rows.store.notna(), None)
    return rows.assign(day=rows.day.dt.date).sample(frac=1, random_state=0)


SALES = sales()
COLUMNS = {"idCols": ["store", "sku"], "timeCol": "day", "labelCol": "sales", "horizon": HORIZON}


@pytest.fixture(scope="module")
def table(spark):
    return spark.createDataFrame(SALES).cache()


@pytest.fixture(scope="module")
def past(table):
    return table.where(table.day < CUT)


@pytest.fixture(scope="module")
def future(table):
    return table.where(table.day >= CUT)


@pytest.fixture(scope="module")
def model(past):
    stage = SeriesForecaster(featuresCols=["promo"], **COLUMNS, **QUICK).setStepsPerEpoch(200)
    return stage.setParams(quantilesCol="range", quantileProbabilities=[0.1, 0.9]).fit(past)


def ordered(frame, *keys):
    return frame.toPandas().sort_values([*keys] or ["store", "sku", "day"], ignore_index=True)


@pytest.fixture(scope="module")
def scored(model, future):
    return ordered(model.transform(future))


@heavy
@pytest.mark.any_spark
def test_the_week_a_promotion_and_the_calendar_are_learned_at_any_level(scored):
    errors = (scored.prediction / scored.expected - 1).abs()
    assert errors.mean() < 0.03
    assert errors[scored.promo].mean() < 0.06
    is_first = np.array([each.day == 1 for each in scored.day])
    assert errors[is_first].mean() < 0.15  # Unlearned, 0.37.
    low, high = np.array([each.toArray() for each in scored.range]).T
    assert scored.sales.between(low, high)[~is_first].mean() == pytest.approx(0.8, abs=0.1)


@heavy
def test_a_rows_prediction_depends_on_no_label_and_no_other_row(model, table, future, scored):
    """The labels are wrong, most rows lie outside the horizon, and one day comes twice."""
    some = table.where("sku < 2").withColumn("sales", functions.lit(1e9))
    flipped = future.where(f"sku = 0 and day = '{CUT}'").withColumn("promo", ~future.promo)
    stranger = future.where("sku = 0").withColumn("sku", functions.lit(99))
    rows = some.union(flipped).union(stranger)
    found = ordered(model.transform(rows))
    assert len(found) == rows.count()
    assert found.prediction.notna().tolist() == ((found.day >= CUT) & (found.sku < 2)).tolist()
    same = found[(found.sales == 1e9) & (found.day >= CUT)].prediction
    assert same.tolist() == pytest.approx(scored[scored.sku < 2].prediction.tolist(), rel=1e-5)
    twice = found[(found.store == "a") & (found.sku == 0) & (found.day == CUT)].sort_values("promo")
    assert twice.prediction.diff().iloc[1] == pytest.approx(0.5, abs=0.15)


@heavy
def test_a_loaded_model_forecasts_from_a_history_with_the_features_to_come(
    model, past, future, scored, tmp_path
):
    model.save(tmp_path / "model")
    (code,) = (tmp_path / "model").rglob("code.pkl")
    assert not re.search(rb"spark_dl_ml[\w.]*\._", code.read_bytes())
    loaded = SeriesForecasterModel.load(tmp_path / "model")
    rmse = RegressionEvaluator(labelCol="sales").evaluate(loaded.transform(future))
    assert rmse == pytest.approx(np.sqrt(np.mean((scored.prediction - scored.sales) ** 2)))
    planned = past.union(future.withColumn("sales", functions.lit(None)))
    found = ordered(loaded.forecast(planned))
    assert list(found) == ["store", "sku", "day", "prediction", "range"]
    assert found.day.tolist() == scored.day.tolist()
    assert found.prediction.tolist() == pytest.approx(scored.prediction.tolist(), rel=1e-5)
    with pytest.raises(DataError, match=r"series store=None, sku=0 lacks \['promo'\]"):
        loaded.forecast()
    with pytest.raises(ConfigError, match="fitted for a horizon of 7"):
        loaded.setHorizon(8).transform(future)


@heavy
def test_plot_draws_a_series_and_its_forecast(model):
    before, after = model.plot({"sku": 5, "store": "a"}).lines
    own = SALES[(SALES.store == "a") & (SALES.sku == 5)].sort_values("day")
    assert before.get_ydata()[-20:].tolist() == own.sales[-20 - HORIZON : -HORIZON].tolist()
    assert list(after.get_xdata()) == own.day[-HORIZON:].tolist()
    with pytest.raises(DataError, match="No series has"):
        model.plot(("b", 5))


@heavy
def test_a_search_on_two_workers_gives_odd_series_sensible_forecasts(spark):
    wave, random = 10 + np.sin(np.arange(60) * np.pi / 2), np.random.default_rng(1)
    series = {
        f"usual {i}": dict(enumerate(wave * i + random.normal(0, 0.1, 60))) for i in range(1, 9)
    }
    series |= {
        "constant": dict.fromkeys(range(60), 7e12),
        "zero": dict.fromkeys(range(60), 0.0),
        "rare": {t: 3.0 * (t % 11 == 0) for t in range(60)},
        "falling": {t: 59.0 - t for t in range(60)},
        "negative": dict(enumerate(-wave)),
        "offset": dict(enumerate(wave + 1e12)),
        "gaps": {t: wave[t] for t in range(60) if t % 7 not in (1, 2)},
        "stopped": {t: 5.0 * (t < 45) for t in range(60)},
        "ends early": dict(enumerate(wave[:30])),
        "one row": {59: 5.0},
    }
    rows = [(name, 5 * t, float(y)) for name, own in series.items() for t, y in own.items()]
    stage = SeriesForecaster(idCols=["id"], horizon=4, numWorkers=2, quantilesCol="range", **QUICK)
    maps = [{stage.learningRate: rate} for rate in (1e-7, 0.003)]
    search = HalvingSearch(estimator=stage.setStepsPerEpoch(100), estimatorParamMaps=maps)
    searched = search.fit(spark.createDataFrame(rows, "id string, time int, label double"))
    assert searched.trials.status.tolist() == ["dropped", "best"]
    found = ordered(searched.bestModel.forecast(), "id", "time").set_index("id")
    assert found.time["ends early"].tolist() == [150, 155, 160, 165]
    assert found.prediction["constant"].tolist() == [7e12] * 4
    assert found.prediction["zero"].tolist() == [0] * 4
    assert found.prediction[["rare", "stopped"]].max() < 1
    assert found.prediction["one row"].tolist() == pytest.approx([5] * 4, abs=1.5)
    for name, values in {"negative": -wave, "offset": wave + 1e12, "gaps": wave}.items():
        assert found.prediction[name].tolist() == pytest.approx(values[:4], rel=0, abs=0.5), name
    assert min(each.min() for each in found.range.drop("negative")) == 0


@heavy
@slow
def test_missing_periods_take_a_value_to_the_tables_end_and_a_fit_resumes(spark, tmp_path):
    rows = [(i, t, 2.0) for i in range(3) for t in range(40)] + [(3, 0, 9.0), (3, 1, 9.0)]
    frame = spark.createDataFrame(rows, "id int, time int, label double")
    stage = SeriesForecaster(idCols=["id"], horizon=1, lookBack=8, missingAs=0, **QUICK)
    first = stage.setCheckpointPath(tmp_path).fit(frame)
    resumed = stage.setEpochs(3).fit(frame.orderBy(functions.desc("time")))
    assert (resumed.history[:2], len(resumed.history)) == (first.history, 3)
    assert sorted(resumed.forecast().collect()) == [(0, 40, 2), (1, 40, 2), (2, 40, 2), (3, 40, 0)]


@pytest.fixture
def in_new_york(spark):
    spark.conf.set(ZONE, "America/New_York")
    yield
    spark.conf.unset(ZONE)


def case(kind, start, frequency, expected, zone=None, marks=slow):
    times = pd.date_range(start, periods=16, freq=frequency, tz=zone)
    return pytest.param(kind, times, expected, marks=marks, id=f"{kind} {start} {expected}")


@pytest.mark.any_spark
@pytest.mark.usefixtures("in_new_york")
@pytest.mark.parametrize(
    ("kind", "times", "expected"),
    [
        case("timestamp", "2024-11-02 14:00", "h", "hour", "America/New_York", marks=()),
        case("timestamp", "2024-03-09 08:00", "2h", "2 hours", "America/New_York"),
        case("timestamp", "2024-02-26 09:00", "D", "day", "America/New_York"),
        case("timestamp", "2024-01-01", "MS", "month", "UTC"),
        case("timestamp", "2024-03-01 06:00", "D", "24 hours", "UTC"),
        case("timestamp_ntz", "2024-03-09 23:00", "15min", "15 minutes"),
        case("date", "1969-12-18", "B", "business day", marks=()),
        case("date", "2024-01-03", "7D", "week"),
        case("date", "2023-03-31", pd.offsets.MonthEnd(), "month", marks=()),
        case("date", "2020-03-31", pd.offsets.QuarterEnd(), "quarter"),
        case("date", "2000-01-01", "YS", "year"),
    ],
)
def test_the_frequency_is_inferred_and_dates_the_future_as_pandas_does(
    spark, kind, times, expected
):
    cells = spark.createDataFrame([(str(each),) for each in times.delete(4)], "cell string")
    cells = cells.select(functions.col("cell").cast(kind).alias("time"))
    known = cells.limit(11).selectExpr("0 id0", "time", "1d label", "array(1d) features")
    stage = SeriesForecaster()
    frequency, _ = stage._survey(known)
    assert (frequency.unit, frequency.size) == parse(expected)
    series = stage._series(known, frequency).selectExpr("*", "explode(sequence(1L, 4L)) step")
    later = frequency.time_at(series.end + series.step * frequency.size, series.anchor)
    found = series.select(later.cast("string"), "ahead", "problem").collect()
    assert found[0][1:] == ([n for n in range(-11, 1) if n != -7], None)
    assert [each[0] for each in found] == [t for (t,) in cells.selectExpr("string(time)").tail(4)]


@pytest.mark.parametrize(
    ("times", "params", "message"),
    [
        ([1, 2, 2, 3], {}, "series id='x' has several rows for the period of 2"),
        ([0, 7, 14, 21, 24], {}, "in doubt: times are at least 3 apart, and 7 most often"),
        pytest.param([0, 3, 4], {"frequency": 2}, "'x' has the time 3, which is off", marks=slow),
        pytest.param([1, 2, None], {}, "'x' has a row without a time", marks=slow),
        pytest.param([1], {}, "No series has two different times", marks=slow),
        pytest.param([1, 2], {"frequency": "day"}, "does not suit", marks=slow),
        ([202311, 202312, 202401], {}, "look like dates"),
        ([1, 2], {"horizon": None}, "horizon is required"),
        ([1, 2], {"featuresCols": ["label"]}, "overlap"),
        ([1, 2], {"idCols": [], "timeCol": "id"}, "'id', of type string"),
    ],
)
def test_a_table_that_cannot_work_is_refused(spark, times, params, message):
    rows = spark.createDataFrame(
        [("x", t, 1.0) for t in times], "id string, time int, label double"
    )
    with pytest.raises((ConfigError, DataError), match=message):
        SeriesForecaster(idCols=["id"], horizon=1).setParams(**params).fit(rows)


def test_the_calendar_has_local_hours_and_only_cycles_that_repeat():
    hourly = Frequency(kind="timestamp", zone="Europe/Berlin", at_month_end=False).with_period("h")
    times = pd.date_range("2024-03-30 22:00", periods=8, freq="h", tz=hourly.zone)
    indices = times.tz_convert(None).to_numpy().astype("datetime64[us]").astype(int)
    expected = np.stack([times.hour, times.weekday, times.day - 1, times.month - 1], 1)
    np.testing.assert_array_equal(hourly.calendar(indices, 24 * 800), expected)
    np.testing.assert_array_equal(hourly.calendar(indices, 24 * 20), expected * [1, 1, 0, 0])


def test_the_grid_hides_a_validated_end_and_fills_no_period_before_the_first():
    steps = Frequency(kind="number", zone="UTC", at_month_end=False)
    row = {"end": [9], "ahead": [[-3, -1, 0, 1]], "labels": [[4, 5, 6, np.nan]], "hidden": [1]}
    columns = {name: np.array(each) for name, each in row.items()} | {"features": [[1, 2, 3, 4]]}
    (grid,), floor = OnTheGrid(steps, 4, 5, 1, 1, missing_as=0)(columns)
    np.testing.assert_array_equal(grid[:, 0], [np.nan, 4, 0, 5, np.nan, np.nan])
    np.testing.assert_array_equal(grid[:, 1], [np.nan, 1, np.nan, 2, 3, 4])
    assert floor.tolist() == [0]


def test_no_future_label_reaches_the_network():
    sizes = {"horizon": 3, "look_back": 8, "season": 2, "draws": 1}
    network = SeriesEnsemble(**sizes, probabilities=[], feature_scale=[[0, 1]])
    for each in network.parameters():
        torch.nn.init.normal_(each, std=0.1)
    windows = torch.rand(2, 11, 6, dtype=torch.float64).requires_grad_()
    network.members(windows)[0][:, :, 1].sum().backward()
    assert windows.grad[:, :8, 0].all()
    assert not windows.grad[:, 8:, 0].any()
    assert windows.grad[:, 8:, 1].bool().tolist() == [[False, True, False]] * 2


@slow
@pytest.mark.gpu
def test_a_gpu_trains_and_forecasts_as_the_cpu_does(past, future):
    model = SeriesForecaster(featuresCols=["promo"], **COLUMNS, **QUICK).setDevice("cuda").fit(past)
    on_gpu, on_cpu = (ordered(model.setDevice(d).transform(future)) for d in ("cuda", "cpu"))
    assert on_gpu.prediction.tolist() == pytest.approx(on_cpu.prediction.tolist(), rel=1e-3)


@heavy
@slow
def test_look_back_bounds_what_is_seen_and_batch_size_and_seed_change_the_forecast(past):
    stage = SeriesForecaster(lookBack=8, **COLUMNS, **QUICK)
    fitted = stage.fit(past)
    usual = ordered(fitted.forecast()).prediction

    def from_the_last(days):
        recent = past.where(past.day >= DAYS[-HORIZON - days].date())
        return ordered(fitted.forecast(recent)).prediction

    assert from_the_last(8).tolist() == pytest.approx(usual.tolist(), rel=1e-5)
    assert from_the_last(7).tolist() != pytest.approx(usual.tolist(), rel=1e-5)
    for params in ({"batchSize": 40}, {"seed": 1}):
        other = stage.copy().setParams(**params).fit(past)
        assert not ordered(other.forecast()).prediction.equals(usual)
