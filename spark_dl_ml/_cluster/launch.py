"""Starts a stage with one rank in each task, watches it, and brings back the ranks' results."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TypeVar

from pyspark.sql import DataFrame, SparkSession

from spark_dl_ml._cluster import context, executors, jobs
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._cluster.rendezvous import Coordinator, RankTask
from spark_dl_ml._cluster.results import CRASHED
from spark_dl_ml._errors import (
    ConfigError,
    DataError,
    PeerLost,
    SlotsLost,
    TrainingError,
    WorkerLost,
)
from spark_dl_ml._worker.channel import Receiver
from spark_dl_ml._worker.rank import Rank

T = TypeVar("T")

_LOST = "An executor was lost."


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
    workers, is_ordinary = placement.workers, placement.needs_ordinary_stage(spark)
    resources = executors.resources_of(
        spark, executor_cores=executors.cores(spark), python_memory=executors.python_memory(spark)
    )
    task = RankTask(
        main=main,
        placement=placement,
        resources=resources,
        driver_host=(
            None if context.is_local(spark) else context.setting(spark, "spark.driver.host") or ""
        ),
        # Spark's barrier takes a second to answer. Tasks on this machine surely reach the driver.
        meets_at_driver=is_ordinary or context.shares_machine(spark),
        is_speculating=context.is_on(spark, "spark.speculation"),
        result_bytes=result_bytes,
    )
    coordinator = Coordinator(workers, receive)
    turn = coordinator.taking_turn() if is_ordinary else nullcontext()
    try:
        with turn, placement.claim_cores(spark):
            watch = SlotWatch(spark, placement, coordinator if is_ordinary else None)
            returned = jobs.run(
                # `range` has a task for every partition, even on Spark 3.5.
                spark.range(0, workers, 1, workers) if inbox is None else inbox,
                task.run,
                final=(Exception,),
                barrier=workers > 1 and not is_ordinary,
                profile=placement.profile(spark),
                timeout=placement.timeout,
                reason_to_stop=watch.reason_to_stop,
                receive=coordinator.handle,
            )
    except (ConfigError, DataError, TrainingError):
        raise
    except Exception as error:
        raise _explain(str(error)) from error
    return coordinator.finish(returned)


@dataclass
class SlotWatch:
    """Notices that a stage has lost its slots, or has waited too long for them."""

    spark: SparkSession
    placement: Placement
    coordinator: Coordinator | None
    """Only in an ordinary stage, whose tasks start one by one."""
    _waited_seconds: float = 0
    _asked_at: float = field(default_factory=time.monotonic)

    def reason_to_stop(self, has_started: bool) -> Exception | None:
        workers = self.placement.workers
        if (slots := self.placement.slots(self.spark)) is None:
            return None
        if workers == 1:
            return self._check_wait(slots, is_waiting=not slots)
        if self.coordinator and self.coordinator.has_lost_a_rank:
            return PeerLost(_LOST)
        if self.coordinator and not self.coordinator.have_all_arrived:
            # Another fit will give its slots back. With slots, but no task yet, Spark is still at
            # the stages before this one.
            is_queued = slots >= workers and executors.count_running_stages() > 1
            return self._check_wait(slots, is_waiting=not is_queued and (has_started or not slots))
        if slots < workers:
            return PeerLost(_LOST) if has_started else SlotsLost(_LOST)
        return None

    def _check_wait(self, slots: int, is_waiting: bool) -> Exception | None:
        """Count the time spent waiting for executors, and return an error after `timeout`."""
        before, self._asked_at = self._asked_at, time.monotonic()
        if not is_waiting:
            self._waited_seconds = 0
        # Spark asks for a profile's executors only once the stages before this one have ended.
        elif slots or not context.runs_any_task(self.spark):
            self._waited_seconds += self._asked_at - before
        if self._waited_seconds <= (timeout := self.placement.timeout):
            return None
        problem = f"after {timeout:g} seconds (timeout) Spark could run only {slots} tasks at once"
        if slots >= self.placement.workers:
            return self.placement.too_many_workers(
                f"after {timeout:g} seconds (timeout) some had not started: other jobs hold their "
                "slots, or their executors cannot reach the driver's Python"
            )
        if self.placement.accepts_fewer and slots:
            return SlotsLost(f"Too few executors came: {problem}.")
        if not slots and executors.count(self.spark):
            return ConfigError(
                f"After {timeout:g} seconds (timeout) Spark had no executor with a worker's cores "
                "(coresPerWorker) or GPU. It cannot replace executors that hold cached or shuffled "
                "rows. Set storePath, so that the fit caches none, or allow more executors."
            )
        ratio = "spark.dynamicAllocation.executorAllocationRatio"
        if 0 < context.number(self.spark, ratio) < 1:
            problem += f" ({ratio} keeps it from asking for more)"
        return self.placement.too_many_workers(problem)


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
