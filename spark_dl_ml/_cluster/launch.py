"""Starts a stage with one rank in each task, watches it, and brings back the ranks' results."""

import secrets
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

from pyspark.sql import DataFrame, SparkSession

from spark_dl_ml._cluster import context, executors, jobs, meeting
from spark_dl_ml._cluster.failures import CRASHED
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._cluster.rank_task import RankTask, resources_of
from spark_dl_ml._cluster.slot_watch import SlotWatch
from spark_dl_ml._errors import ConfigError, DataError, TrainingError, WorkerLost, warn
from spark_dl_ml._worker.channel import Message, Receiver
from spark_dl_ml._worker.rank import Rank

T = TypeVar("T")


def launch(
    spark: SparkSession,
    placement: Placement,
    main: Callable[[Rank], T],
    receive: Receiver,
    inbox: DataFrame | None = None,
    result_bytes: int = 0,
) -> list[T]:
    """Call `main` on every rank at once, and return the results by rank.

    `inbox` has a partition for each rank. `result_bytes` is about what a rank will return.
    """
    workers = placement.workers
    gathers = placement.gathers(spark)
    # Spark's barrier answers only after a second. Tasks on this machine surely reach the driver.
    host = meeting.Host(workers) if gathers or context.shares_machine(spark) else None
    task = RankTask(
        main=main,
        placement=placement,
        resources=resources_of(spark),
        executor_cores=executors.cores(spark),
        python_memory=executors.python_memory(spark),
        driver_host=(
            None if context.is_local(spark) else context.setting(spark, "spark.driver.host") or ""
        ),
        meets_at_driver=host is not None,
        may_be_a_copy=context.is_on(spark, "spark.speculation"),
        result_bytes=result_bytes,
        secret=secrets.token_hex(16),
    )
    warned: set[str] = set()

    def handle(message: Message) -> Any:
        if host and "question" in message:
            return host.answer(message["question"])
        if "warning" not in message:
            receive(message)
        elif message["warning"] not in warned:
            warn(message["warning"])
            warned.add(message["warning"])
        return None

    turn = host.taking_turn() if host and gathers else nullcontext()
    try:
        with turn, placement.holding_cores(spark):
            watch = SlotWatch(spark, placement, host if gathers else None)
            results = jobs.run(
                # `range` has a task for every partition, even on Spark 3.5.
                spark.range(0, workers, 1, workers) if inbox is None else inbox,
                task.run,
                final=(Exception,),
                barrier=workers > 1 and not gathers,
                profile=placement.profile(spark),
                watch=jobs.Watchdog(timeout=placement.timeout, reason_to_stop=watch.reason_to_stop),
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
    if "StatusCode.RESOURCE_EXHAUSTED" in text:
        return ConfigError(
            "Under Spark Connect the weights travel inside the query, which they make larger than "
            "spark.connect.grpc.maxInboundMessageSize or the client allows. Set storePath."
        )
    if "Job aborted" not in text or "Traceback (most recent call last)" in text:
        return TrainingError("Spark could not run the training stage.", traceback=text[:4000])
    return WorkerLost(f"Spark ended the training stage. {CRASHED}", traceback=text[:2000])
