"""Where ranks are to run, and whether the cluster can give them that."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context, jobs, versions
from spark_dl_ml._errors import ConfigError, WorkerLost, warn
from spark_dl_ml._worker import network

# In the first moments of an application, its executors have not all registered yet.
_START_UP_SECONDS = 30
# A cluster manager usually replaces a lost executor within this time.
_REPLACEMENT_SECONDS = 20

_ENCRYPTION = (
    "spark.authenticate.enableSaslEncryption",
    "spark.io.encryption.enabled",
    "spark.network.crypto.enabled",
    "spark.ssl.rpc.enabled",
)


@dataclass(frozen=True)
class Placement:
    workers: int
    device: str
    interface: str | None
    timeout: float

    def profile(self, spark: SparkSession) -> Any:
        """Ask for a whole GPU for each rank, where Spark's other tasks get less."""
        gpus = int(context.setting(spark, "spark.executor.resource.gpu.amount") or 0)
        usual = float(context.setting(spark, "spark.task.resource.gpu.amount") or 0)
        if self.device == "cpu" or not gpus or usual >= 1 or context.is_local(spark):
            return None
        least = int(context.setting(spark, "spark.task.cpus") or 1)
        cores = int(context.setting(spark, "spark.executor.cores") or 0)
        return context.gpu_profile(spark, max(least, cores // gpus))

    def slots(self, spark: SparkSession) -> int | None:
        return context.count_slots(spark, self.profile(spark))

    def check(self, spark: SparkSession, packages: Sequence[str]) -> None:
        """Refuses what cannot work, with at most one tiny job."""
        local = context.is_local(spark)
        for name in filter(partial(context.is_on, spark), _ENCRYPTION):
            warn(
                f"{name} is set, but it does not cover training: ranks talk to each other and to "
                "the driver, and stage rows, without encryption."
            )
        dynamic = context.is_on(spark, "spark.dynamicAllocation.enabled") and not local
        if dynamic and self.workers > 1:
            raise ConfigError(
                f"numWorkers is {self.workers}, but Spark runs no tasks together while "
                "spark.dynamicAllocation.enabled is true. Start Spark with it set to false, or set "
                "numWorkers to 1."
            )
        patience = 0 if local else _START_UP_SECONDS - context.age_seconds(spark)
        slots = self._wait_for_slots(spark, patience)
        if slots is not None and self.workers > max(1, slots):
            raise self._too_many(f"Spark can run only {slots} tasks at once")
        if context.shares_machine(spark):
            versions.compare([_inspect(self.interface, packages, None)])
            return
        found = self._visit(spark, packages, self.timeout if slots is None else None)
        if found is None:
            raise self._too_many(f"Spark did not start that many in {self.timeout:g} seconds")
        versions.compare(found)

    def shrink_to_free_slots(self, spark: SparkSession) -> "Placement":
        """Wait briefly for a lost worker's replacement, and else return a placement with fewer."""
        patience = min(self.timeout, _REPLACEMENT_SECONDS)
        if (slots := self._wait_for_slots(spark, patience)) is not None:
            return replace(self, workers=max(1, min(slots, self.workers)))
        if self.workers == 1 or self._visit(spark, (), patience) is not None:
            return self
        return replace(self, workers=self.workers - 1).shrink_to_free_slots(spark)

    def _wait_for_slots(self, spark: SparkSession, patience: float) -> int | None:
        deadline = time.monotonic() + (patience if self.workers > 1 else 0)
        while (slots := self.slots(spark)) is not None and slots < self.workers:
            if time.monotonic() > deadline:
                break
            time.sleep(0.2)
        return slots

    def _visit(
        self, spark: SparkSession, packages: Sequence[str], patience: float | None
    ) -> list[dict[str, str | None]] | None:
        """Runs a task where each rank would. None if they did not all start in time."""
        deadline = None if patience is None else time.monotonic() + patience

        def too_late() -> str | None:
            return "No slots." if deadline and time.monotonic() > deadline else None

        try:
            return jobs.run(
                spark.range(0, self.workers, 1, self.workers),
                partial(_inspect, self.interface, packages),
                barrier=self.workers > 1,
                profile=self.profile(spark),
                watch=jobs.Watchdog(timeout=self.timeout, reason_to_stop=too_late),
            )
        except WorkerLost:
            return None

    def _too_many(self, problem: str) -> ConfigError:
        return ConfigError(
            f"numWorkers is {self.workers}, but {problem}, and all workers must run together. "
            "Lower numWorkers, or give Spark more cores or GPUs."
        )


def _inspect(
    interface: str | None, packages: Sequence[str], task: jobs.Task | None
) -> dict[str, str | None]:
    if interface:
        network.address_of(interface)
    return versions.installed(packages)
