"""Turns a stage's tasks into ranks: each takes a GPU, a port and threads, and finds the others.

They meet at Spark's barrier, or else through the driver, since Spark refuses a barrier stage under
dynamic allocation. There the tasks of an ordinary stage hold their slots until all have arrived,
and those that are still pending make Spark ask for executors.
"""

import json
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, Generic, TypeVar

from pyspark import BarrierTaskContext

from spark_dl_ml._cluster.jobs import Task
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._cluster.results import CRASHED
from spark_dl_ml._errors import ConfigError, PeerLost, warn
from spark_dl_ml._worker import channel, gpus
from spark_dl_ml._worker.channel import Message, Receiver, Sender
from spark_dl_ml._worker.rank import Rank, Resources, choose_address, physical_cores

T = TypeVar("T")

_LONGEST_PAUSE = 0.5

# Two stages whose tasks arrived at the same time could each hold half of the slots for ever.
_one_stage_arrives = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class RankTask(Generic[T]):
    """What the driver sends to every task of the stage."""

    main: Callable[[Rank], T]
    placement: Placement
    resources: Callable[[], Resources]
    driver_host: str | None = None
    """None in local mode."""
    meets_at_driver: bool = True
    is_speculating: bool = False
    """Whether Spark copies slow tasks, so that a second attempt may run beside the first."""
    result_bytes: int = 0
    secret: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)

    def run(self, task: Task) -> tuple[T, list[Message]]:
        """Run `main`, and return its result and warnings."""
        if task.is_retry:  # Spark would restart this rank alone. The fit restarts them all.
            if self.is_speculating:
                channel.wait_to_be_killed(task.driver.send, task.partition)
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
            resources=self.resources(),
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
        others = (
            AtDriver(task.driver, rank.index, task.id, rank.timeout)
            if self.meets_at_driver
            else AtBarrier()
        )
        hosts = others.hosts()
        host = hosts[rank.index]
        address = choose_address(self.placement.interface, host, self.driver_host)
        with (
            gpus.take_slot(usable, hosts[: rank.index].count(host), hosts.count(host)) as slot,
            # The port stays bound from now on, so nothing can take it before the framework does.
            socket.create_server((address, 0)) as listener,
        ):
            rank = replace(rank, slot=slot, listener=listener)
            return self.main(self._meet(rank, others)), warned

    def _meet(self, rank: Rank, others: "AtBarrier | AtDriver") -> Rank:
        """Exchange addresses, GPUs and executors with the other ranks."""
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
            wait_for_all=partial(others.all_gather, None),
        )
        on_executor = list(zip(hosts, owners, strict=True)).count((address[0], owner))
        return self._with_threads(rank, on_executor, hosts.count(address[0]))

    def _with_threads(self, rank: Rank, on_executor: int, on_machine: int) -> Rank:
        """Give a rank the threads that it asks for, as far as its fit's other ranks leave cores."""
        given, asked = rank.resources.cores, self.placement.cores
        wanted = asked or self.placement.spare_cores or given
        threads = min(wanted, max(given, rank.resources.executor_cores // on_executor or wanted))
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


class AtBarrier:
    """A task's way to the others in a barrier stage. All tasks make the same calls."""

    def __init__(self) -> None:
        self._barrier = BarrierTaskContext.get()

    def hosts(self) -> list[str]:
        return [each.address.rsplit(":", 1)[0] for each in self._barrier.getTaskInfos()]

    def all_gather(self, value: Any) -> list[Any]:
        try:
            return list(map(json.loads, self._barrier.allGather(json.dumps(value))))
        except Exception as error:
            raise PeerLost(f"The ranks did not all reach Spark's barrier. {error}") from error


class AtDriver:
    """The same through the driver's `Coordinator`."""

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


class Coordinator:
    """The driver's side: it answers `AtDriver`, and raises each of the ranks' warnings once."""

    def __init__(self, workers: int, receive: Receiver) -> None:
        self._workers, self._receive = workers, receive
        self._attempts: dict[int, int] = {}
        self._rounds: dict[int, dict[int, Any]] = {}
        self._warned: set[str] = set()
        self._has_turn = False
        self.has_lost_a_rank = False

    @property
    def have_all_arrived(self) -> bool:
        return len(self._attempts) == self._workers

    @contextmanager
    def taking_turn(self) -> Iterator[None]:
        """Wait until no other stage's tasks are arriving. The turn ends once ours all have."""
        self._has_turn = _one_stage_arrives.acquire()
        try:
            yield
        finally:
            self._end_turn()

    def handle(self, message: Message) -> Any:
        if "question" in message:
            return self._answer(message["question"])
        if "warning" not in message:
            self._receive(message)
        elif message["warning"] not in self._warned:
            warn(message["warning"])
            self._warned.add(message["warning"])
        return None

    def finish(self, returned: list[tuple[T, list[Message]]]) -> list[T]:
        """Return the ranks' results, after the warnings of those that could not reach us."""
        for _, warnings in returned:
            for message in warnings:
                self.handle(message)
        return [result for result, _ in returned]

    def _answer(self, question: Message) -> list[Any]:
        """Return all ranks' values for a round, or none while some are missing."""
        rank, attempt = question["rank"], question["attempt"]
        if self._attempts.setdefault(rank, attempt) != attempt:  # Spark has begun the stage anew.
            self.has_lost_a_rank = True
            return []
        if self.have_all_arrived:
            self._end_turn()
        values = self._rounds.setdefault(question["round"], {})
        values[rank] = question["value"]
        return [values[each] for each in sorted(values)] if len(values) == self._workers else []

    def _end_turn(self) -> None:
        if self._has_turn:
            self._has_turn = False
            _one_stage_arrives.release()
