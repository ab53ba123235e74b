"""What a placement makes of Spark's settings, and of executors that come late."""

from types import SimpleNamespace

import pytest

from spark_dl_ml import ConfigError
from spark_dl_ml._cluster import context, executors, launch, placement
from spark_dl_ml._cluster.placement import Placement
from tests.tables import NO_SPARK


@pytest.fixture
def cluster(conf, monkeypatch):
    """An application that is a minute old. Its executors come at the seconds in `arrivals`."""
    state = SimpleNamespace(now=0, arrivals=[0, 0], slots_each=1, is_busy=False)

    def sleep(seconds):
        state.now += seconds

    def count(_):
        return sum(each <= state.now for each in state.arrivals)

    conf["spark.master"] = "yarn"
    for module in (placement, launch):
        monkeypatch.setattr(
            module, "time", SimpleNamespace(monotonic=lambda: state.now, sleep=sleep)
        )
    monkeypatch.setattr(executors, "count", count)
    monkeypatch.setattr(context, "count_slots", lambda *_: count(None) * state.slots_each)
    monkeypatch.setattr(context, "age_seconds", lambda _: 60 + state.now)
    monkeypatch.setattr(context, "runs_any_task", lambda _: state.is_busy)
    monkeypatch.setattr(context, "takes_profiles", lambda _: False)
    return state


def workers(count, cores=None):
    return Placement(count, "cpu", None, 600, cores)


@pytest.mark.parametrize("arrivals", [[0, 180], [170, 180]])
@pytest.mark.parametrize(
    "asked", [{"executor.instances": "2"}, {"cores.max": "2", "executor.cores": "1"}]
)
def test_executors_that_were_asked_for_are_awaited(cluster, conf, asked, arrivals):
    conf.update({f"spark.{name}": value for name, value in asked.items()})
    cluster.arrivals = arrivals
    workers(2).check_settings(NO_SPARK)
    assert cluster.now == pytest.approx(180, abs=1)


def test_they_are_awaited_until_timeout_and_only_if_they_would_do(cluster, conf):
    conf["spark.executor.instances"], cluster.arrivals = "2", [0]
    with pytest.raises(ConfigError, match="can run only 1 tasks"):
        workers(3).check_settings(NO_SPARK)
    assert cluster.now < 1
    with pytest.raises(ConfigError, match=r"600 seconds \(timeout\) only 1 of the 2 executors"):
        workers(2).check_settings(NO_SPARK)


def test_a_lone_worker_waits_for_its_executor_only_while_spark_is_idle(cluster):
    cluster.slots_each, cluster.is_busy = 0, True
    watch = launch.SlotWatch(NO_SPARK, workers(1, cores=2), None, _asked_at=0)
    cluster.now = 5000
    assert watch.reason_to_stop(False) is None
    cluster.now, cluster.is_busy = 5599, False
    assert watch.reason_to_stop(False) is None
    cluster.now = 5601
    assert "Set storePath" in str(watch.reason_to_stop(False))


@pytest.mark.parametrize(
    ("name", "is_about_traffic"),
    [
        ("spark.network.crypto.enabled", True),
        ("spark.authenticate.enableSaslEncryption", True),
        ("spark.ssl.enabled", True),
        ("spark.ssl.rpc.enabled", True),
        ("spark.io.encryption.enabled", False),
    ],
)
def test_what_spark_would_encrypt_is_refused_unless_allowed(cluster, conf, name, is_about_traffic):
    conf[name] = "true"
    if is_about_traffic:
        workers(1).check_settings(NO_SPARK)
    with pytest.raises(ConfigError, match=f"{name} is set.*spark.dlml.allowUnencrypted"):
        workers(2 if is_about_traffic else 1).check_settings(NO_SPARK)
    conf["spark.dlml.allowUnencrypted"] = "true"
    workers(2).check_settings(NO_SPARK)


def test_traffic_within_one_machine_needs_no_encryption(cluster, conf):
    conf.update({"spark.master": "local[2]", "spark.network.crypto.enabled": "true"})
    workers(2).check_settings(NO_SPARK)


@pytest.mark.parametrize(("cpus", "slots"), [("0.5", 6), ("0.1", 30), ("0.7", 4), ("1.5", 2)])
def test_fractions_of_cores_add_up_to_the_executors(cluster, conf, cpus, slots):
    conf.update({"spark.task.cpus": cpus, "spark.dynamicAllocation.maxExecutors": "5"})
    cluster.slots_each = slots
    assert executors.cores(NO_SPARK) == 3
    assert executors.most_slots(NO_SPARK, float(cpus)) == 5 * slots
    with pytest.raises(ConfigError, match="coresPerWorker is 4, but an executor has only 3"):
        workers(1, cores=4).check_settings(NO_SPARK)


def test_a_whole_core_is_reserved_where_other_tasks_get_half(cluster, conf, monkeypatch):
    conf["spark.task.cpus"] = "0.5"
    monkeypatch.setattr(context, "takes_profiles", lambda _: True)
    monkeypatch.setattr(context, "task_profile", lambda _, *cores_and_gpus: cores_and_gpus)
    assert workers(2, cores=1).profile(NO_SPARK) == (1, 0)
    assert workers(2).profile(NO_SPARK) is None
