"""The ways of a task's result to the driver."""

import pickle
import socket
from dataclasses import replace

import pytest

from spark_dl_ml import ConfigError, TrainingError
from spark_dl_ml._cluster import context
from spark_dl_ml._cluster.results import Route, Uploads
from spark_dl_ml._worker import channel
from tests.tables import NO_SPARK

LARGE = {"weights": bytes(range(256)) * 80_000}


@pytest.fixture
def uploads():
    with Uploads() as uploads:
        yield uploads


@pytest.fixture
def route(uploads):
    with channel.listen("127.0.0.1", lambda message: uploads.create(message["upload"])) as address:
        yield Route(address, 30, {"spark.driver.maxResultSize": (1 << 20, 1)})


def test_spark_carries_only_a_receipt_for_a_large_result(route, uploads):
    route.check(1 << 40)
    assert len(receipt := route.pack(LARGE)) < 1000
    assert uploads.resolve(pickle.loads(receipt)) == LARGE
    assert pickle.loads(route.pack([1])) == [1]


def test_a_result_between_sparks_limit_and_the_usual_size_is_uploaded(route, uploads):
    route.check(2 << 20)
    assert uploads.resolve(pickle.loads(route.pack(bytes(2 << 20)))) == bytes(2 << 20)


def test_an_upload_with_other_bytes_is_not_unpickled(route, uploads):
    receipt = pickle.loads(route.pack(LARGE))
    channel.upload(route.address, receipt.name, [pickle.dumps("other")], 30)
    with pytest.raises(TrainingError, match="did not reach the driver whole"):
        uploads.resolve(receipt)


def test_with_the_driver_out_of_reach_spark_carries_what_it_can(route):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        route = replace(route, address=replace(route.address, port=closed.getsockname()[1]))
        for refused in (lambda: route.check(20_480_000), lambda: route.pack(LARGE)):
            with pytest.raises(ConfigError, match="Raise spark.driver.maxResultSize to 20m"):
                refused()
        assert pickle.loads(replace(route, limits={}).pack(LARGE)) == LARGE


def test_every_setting_that_is_too_low_is_named(conf, monkeypatch):
    monkeypatch.setattr(context, "is_classic", lambda _: True)
    Route.of(NO_SPARK, None, 30).check(100 << 20)
    both = "spark.driver.memory to 2641m and spark.executor.memory to 2641m, or"
    with pytest.raises(ConfigError, match=f"440.0 MiB.*Raise {both}"):
        Route.of(NO_SPARK, None, 30).check(440 << 20)
    conf.update({"spark.driver.memory": "12g", "spark.executor.memory": "12288"})
    with pytest.raises(ConfigError, match="Raise spark.driver.maxResultSize to 2001m, or"):
        Route.of(NO_SPARK, None, 30).check(2000 << 20)
    conf["spark.driver.maxResultSize"] = "0"
    Route.of(NO_SPARK, None, 30).check(2000 << 20)
