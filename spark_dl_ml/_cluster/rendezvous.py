"""How the tasks of a stage find each other: by Spark's barrier, or else through the driver.

Spark refuses a barrier stage under dynamic allocation. There an ordinary stage's tasks hold their
slots until all have come, and those that still wait make Spark ask for executors.
"""

import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, Generic, Protocol, TypeVar

from pyspark import BarrierTaskContext

from spark_dl_ml._cluster import context, heartbeat, jobs
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._cluster.results import CRASHED
from spark_dl_ml._errors import ConfigError, PeerLost
from spark_dl_ml._worker import gpus
from spark_dl_ml._worker.channel import Message, Sender
from spark_dl_ml._worker.rank import (
    LOOPBACK,
    Rank,
    Resources,
    address_of,
    choose_address,
    physical_cores,
)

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


T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class RankTask(Generic[T]):
    main: Callable[[Rank], T]
    placement: Placement
    resources: Callable[[], Resources]
    executor_cores: int
    python_memory: int | None
    driver_host: str | None
    """None in local mode."""
    meets_at_driver: bool
    may_be_a_copy: bool
    """Whether Spark speculates, so that a second attempt need not mean that the first has ended."""
    result_bytes: int
    secret: str = field(repr=False)

    def run(self, task: jobs.Task) -> tuple[T, list[Message]]:
        """Run `main`, and return its result and warnings."""
        # Spark retries ordinary tasks, but restarts are `Fit`'s.
        if context.task().attemptNumber():
            if self.may_be_a_copy:
                heartbeat.stand_by(task.driver.send, task.partition)
            raise PeerLost(CRASHED)
        task.route.check(self.result_bytes)
        warned: list[Message] = []

        def send(message: Message) -> object:
            if "warning" in message:
                warned.append(message)
            return task.driver.send(message)

        rank = Rank(
            index=task.partition,
            world=self.placement.workers,
            resources=replace(
                self.resources(),
                executor_cores=self.executor_cores,
                python_memory=self.python_memory,
            ),
            timeout=self.placement.timeout,
            secret=self.secret,
            chosen_interface=self.placement.interface,
            send=send,
            inbox=task.batches,
        )
        usable = rank.resources.usable_gpus(self.placement.device)
        if rank.world == 1:
            with gpus.take_slot(usable) as slot:
                rank = replace(rank, slot=slot, own_gpus=slot.gpu is not None)
                return self.main(self._with_threads(rank, 1, 1)), warned
        others = self._meeting(task)
        hosts = others.hosts()
        host = hosts[rank.index]
        with (
            gpus.take_slot(usable, hosts[: rank.index].count(host), hosts.count(host)) as slot,
            # The port stays bound from now on, so nothing can take it before the framework does.
            socket.create_server((self._own_address(host), 0)) as listener,
        ):
            rank = replace(rank, slot=slot, listener=listener)
            return self.main(self._meet(rank, others)), warned

    def _meeting(self, task: jobs.Task) -> Meeting:
        if not self.meets_at_driver:
            return AtBarrier()
        attempt = context.task().taskAttemptId()
        return AtDriver(task.driver, task.partition, attempt, self.placement.timeout)

    def _meet(self, rank: Rank, others: Meeting) -> Rank:
        """Exchanges addresses, GPUs and executors with the other ranks."""
        assert rank.listener is not None
        address, owner = rank.listener.getsockname(), rank.resources.owner
        gpu = rank.slot.gpu and gpus.whole_card(rank.slot.gpu)
        hosts, ports, all_gpus, owners = zip(
            *others.all_gather([*address, gpu, owner]), strict=True
        )
        rank = replace(
            rank,
            addresses=tuple(zip(hosts, ports, strict=True)),
            own_gpus=len(set(filter(None, all_gpus))) == rank.world,
            wait_for_all=others.wait_for_all,
        )
        on_executor = list(zip(hosts, owners, strict=True)).count((address[0], owner))
        return self._with_threads(rank, on_executor, hosts.count(address[0]))

    def _with_threads(self, rank: Rank, on_executor: int, on_machine: int) -> Rank:
        """Give it the threads that it asks for, as far as its fit's other ranks leave cores."""
        given, asked = rank.resources.cores, self.placement.cores
        wanted = asked or self.placement.spare_cores or given
        threads = min(wanted, max(given, self.executor_cores // on_executor or wanted))
        if asked and threads < asked:
            rank.warn(
                f"coresPerWorker is {asked}, but Spark has put {on_executor} workers on one "
                f"executor, so each has {threads}. Set spark.task.cpus to {asked}, or use Spark 4."
            )
        if not asked and self.placement.spare_cores:
            threads = max(1, min(threads, physical_cores() // on_machine))
        return replace(
            rank,
            threads=min(threads, self.placement.useful_threads or threads),
            loader_threads=threads if asked else max(threads, rank.resources.gpu_cores),
        )

    def _own_address(self, executor: str) -> str:
        if self.placement.interface:
            return address_of(self.placement.interface)
        if self.driver_host is None:
            return LOOPBACK
        return choose_address(executor, self.driver_host)
