"""Starts a stage with one rank in each task, watches it, and brings back the ranks' results."""

import secrets
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pyspark.sql import DataFrame, SparkSession

from spark_dl_ml._cluster import context, executors, jobs, rendezvous
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._cluster.rendezvous import Host, RankTask
from spark_dl_ml._cluster.results import CRASHED
from spark_dl_ml._errors import (
    ConfigError,
    DataError,
    PeerLost,
    SlotsLost,
    TrainingError,
    WorkerLost,
    warn,
)
from spark_dl_ml._worker.channel import Message, Receiver
from spark_dl_ml._worker.rank import Rank

_LOST = "An executor was lost."


@dataclass
class SlotWatch:
    spark: SparkSession
    placement: Placement
    host: Host | None
    """Where the tasks meet, if that is no barrier."""
    _short_seconds: float = 0
    _asked_at: float = field(default_factory=time.monotonic)

    def reason_to_stop(self, has_started: bool) -> Exception | None:
        workers = self.placement.workers
        if (slots := self.placement.slots(self.spark)) is None:
            return None
        if workers == 1:
            return self._while_gathering(slots, not slots)
        if self.host and self.host.has_lost_a_rank:
            return PeerLost(_LOST)
        if self.host and not self.host.have_all_come:
            # Another fit will give its slots back. With slots, but no task yet, Spark is still at
            # the stages before this one.
            is_queued = slots >= workers and executors.count_running_stages() > 1
            return self._while_gathering(slots, not is_queued and (has_started or not slots))
        if slots < workers:
            return PeerLost(_LOST) if has_started else SlotsLost(_LOST)
        return None

    def _while_gathering(self, slots: int, is_short: bool) -> Exception | None:
        before, self._asked_at = self._asked_at, time.monotonic()
        if not is_short:
            self._short_seconds = 0
        # Spark asks for a profile's executors only once the stages before this one have ended.
        elif slots or not context.runs_any_task(self.spark):
            self._short_seconds += self._asked_at - before
        if self._short_seconds <= (timeout := self.placement.timeout):
            return None
        problem = f"after {timeout:g} seconds (timeout) Spark could run only {slots} tasks at once"
        if slots >= self.placement.workers:
            return self.placement.too_many(
                f"after {timeout:g} seconds (timeout) some had not come: other jobs hold their "
                "slots, or their executors cannot reach the driver's Python"
            )
        if self.placement.makes_do and slots:
            return SlotsLost(f"Too few executors came: {problem}.")
        if not slots and executors.count(self.spark):
            return ConfigError(
                f"After {timeout:g} seconds (timeout) Spark had no executor with a worker's cores "
                "(coresPerWorker) or GPU, and those that hold cached or shuffled rows stay. Set "
                "storePath, so that the fit keeps none there, or give the application more room."
            )
        ratio = "spark.dynamicAllocation.executorAllocationRatio"
        if 0 < context.number(self.spark, ratio) < 1:
            problem += f" ({ratio} keeps it from asking for more)"
        return self.placement.too_many(problem)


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
    host = rendezvous.Host(workers) if gathers or context.shares_machine(spark) else None
    task = RankTask(
        main=main,
        placement=placement,
        resources=executors.resources_of(spark),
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
