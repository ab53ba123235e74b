"""Ranks that meet through the driver, and the copies that Spark makes of them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from spark_dl_ml import ConfigError
from spark_dl_ml._cluster.rendezvous import AtDriver, Coordinator
from spark_dl_ml._worker import channel
from spark_dl_ml._worker.channel import Sender, listen


def arrival(rank, attempt=0):
    return {"question": {"rank": rank, "attempt": attempt, "round": 0, "value": rank}}


def test_every_rank_gets_each_rounds_values_in_order():
    def attend(rank):
        with closing(Sender(address)) as driver:
            meeting = AtDriver(driver, rank, attempt=rank, timeout=60)
            return meeting.all_gather(rank), meeting.all_gather("x" * 30_000 + str(rank))

    coordinator = Coordinator(3, print)
    with listen("127.0.0.1", coordinator.handle) as address, ThreadPoolExecutor(3) as pool:
        found = list(pool.map(attend, (2, 0, 1)))
    assert found == [([0, 1, 2], ["x" * 30_000 + str(rank) for rank in range(3)])] * 3


def test_a_driver_out_of_reach_is_named():
    with pytest.raises(ConfigError, match="cannot reach it.*spark.driver.host"):
        AtDriver(Sender(None), 0, attempt=0, timeout=60).all_gather(None)


def test_a_second_stage_starts_only_once_the_first_is_complete():
    def gather():
        with Coordinator(2, print).taking_turn():
            had_turn.set()

    first, had_turn = Coordinator(2, print), threading.Event()
    with first.taking_turn():
        first.handle(arrival(0))
        threading.Thread(target=gather, daemon=True).start()
        assert not had_turn.wait(0.2)
        assert first.handle(arrival(1)) == [0, 1]
        assert had_turn.wait(60)


def test_a_task_of_a_repeated_stage_never_joins():
    coordinator = Coordinator(2, print)
    assert [coordinator.handle(arrival(0)), coordinator.handle(arrival(1))] == [[], [0, 1]]
    assert not coordinator.has_lost_a_rank
    assert coordinator.handle(arrival(1, attempt=7)) == []
    assert coordinator.has_lost_a_rank


def test_a_warning_is_raised_once_whether_it_was_sent_or_returned(recwarn):
    coordinator, sent, unsent = Coordinator(2, print), {"warning": "a"}, {"warning": "b"}
    coordinator.handle(sent)
    assert coordinator.finish([(0, [sent, unsent]), (1, [unsent])]) == [0, 1]
    assert [str(each.message) for each in recwarn] == ["a", "b"]


@pytest.mark.parametrize(("first_beats", "expected"), [(True, None), (False, (0, 15))])
def test_a_copy_counts_as_a_retry_once_the_first_is_silent(monkeypatch, first_beats, expected):
    now = 0
    monkeypatch.setattr(channel.time, "monotonic", lambda: now)
    monitor, found = channel.HeartbeatMonitor(600), None
    for now in range(20):
        if first_beats or not now:
            monitor.receive({"heartbeat": 0, "last": False})
        monitor.receive({"heartbeat": 0, "copy": True})
        found = monitor.silent_task()
    assert found == expected
