"""Turns a Spark task into a rank: it finds its resources and the others, and takes its threads."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic, TypeVar

from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context, executors, heartbeat, internals, jobs, meeting
from spark_dl_ml._cluster.failures import CRASHED
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._errors import PeerLost
from spark_dl_ml._worker import gpus
from spark_dl_ml._worker.channel import Message
from spark_dl_ml._worker.rank import (
    IDLE_SECONDS,
    LOOPBACK,
    Rank,
    Resources,
    address_of,
    choose_address,
    physical_cores,
)

T = TypeVar("T")


def resources_of(spark: SparkSession) -> Callable[[], Resources]:
    """On the driver, make the function with which a task finds out its `Resources`."""
    idle_seconds = context.seconds(spark, "spark.dlml.gpuIdleSeconds", IDLE_SECONDS)
    gpu_cores = executors.cores_for_a_gpu_task(spark)
    return partial(task_resources, context.is_local(spark), idle_seconds, gpu_cores)


def task_resources(
    local: bool, idle_seconds: float = IDLE_SECONDS, gpu_cores: int = 0
) -> Resources:
    """Describe what Spark gave to the task that calls this."""
    task = context.task()
    assigned = task.resources().get("gpu")
    return Resources(
        cores=max(1, int(task.cpus())),
        core_amount=float(getattr(task, "cpuAmount", task.cpus)()),  # Fractions came in Spark 4.3.
        gpu_address=assigned.addresses[0] if assigned and assigned.addresses else None,
        gpu_cores=gpu_cores,
        local=local,
        owner=os.getppid(),  # Spark's daemon, from which all Python workers of an executor fork.
        idle_seconds=idle_seconds,
        adopt_files=internals.files_for_another_process(),
    )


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

    def _meeting(self, task: jobs.Task) -> meeting.Meeting:
        if not self.meets_at_driver:
            return meeting.AtBarrier()
        attempt = context.task().taskAttemptId()
        return meeting.AtDriver(task.driver, task.partition, attempt, self.placement.timeout)

    def _meet(self, rank: Rank, others: meeting.Meeting) -> Rank:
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
