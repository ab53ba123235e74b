"""Starts one rank in each task of a barrier stage, and tells each where the others are."""

import json
import os
import secrets
import socket
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from pyspark import BarrierTaskContext
from pyspark.sql import DataFrame, SparkSession

from spark_dl_ml._cluster import context, internals, jobs
from spark_dl_ml._cluster.failures import CRASHED
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._errors import ConfigError, DataError, PeerLost, TrainingError, WorkerLost, warn
from spark_dl_ml._worker import gpus, network
from spark_dl_ml._worker.channel import Message, Receiver
from spark_dl_ml._worker.rank import IDLE_SECONDS, Rank, Resources

T = TypeVar("T")


def launch(
    spark: SparkSession,
    placement: Placement,
    main: Callable[[Rank], T],
    receive: Receiver,
    inbox: DataFrame | None = None,
) -> list[T]:
    """Call `main` on every rank at once, and return the results by rank.

    `inbox` has a partition for each rank.
    """
    workers = placement.workers
    driver_host = (
        None if context.is_local(spark) else context.setting(spark, "spark.driver.host") or ""
    )
    secret = secrets.token_hex(16)

    def lost_slots() -> str | None:
        """Say why to give up. Spark would wait for ever for slots that have gone away."""
        slots = placement.slots(spark) if workers > 1 else None
        return "An executor was lost." if slots is not None and slots < workers else None

    warned: set[str] = set()

    def handle(message: Message) -> None:
        if "warning" not in message:
            receive(message)
        elif message["warning"] not in warned:
            warn(message["warning"])
            warned.add(message["warning"])

    try:
        results = jobs.run(
            # `range` has a task for every partition, even on Spark 3.5.
            spark.range(0, workers, 1, workers) if inbox is None else inbox,
            partial(_start_rank, main, placement, resources_of(spark), driver_host, secret),
            final=(Exception,),
            barrier=workers > 1,
            profile=placement.profile(spark),
            watch=jobs.Watchdog(timeout=placement.timeout, reason_to_stop=lost_slots),
            receive=handle,
        )
    except (ConfigError, DataError, TrainingError):
        raise
    except Exception as error:
        raise _explain(str(error)) from error
    for _, warnings_of_rank in results:  # The driver may have been out of the ranks' reach.
        for message in warnings_of_rank:
            handle(message)
    return [result for result, _ in results]


def _explain(text: str) -> Exception:
    if "spark.driver.maxResultSize" in text:
        return ConfigError(
            "What the workers return is larger than spark.driver.maxResultSize. Raise that, or for "
            "a fit set storePath."
        )
    if "Job aborted" not in text or "Traceback (most recent call last)" in text:
        return TrainingError("Spark could not run the training stage.", traceback=text[:4000])
    return WorkerLost(f"Spark ended the training stage. {CRASHED}", traceback=text[:2000])


def resources_of(spark: SparkSession) -> Callable[[], Resources]:
    """On the driver, make the function with which a task finds out its `Resources`."""
    idle_seconds = context.seconds(spark, "spark.dlml.gpuIdleSeconds", IDLE_SECONDS)
    return partial(task_resources, context.is_local(spark), idle_seconds)


def task_resources(local: bool, idle_seconds: float = IDLE_SECONDS) -> Resources:
    """Describe what Spark gave to the task that calls this."""
    task = context.task()
    assigned = task.resources().get("gpu")
    return Resources(
        cores=max(1, int(task.cpus())),
        gpu_address=assigned.addresses[0] if assigned and assigned.addresses else None,
        local=local,
        owner=os.getppid(),  # Spark's daemon, from which all Python workers of an executor fork.
        idle_seconds=idle_seconds,
        adopt_files=internals.files_for_another_process(),
    )


def _start_rank(
    main: Callable[[Rank], T],
    placement: Placement,
    resources: Callable[[], Resources],
    driver_host: str | None,
    secret: str,
    task: jobs.Task,
) -> tuple[T, list[Message]]:
    """Run `main`, and return its result and warnings. `driver_host` is None in local mode."""
    if context.task().attemptNumber():  # Spark retries a lone task, but restarts are `Fit`'s.
        raise PeerLost(CRASHED)
    warned: list[Message] = []

    def send(message: Message) -> object:
        if "warning" in message:
            warned.append(message)
        return task.send(message)

    rank = Rank(
        index=task.partition,
        world=placement.workers,
        resources=resources(),
        timeout=placement.timeout,
        secret=secret,
        chosen_interface=placement.interface,
        send=send,
        inbox=task.batches,
    )
    usable = rank.resources.usable_gpus(placement.device)
    if rank.world == 1:
        with gpus.take_slot(usable) as slot:
            return main(replace(rank, slot=slot, own_gpus=slot.gpu is not None)), warned
    barrier = BarrierTaskContext.get()
    hosts = [each.address.rsplit(":", 1)[0] for each in barrier.getTaskInfos()]
    host = hosts[rank.index]
    with (
        gpus.take_slot(usable, hosts[: rank.index].count(host), hosts.count(host)) as slot,
        # The port stays bound from now on, so nothing can take it before the framework does.
        socket.create_server((_own_address(host, placement, driver_host), 0)) as listener,
    ):
        return main(_meet(replace(rank, slot=slot, listener=listener), barrier)), warned


def _meet(rank: Rank, barrier: BarrierTaskContext) -> Rank:
    """Exchanges addresses and GPUs with the other ranks."""
    assert rank.listener is not None
    own = [*rank.listener.getsockname(), rank.slot.gpu and gpus.identity(rank.slot.gpu)]
    try:
        everyone = list(map(json.loads, barrier.allGather(json.dumps(own))))
    except Exception as error:
        raise PeerLost(f"The ranks did not all start. {error}") from error
    return replace(
        rank,
        addresses=tuple((host, port) for host, port, _ in everyone),
        own_gpus=len({gpu for _, _, gpu in everyone if gpu}) == rank.world,
        wait_for_all=barrier.barrier,
    )


def _own_address(executor: str, placement: Placement, driver_host: str | None) -> str:
    if placement.interface:
        return network.address_of(placement.interface)
    if driver_host is None:
        return network.LOOPBACK
    return network.choose_address(executor, driver_host)
