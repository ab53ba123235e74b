"""Starts one rank in each task of a barrier stage, and tells each where the others are."""

import re
import secrets
import socket
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from pyspark import BarrierTaskContext, TaskContext
from pyspark.sql import DataFrame, SparkSession

from spark_dl_ml._cluster import context, jobs, network
from spark_dl_ml._cluster.channel import Message
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._cluster.rank import Rank, Resources
from spark_dl_ml._errors import (
    Cancelled,
    ConfigError,
    DataError,
    PeerLost,
    TrainingError,
    WorkerLost,
)

T = TypeVar("T")


def launch(
    spark: SparkSession,
    placement: Placement,
    main: Callable[[Rank], T],
    receive: Callable[[Message], None],
    inbox: DataFrame | None = None,
) -> list[T]:
    """Call `main` on every rank at once, and return the results by rank.

    `inbox` has a partition for each rank.
    """
    workers = placement.workers
    driver = None if context.is_local(spark) else context.setting(spark, "spark.driver.host") or ""

    def stranded() -> str | None:
        """Spark would wait for ever for slots that went away after it accepted the job."""
        slots = placement.slots(spark) if workers > 1 else None
        return "An executor was lost." if slots is not None and slots < workers else None

    try:
        return jobs.run(
            # `range` has a task for every partition, even on Spark 3.5.
            spark.range(0, workers, 1, workers) if inbox is None else inbox,
            partial(_start_rank, main, placement, driver, secrets.token_hex(16)),
            final=(Exception,),
            barrier=workers > 1,
            profile=placement.profile(spark),
            watch=jobs.Watch(timeout=placement.timeout, reason_to_stop=stranded),
            receive=receive,
        )
    except (ConfigError, DataError, TrainingError):
        raise
    except Exception as error:
        raise _explain(str(error)) from error


def _explain(text: str) -> Exception:
    if re.search(r"Job \d+ cancelled|OPERATION_CANCELED", text):
        return Cancelled("The training stage was cancelled.")
    if "spark.driver.maxResultSize" in text:
        return ConfigError(
            "What the workers return is larger than spark.driver.maxResultSize. Raise that, or for "
            "a fit set storePath."
        )
    if ours := re.search(r"spark_dl_ml\.DataError: (.*)", text):
        return DataError(ours[1])
    if "Job aborted" not in text or "Traceback (most recent call last)" in text:
        return TrainingError("Spark could not run the training stage.", traceback=text[:4000])
    return WorkerLost(f"Spark ended the training stage. {jobs.CRASHED}", traceback=text[:2000])


def task_resources(local: bool) -> Resources:
    """What Spark gave to the task that calls this."""
    task = TaskContext.get()
    assert task is not None
    gpus = task.resources().get("gpu")
    return Resources(
        cores=max(1, int(task.cpus())),
        gpu_address=gpus.addresses[0] if gpus and gpus.addresses else None,
        local=local,
    )


def _start_rank(
    main: Callable[[Rank], T],
    placement: Placement,
    driver: str | None,
    secret: str,
    task: jobs.Task,
) -> T:
    """`driver` is its host, or None in local mode."""
    attempt = TaskContext.get()
    assert attempt is not None
    if attempt.attemptNumber():  # Spark retries a lone task, but restarts are for `maxRestarts`.
        raise PeerLost(jobs.CRASHED)
    rank = partial(
        Rank,
        index=task.partition,
        world=placement.workers,
        resources=task_resources(local=driver is None),
        turn=attempt.taskAttemptId(),
        timeout=placement.timeout,
        secret=secret,
        chosen_interface=placement.interface,
        send=task.send,
        inbox=task.batches,
    )
    if placement.workers == 1:
        return main(rank())
    barrier = BarrierTaskContext.get()
    # The port stays bound from now on, so nothing can take it before the framework does.
    with socket.create_server((_own_address(barrier, placement, driver), 0)) as listener:
        try:
            everyone = barrier.allGather("{}:{}".format(*listener.getsockname()))
        except Exception as error:
            raise PeerLost(f"The ranks did not all start. {error}") from error
        addresses = tuple((host, int(port)) for host, port in (a.split(":") for a in everyone))
        return main(rank(addresses=addresses, listener=listener, wait_for_all=barrier.barrier))


def _own_address(barrier: BarrierTaskContext, placement: Placement, driver: str | None) -> str:
    if placement.interface:
        return network.address_of(placement.interface)
    if driver is None:
        return network.LOOPBACK
    executor = barrier.getTaskInfos()[barrier.partitionId()].address.rsplit(":", 1)[0]
    return network.choose_address(executor, driver)
