"""Starts one rank in each task of a barrier stage, and tells each where the others are."""

import os
import re
import socket
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from pyspark import BarrierTaskContext, TaskContext
from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context, jobs
from spark_dl_ml._cluster.channel import Message
from spark_dl_ml._cluster.rank import Rank, Resources
from spark_dl_ml._errors import Cancelled, ConfigError, DataError, TrainingError

T = TypeVar("T")


def launch(
    spark: SparkSession,
    workers: int,
    main: Callable[[Rank], T],
    receive: Callable[[Message], None],
) -> list[T]:
    """Call `main` on every rank at once, and return the results by rank."""
    # `range` has a task for every partition even on Spark 3.5, where an empty shuffle has none.
    frame = spark.range(0, workers, 1, workers)
    start = partial(_start_rank, main, workers, context.is_local(spark))
    try:
        return jobs.run(frame, start, final=(Exception,), barrier=workers > 1, receive=receive)
    except (ConfigError, DataError, TrainingError):
        raise
    except Exception as error:
        if re.search(r"Job \d+ cancelled|OPERATION_CANCELED", str(error)):
            raise Cancelled("The training stage was cancelled.") from error
        raise TrainingError(
            "Spark ended the training stage: a worker crashed or ran out of memory. The "
            "executors' logs say more.",
            traceback=str(error)[:2000],
        ) from error


def task_resources(local: bool) -> Resources:
    """What Spark gave to the task that calls this."""
    task = TaskContext.get()
    assert task is not None
    gpus = task.resources().get("gpu")
    return Resources(
        cores=max(1, task.cpus()),
        gpu_address=gpus.addresses[0] if gpus and gpus.addresses else None,
        local=local,
    )


def _start_rank(main: Callable[[Rank], T], world: int, local: bool, task: jobs.Task) -> T:
    rank = partial(
        Rank, index=task.partition, world=world, resources=task_resources(local), send=task.send
    )
    if world == 1:
        return main(rank(addresses=(), listener=None))
    barrier = BarrierTaskContext.get()
    host = "127.0.0.1" if local else _own_host(barrier)
    # The port stays bound from now on, so nothing can take it before the framework does.
    with socket.create_server((host, 0)) as listener:
        everyone = barrier.allGather(f"{host}:{listener.getsockname()[1]}")
        addresses = tuple((host, int(port)) for host, port in (a.split(":") for a in everyone))
        return main(rank(addresses=addresses, listener=listener))


def _own_host(barrier: BarrierTaskContext) -> str:
    executor = barrier.getTaskInfos()[barrier.partitionId()].address.rsplit(":", 1)[0]
    return socket.gethostbyname(os.environ.get("SPARK_LOCAL_IP") or executor)
