"""Where ranks are to run, and whether the cluster can give them that."""

import math
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context, executors, jobs, versions
from spark_dl_ml._errors import ConfigError, SlotsLost, WorkerLost, warn
from spark_dl_ml._worker import rank

# Where no setting says how many executors to expect, they have this long to register.
_START_UP_SECONDS = 30
# A cluster manager usually replaces a lost executor within this time.
_REPLACEMENT_SECONDS = 20


@dataclass(frozen=True)
class Placement:
    """The Params that decide where ranks run."""

    workers: int
    device: str
    interface: str | None
    timeout: float
    cores: int | None = None
    """`coresPerWorker`."""
    spare_cores: int | None = None
    """The cores that a rank may take where `cores` is unset. Without it, those of its task."""
    useful_threads: int | None = None
    """The most threads that the network gains from. `preprocess` uses all of the rank's cores."""
    accepts_fewer: bool = False
    """Whether the fit goes on with fewer workers if executors do not come, as after losing one."""

    def profile(self, spark: SparkSession) -> Any:
        """Ask for more cores or a whole GPU for each rank, where Spark's other tasks get less."""
        gpus = self._gpus_of_an_executor(spark)
        usual_gpus = context.number(spark, "spark.task.resource.gpu.amount")
        cores = self.cores or (executors.can_reserve_cores(spark) and self.spare_cores) or 0
        if gpus and usual_gpus < 1:
            cores = cores or int(context.number(spark, "spark.executor.cores")) // gpus
        elif cores <= executors.task_core_amount(spark):
            return None
        if not context.takes_profiles(spark):
            return None
        whole_gpus = max(1, int(usual_gpus)) if gpus else 0
        return context.task_profile(spark, max(cores, executors.task_cores(spark)), whole_gpus)

    def slots(self, spark: SparkSession) -> int | None:
        return context.count_slots(spark, self.profile(spark))

    def with_spare_cores(
        self, spark: SparkSession, useful: int, fits: int, wants_all: bool
    ) -> "Placement":
        """Give each rank up to `useful` idle cores, or all, while `fits` fits share Spark."""
        if self.cores or self._gpus_of_an_executor(spark):
            return self
        spare = executors.spare_cores(spark, self.workers, fits) if fits else 0
        spare = max(spare, int(executors.task_core_amount(spark)))
        cores = spare if wants_all else min(useful, spare)
        wider = replace(self, spare_cores=cores, useful_threads=useful)
        # Executors may differ in size.
        return self if wider.profile(spark) and (wider.slots(spark) or 0) < self.workers else wider

    def claim_cores(self, spark: SparkSession) -> AbstractContextManager[None]:
        usual = executors.task_core_amount(spark)
        cores = self.cores or self.spare_cores or usual
        is_unknown_to_spark = cores > usual and not self.profile(spark)
        return executors.claim_cores(spark, cores * self.workers, is_unknown_to_spark)

    def needs_ordinary_stage(self, spark: SparkSession) -> bool:
        """Whether the ranks must do without a barrier stage, for which Spark adds no executors."""
        if self.workers == 1 or not context.is_elastic(spark):
            return False
        slots = self.slots(spark)
        return context.allocates_dynamically(spark) or (slots is not None and slots < self.workers)

    def check(self, spark: SparkSession, packages: Sequence[str]) -> None:
        """Refuse what cannot work, with at most one tiny job."""
        self.check_settings(spark)
        if context.shares_machine(spark):
            versions.compare([_inspect(self.interface, packages, None)])
            return
        trial = replace(self, workers=1) if self.needs_ordinary_stage(spark) else self
        patience = math.inf if self.slots(spark) else self.timeout
        if (found := trial._inspect_executors(spark, packages, patience)) is None:
            raise self.too_many_workers(
                f"Spark did not start that many in {self.timeout:g} seconds"
            )
        versions.compare(found)

    def check_settings(self, spark: SparkSession) -> None:
        """Refuse what Spark's settings and slots show to be hopeless. It runs no job."""
        self._check_encryption(spark)
        whole = context.number(spark, "spark.task.resource.gpu.amount") >= 1
        if self._gpus_of_an_executor(spark) and not (whole or context.takes_profiles(spark)):
            warn(
                "Spark 3.5 cannot give a training task a whole GPU while other tasks get less. Set "
                "spark.task.resource.gpu.amount to 1, or use Spark 4."
            )
        if self.cores and 0 < (cores := executors.cores(spark)) < self.cores:
            raise ConfigError(
                f"coresPerWorker is {self.cores}, but an executor has only {cores}. Lower it, or "
                "give Spark more cores."
            )
        if self.needs_ordinary_stage(spark):
            return self._check_dynamic_allocation(spark)
        patience = 0 if context.is_local(spark) else _START_UP_SECONDS - context.age_seconds(spark)
        self._wait_for_slots(spark, patience)
        # A lone worker's own task waits, which also brings executors under dynamic allocation.
        slots = self._wait_for_executors(spark) if self.workers > 1 else self.slots(spark)
        if slots and self.cores and not self.profile(spark):
            slots = min(slots, executors.count(spark) * (executors.cores(spark) // self.cores))
        if slots is not None and self.workers > max(1, slots):
            raise self.too_many_workers(f"Spark can run only {slots} tasks at once")

    def after_losing(self, spark: SparkSession, lost: WorkerLost) -> "Placement":
        """Wait for a lost worker's replacement, and else return a placement with fewer."""
        if context.is_elastic(spark) and context.is_classic(spark):
            if not (self.accepts_fewer and isinstance(lost, SlotsLost)):
                # Only tasks that wait bring a replacement.
                return replace(self, accepts_fewer=True)
            return replace(self, workers=max(1, min(self.slots(spark) or 0, self.workers)))
        patience = min(self.timeout, _REPLACEMENT_SECONDS)
        if (slots := self._wait_for_slots(spark, patience)) is not None:
            return replace(self, workers=max(1, min(slots, self.workers)))
        if self.workers == 1 or self._inspect_executors(spark, (), patience) is not None:
            return self
        return replace(self, workers=self.workers - 1).after_losing(spark, lost)

    def too_many_workers(self, problem: str) -> ConfigError:
        each = f", with {self.cores} cores each (coresPerWorker)" if self.cores else ""
        return ConfigError(
            f"numWorkers is {self.workers}{each}, but {problem}, and all workers must run "
            "together. Lower numWorkers, or give Spark more cores or GPUs."
        )

    def _gpus_of_an_executor(self, spark: SparkSession) -> int:
        if self.device == "cpu" or context.is_local(spark):
            return 0
        return int(context.number(spark, "spark.executor.resource.gpu.amount"))

    def _check_encryption(self, spark: SparkSession) -> None:
        allow = f"set {context.ALLOW_UNENCRYPTED} to true"
        traffic = context.required_encryption(spark, *context.TRAFFIC_ENCRYPTION)
        if traffic and self.workers > 1 and not context.is_local(spark):
            raise ConfigError(
                f"{traffic} is set, but workers would send each other weights and gradients "
                f"without encryption. Set numWorkers to 1, or on a network that you trust, {allow}."
            )
        if disks := context.required_encryption(spark, "spark.io.encryption.enabled"):
            raise ConfigError(
                f"{disks} is set, but training keeps rows and weights in temporary files without "
                f"encryption. If you trust the disks, {allow}."
            )

    def _check_dynamic_allocation(self, spark: SparkSession) -> None:
        if not context.is_classic(spark):
            raise ConfigError(
                f"numWorkers is {self.workers}, but while spark.dynamicAllocation.enabled is true "
                "workers meet through the driver, which Spark Connect hides from them. Start Spark "
                "with it set to false, or set numWorkers to 1 and raise coresPerWorker."
            )
        most = executors.most_slots(spark, max(self.cores or 0, executors.task_core_amount(spark)))
        if most and most < self.workers:
            raise self.too_many_workers(
                f"spark.dynamicAllocation.maxExecutors allows only {most} tasks"
            )

    def _wait_for_slots(self, spark: SparkSession, patience: float) -> int | None:
        deadline = time.monotonic() + (patience if self.workers > 1 else 0)
        while (slots := self.slots(spark)) is not None and slots < self.workers:
            if time.monotonic() > deadline:
                break
            time.sleep(0.2)
        return slots

    def _wait_for_executors(self, spark: SparkSession) -> int | None:
        """Return the slots, once no executor that would make them enough is still starting."""
        deadline, asked = time.monotonic() + self.timeout, executors.count_asked_for(spark)
        while True:
            # In this order, an executor that registers meanwhile is not taken for one of no slots.
            up, slots = executors.count(spark), self.slots(spark)
            if slots is None or slots >= self.workers or context.is_local(spark):
                return slots
            if up >= asked or slots * asked < self.workers * up:
                return slots
            if time.monotonic() > deadline:
                raise self.too_many_workers(
                    f"after {self.timeout:g} seconds (timeout) only {up} of the {asked} executors "
                    "that Spark asked for had started"
                )
            time.sleep(0.2)

    def _inspect_executors(
        self, spark: SparkSession, packages: Sequence[str], patience: float
    ) -> list[dict[str, str | None]] | None:
        """List the packages where each rank would run. None if not all tasks start in time."""
        deadline = time.monotonic() + patience

        def too_late(has_started: bool) -> Exception | None:
            is_late = time.monotonic() > deadline and not self.slots(spark)
            return SlotsLost("No slots.") if is_late else None

        try:
            return jobs.run(
                spark.range(0, self.workers, 1, self.workers),
                partial(_inspect, self.interface, packages),
                barrier=self.workers > 1,
                profile=self.profile(spark),
                timeout=self.timeout,
                reason_to_stop=too_late,
            )
        except WorkerLost:
            return None


def _inspect(
    interface: str | None, packages: Sequence[str], task: jobs.Task | None
) -> dict[str, str | None]:
    if interface:
        rank.address_of(interface)
    return versions.installed(packages)
