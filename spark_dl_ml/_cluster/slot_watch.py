"""Says when to give up on a stage whose slots are gone or never come. Spark would wait for ever."""

import time
from dataclasses import dataclass, field

from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context, executors, spare_cores
from spark_dl_ml._cluster.meeting import Host
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._errors import ConfigError, PeerLost, SlotsLost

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
            is_queued = slots >= workers and spare_cores.count_running() > 1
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
