"""How the tasks of a stage find each other: by Spark's barrier, or else through the driver.

Spark refuses a barrier stage under dynamic allocation. There an ordinary stage's tasks hold their
slots until all have come, and those that still wait make Spark ask for executors.
"""

import json
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, Protocol

from pyspark import BarrierTaskContext

from spark_dl_ml._errors import ConfigError, PeerLost
from spark_dl_ml._worker.channel import Message, Sender

_LONGEST_PAUSE = 0.5

# Two stages that gathered at once could each hold half of the slots for ever.
_gathering = threading.Lock()


class Meeting(Protocol):
    """A task's view. All tasks make the same calls."""

    def hosts(self) -> list[str]: ...

    def all_gather(self, value: Any) -> list[Any]: ...

    def wait_for_all(self) -> None: ...


class AtBarrier:
    def __init__(self) -> None:
        self._barrier = BarrierTaskContext.get()

    def hosts(self) -> list[str]:
        return [each.address.rsplit(":", 1)[0] for each in self._barrier.getTaskInfos()]

    def all_gather(self, value: Any) -> list[Any]:
        try:
            return list(map(json.loads, self._barrier.allGather(json.dumps(value))))
        except Exception as error:
            raise PeerLost(f"The ranks did not all start. {error}") from error

    def wait_for_all(self) -> None:
        self._barrier.barrier()


class AtDriver:
    def __init__(self, driver: Sender, rank: int, attempt: int, timeout: float) -> None:
        self._driver, self._timeout = driver, timeout
        self._identity, self._rounds = {"rank": rank, "attempt": attempt}, count()

    def hosts(self) -> list[str]:
        return self.all_gather(socket.gethostname())

    def all_gather(self, value: Any) -> list[Any]:
        """Ask until all have given a value. The driver decides when that has taken too long."""
        question = self._identity | {"round": next(self._rounds), "value": value}
        pause, answered = 0.01, time.monotonic()
        while not (everyone := self._driver.ask(question)):
            if self._driver.has_given_up:
                raise ConfigError(
                    "Without a barrier stage, workers meet through a port of the driver's Python, "
                    "but a task cannot reach it. Check spark.driver.host and the firewall, turn "
                    "off spark.dynamicAllocation.enabled, or set numWorkers to 1."
                )
            answered = answered if everyone is None else time.monotonic()
            if time.monotonic() > answered + self._timeout:
                raise PeerLost(f"The driver was silent for {self._timeout:g} seconds.")
            time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))
        return everyone

    def wait_for_all(self) -> None:
        self.all_gather(None)


class Host:
    """The driver's side of `AtDriver`."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._attempts: dict[int, int] = {}
        self._rounds: dict[int, dict[int, Any]] = {}
        self._has_turn = False
        self.has_lost_a_rank = False

    @property
    def have_all_come(self) -> bool:
        return len(self._attempts) == self._workers

    @contextmanager
    def taking_turn(self) -> Iterator[None]:
        """Wait until no other stage gathers. The turn ends once this one's tasks have all come."""
        self._has_turn = _gathering.acquire()
        try:
            yield
        finally:
            self._end_turn()

    def answer(self, question: Message) -> list[Any]:
        """Return all ranks' values for a round, or none while some are missing."""
        rank, attempt = question["rank"], question["attempt"]
        if self._attempts.setdefault(rank, attempt) != attempt:  # Spark has begun the stage anew.
            self.has_lost_a_rank = True
            return []
        if self.have_all_come:
            self._end_turn()
        values = self._rounds.setdefault(question["round"], {})
        values[rank] = question["value"]
        return [values[each] for each in sorted(values)] if len(values) == self._workers else []

    def _end_turn(self) -> None:
        if self._has_turn:
            self._has_turn = False
            _gathering.release()
